"""The step that turns an image into embeddings, for later prefill passes to read."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.images.sizing import Patches
from kdtree_jax.runner.step import Limits, Needs, State, Step, host_array
from kdtree_jax.scheduler.image_rows import NO_ROW


class NewImage(NamedTuple):
    pixels: Int32[Array, "tokens words"]  # four bytes to a word
    grid: Int32[Array, "2"]  # its rows and columns of tokens
    rows: Int32[Array, "tokens"]  # of the table, for each token


@dataclass(frozen=True)
class EncodeStep(Step):
    """Runs the vision tower on one image of up to so many tokens, and of any shape."""

    tokens: int
    token_bytes: int
    needs = Needs.VISION
    writes = ("image_table",)

    def inputs(
        self, patches: Patches, grid: tuple[int, int], rows: Int32[np.ndarray, "_"]
    ) -> NewImage:
        pixels: Any = np.zeros((self.tokens, self.token_bytes), np.uint8)
        pixels[: len(patches)] = patches
        padded: Any = np.pad(rows, (0, self.tokens - len(rows)), constant_values=NO_ROW)
        return NewImage(pixels.view(np.int32), host_array(grid), padded)

    def idle_inputs(self, limits: Limits) -> tuple[NewImage]:
        """One black token, since attention needs something to see."""
        patches = np.zeros((1, self.token_bytes), np.uint8)
        return (self.inputs(patches, (1, 1), host_array([NO_ROW])),)

    def __call__(
        self, weights: Weights, state: State, inputs: tuple[NewImage]
    ) -> tuple[State, None]:
        [image] = inputs
        with jax.named_scope("encode_image"):
            embeddings = weights.read_sharded(_encode, state.caches, image)
        rows = state.image_table.at[image.rows]
        table = rows.set(embeddings, mode="drop", wrap_negative_indices=False)
        return state._replace(image_table=table), None


def _encode(weights: Weights, _: Caches, image: NewImage) -> Float[Array, "tokens hidden"]:
    pixels = lax.bitcast_convert_type(image.pixels, jnp.uint8).reshape(len(image.pixels), -1)
    return weights.target.embed_image(pixels, image.grid)
