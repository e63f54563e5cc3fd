"""What the two checkpoint formats have in common."""

from collections.abc import Container, Iterator
from typing import Any, Protocol, runtime_checkable

import jax.numpy as jnp
import numpy as np

from kdtree_jax.errors import UserError
from kdtree_jax.layers.parameter import Parameter

NamedArrays = Iterator[tuple[str, np.ndarray]]

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"


class Loadable(Protocol):
    """A target or a drafter."""

    def tensor_name(self, weight_name: str) -> str: ...

    def ignores_tensor(self, bare_name: str) -> bool: ...


@runtime_checkable
class HasHead(Protocol):
    """A target. Most drafters borrow its head."""

    def ties_head(self) -> bool: ...

    def untied(self) -> Any: ...


def ties_head(model: Loadable) -> bool:
    return isinstance(model, HasHead) and model.ties_head()


def with_own_head(model: Loadable) -> Loadable:
    return model.untied() if isinstance(model, HasHead) else model


class Reader(Protocol):
    """A checkpoint whose names, shapes and dtypes were found to fit a model."""

    model: Any  # the one given, or its untied form if the checkpoint has a head of its own

    def arrays(self, only: Container[str] | None = None) -> NamedArrays:
        """Reads the weights a few at a time, in the dtypes that they were stored in."""


def check_stored(
    where: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    weight: Parameter,
    expected: tuple[int, ...],
) -> None:
    if shape != expected:
        hint = "is a file left from another model?"
        if weight.axes[0] == "vocab" and shape and shape[1:] == expected[1:]:
            hint = f"if the vocabulary was resized, set vocab_size to {shape[0]}"
        raise UserError(
            f"{where} has shape {list(shape)}, but config.json implies {list(expected)}; {hint}"
        )
    allowed: Any = jnp.floating if jnp.issubdtype(weight.dtype, jnp.floating) else weight.dtype
    if not jnp.issubdtype(dtype, jnp.signedinteger if weight.role == "token_offsets" else allowed):
        raise UserError(f"{where} has dtype {dtype}, which cannot stand for {weight.dtype}")
