"""Kimi's preprocessing: how large an image becomes, and how it is cut into patches."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from kdtree_jax.fields import Fields

PREPROCESSOR_FILE = "preprocessor_config.json"
MERGED = 2  # a token is a square of this many patches a side

# A token's patches come in reading order, and each is flat as (channel, row, column).
Patches = UInt8[np.ndarray, "tokens bytes"]


@dataclass(frozen=True)
class Sizing:
    """The defaults are Kimi K2.6's."""

    patch_size: int = 14
    patch_limit: int = 16384  # before padding, so an image can end up with a few more
    side_limit: int = 512  # in patches

    @classmethod
    def read(cls, folder: Path, patch_size: int) -> "Sizing":
        file = Fields.read(folder / PREPROCESSOR_FILE, optional=True)
        settings = file.section("media_proc_cfg", {})
        settings.only("patch_size", patch_size)
        settings.only("merge_kernel_size", MERGED)
        settings.only("fixed_output_tokens", None)
        for key in "image_mean", "image_std":
            if settings.values.get(key) != 0.5:
                settings.only(key, [0.5, 0.5, 0.5])
        return cls(
            patch_size,
            settings.integer("in_patch_limit", cls.patch_limit),
            settings.integer("patch_limit_on_one_side", cls.side_limit),
        )

    @property
    def most_tokens(self) -> int:
        """A bound for images of any shape.

        A side of n tokens has at least x = 2 (n - 1) whole patches. The limit counts only whole
        ones, so it lets that side be (x + 1) / x times as long as it should.
        """
        tokens = np.arange(1, -(-self.side_limit // MERGED) + 1)
        whole = MERGED * (tokens - 1)
        counted = whole * whole / (whole + 1)
        return int(np.outer(tokens, tokens)[np.outer(counted, counted) <= self.patch_limit].max())

    def resized(self, width: int, height: int) -> tuple[int, int]:
        """An image never grows."""
        patches = max(1, width // self.patch_size) * max(1, height // self.patch_size)
        longest = self.side_limit * self.patch_size
        scale = min(1.0, math.sqrt(self.patch_limit / patches), longest / width, longest / height)
        return min(longest, max(1, int(width * scale))), min(longest, max(1, int(height * scale)))

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Its rows and columns of tokens."""
        width, height = self.resized(width, height)
        side = MERGED * self.patch_size
        return -(-height // side), -(-width // side)

    def cut(self, image: Image.Image) -> Patches:
        """`image` is RGB. It is padded with black, which the tower sees like any other pixels."""
        rows, columns = self.grid(*image.size)
        pixels = np.asarray(image.resize(self.resized(*image.size), Image.Resampling.BICUBIC))
        side = MERGED * self.patch_size
        padded = np.zeros((rows * side, columns * side, 3), np.uint8)
        padded[: pixels.shape[0], : pixels.shape[1]] = pixels
        cells = padded.reshape(rows, MERGED, self.patch_size, columns, MERGED, self.patch_size, 3)
        return cells.transpose(0, 3, 1, 4, 6, 2, 5).reshape(rows * columns, -1)
