"""Where an image's patches lie, and the two ways in which the tower is told.

The grid is an input, so one program serves every shape. Patches come a token at a time, not in
the image's own rows. Attention is blind to that order, and merging them is then a reshape.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from kdtree_jax.images.sizing import MERGED

_ROPE_THETA = 10_000
_CUBIC = -0.75  # the parameter of Keys' kernel, as PyTorch's bicubic has it


class Places(NamedTuple):
    rows: Int32[Array, "patches"]
    columns: Int32[Array, "patches"]
    height: Int32[Array, ""]  # in patches
    width: Int32[Array, ""]

    @classmethod
    def of(cls, grid: Int32[Array, "2"], patches: int) -> "Places":
        """`grid` counts rows and columns of tokens. Padding lies below the image."""
        token, corner = jnp.divmod(jnp.arange(patches, dtype=jnp.int32), MERGED**2)
        rows = MERGED * (token // grid[1]) + corner // MERGED
        columns = MERGED * (token % grid[1]) + corner % MERGED
        return cls(rows, columns, MERGED * grid[0], MERGED * grid[1])

    def resample(
        self, table: Float[Array, "rows columns width"]
    ) -> Float32[Array, "patches width"]:
        """The learned table, stretched over the image."""
        down = _taps(self.rows, self.height, table.shape[0])
        across = _taps(self.columns, self.width, table.shape[1])
        terms = [
            (row_weight * column_weight)[:, None] * table[row, column].astype(jnp.float32)
            for row, row_weight in down
            for column, column_weight in across
        ]
        return sum(terms[1:], terms[0])

    def turns(self, head_dim: int) -> Float32[Array, "patches head_dim"]:
        """RoPE's cosines, then its sines. Pairs turn by the column and by the row, alternately."""
        count = head_dim // 4
        frequencies = _ROPE_THETA ** (-jnp.arange(count, dtype=jnp.float32) / count)
        places = jnp.stack([self.columns, self.rows], -1).astype(jnp.float32)
        angles = (places[:, None] * frequencies[:, None]).reshape(len(places), -1)
        return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)


def _taps(
    places: Int32[Array, "patches"], length: Int32[Array, ""], entries: int
) -> list[tuple[Int32[Array, "patches"], Float32[Array, "patches"]]]:
    """Along one axis, the four entries of the table that each patch reads, and their weights."""
    # The patch's centre is at (place + 0.5) * entries / length - 0.5. Integers keep that exact.
    below, rest = jnp.divmod((2 * places + 1) * entries - length, 2 * length)
    fraction = rest.astype(jnp.float32) / (2 * length).astype(jnp.float32)
    weights = _far(1 + fraction), _near(fraction), _near(1 - fraction), _far(2 - fraction)
    return [((below + step).clip(0, entries - 1), w) for step, w in enumerate(weights, -1)]


def _near(distance: Array) -> Array:
    return ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1


def _far(distance: Array) -> Array:
    return _CUBIC * (((distance - 5) * distance + 8) * distance - 4)
