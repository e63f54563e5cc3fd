"""What the two checkpoint formats have in common."""

from collections.abc import Iterator
from typing import Protocol

import jax.numpy as jnp
import numpy as np

from kdtree_jax.errors import UserError
from kdtree_jax.layers.parameter import Parameter

NamedArrays = Iterator[tuple[str, np.ndarray]]


class Loadable(Protocol):
    """A target or a drafter."""

    def tensor_name(self, weight_name: str) -> str: ...

    def ignores_tensor(self, tensor_name: str) -> bool: ...


class Reader(Protocol):
    """A checkpoint whose names, shapes and dtypes were found to fit a model."""

    def arrays(self) -> NamedArrays:
        """Reads the weights a few at a time, in the dtypes that they were stored in."""


def check_stored(
    where: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    weight: Parameter,
    expected: tuple[int, ...],
) -> None:
    if shape != expected:
        raise UserError(
            f"{where} has shape {list(shape)}, but config.json implies {list(expected)}; "
            "is a file left from another model?"
        )
    is_float = jnp.issubdtype(weight.dtype, jnp.floating)
    if not (jnp.issubdtype(dtype, jnp.floating) if is_float else dtype == weight.dtype):
        raise UserError(f"{where} has dtype {dtype}, which cannot stand for {weight.dtype}")
