"""Lists the ops that some code calls as it is traced, so that each call can be tried alone."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, NamedTuple

import jax
import numpy as np


class OpCall(NamedTuple):
    op: Callable[..., Any]
    arrays: dict[str, Any]  # by argument, as shapes and dtypes
    static: dict[str, Any]  # the other arguments, `backend` among them


class Recording:
    def __init__(self) -> None:
        self.calls: list[OpCall] = []  # each distinct call once, in order

    def add(self, op: Callable[..., Any], arguments: dict[str, Any]) -> None:
        static = {name: value for name, value in arguments.items() if not _holds_arrays(value)}
        arrays = {name: value for name, value in arguments.items() if name not in static}
        shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays)
        if (call := OpCall(op, shapes, static)) not in self.calls:
            self.calls.append(call)


# `jax.jit` keys its cache on this, so a recording neither reuses other traces nor leaves any.
_current = jax.make_user_context(None)


@contextmanager
def recording() -> Iterator[list[OpCall]]:
    """Meanwhile every op takes its XLA twin, which has the same shapes and traces far sooner."""
    with _current(new := Recording()):
        yield new.calls


def recordable[**P, Result](op: Callable[P, Result]) -> Callable[P, Result]:
    """Marks a public op."""

    @wraps(op)
    def call(*args: P.args, **kwargs: P.kwargs) -> Result:
        if _current.value is not None and kwargs.get("backend") != "xla":
            _current.value.add(op, inspect.signature(op).bind(*args, **kwargs).arguments)
            kwargs["backend"] = "xla"
        return op(*args, **kwargs)

    return call


def _holds_arrays(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(value))
