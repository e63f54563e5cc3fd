"""Trace-time argument checks whose errors name the argument."""

from numbers import Integral
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

FLOATS = (jnp.bfloat16, jnp.float32)


class Arguments:
    """Checks one call's arrays against shapes such as "B Q 64", where equal names must agree."""

    def __init__(self, op: str) -> None:
        self._op = op
        self._sizes: dict[str, tuple[int, str]] = {}

    def array(self, name: str, value: Any, shape: str, *dtypes: Any) -> Array:
        """Returns `value` as a JAX array, if it has `shape` and one of `dtypes`."""
        if not (hasattr(value, "shape") and hasattr(value, "dtype")):
            raise TypeError(f"{self._op}: {name} must be an array, got {type(value).__name__}")
        if not any(jnp.issubdtype(value.dtype, dtype) for dtype in dtypes):
            wanted = " or ".join(getattr(dtype, "__name__", str(dtype)) for dtype in dtypes)
            raise TypeError(f"{self._op}: {name} must have dtype {wanted}, got {value.dtype}")
        self._check_shape(name, tuple(value.shape), shape.split())
        return jnp.asarray(value)

    def integers(self, name: str, value: Any, shape: str) -> Array:
        """Like `array`, as int32. Any integer type will do, since x64 makes int64 the default."""
        return self.array(name, value, shape, jnp.integer).astype(jnp.int32)

    def static_int(self, name: str, value: Any, low: int, high: int) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{self._op}: {name} must be a static int, got {value!r}")
        if not low <= int(value) <= high:
            raise ValueError(f"{self._op}: {name} must be from {low} to {high}, got {value}")
        return int(value)

    def _check_shape(self, name: str, shape: tuple[int, ...], axes: list[str]) -> None:
        problem = f"{self._op}: {name} must have shape [{', '.join(axes)}], got {list(shape)}"
        if len(shape) != len(axes):
            raise ValueError(problem)
        for axis, size in zip(axes, shape, strict=True):
            if size == 0:
                raise ValueError(f"{problem}, which is empty")
            if axis.isdigit():
                if size != int(axis):
                    raise ValueError(problem)
                continue
            known, source = self._sizes.setdefault(axis, (size, name))
            if size != known:
                raise ValueError(f"{problem}, but {source} has {axis} = {known}")
