"""Tells one model's weights from another's, at almost no cost to loading them."""

import hashlib
import json
from typing import Any

import numpy as np

from kdtree_jax.layers.vision import VISION_PREFIXES

# Of each weight, evenly spaced. Training moves nearly every value of whatever it touches, and this
# many reach every expert of a layer and every row of an embedding.
_SAMPLES = 2**18


class Fingerprint:
    """Equal for a copy or a conversion, on any devices. Results files hold it: never change it."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}

    def add(self, name: str, array: np.ndarray) -> None:
        """`array` is a whole weight, as the checkpoint stores it."""
        step = max(array.size // _SAMPLES - 1, 1) | 1  # odd, or it could stay in a few columns
        sample = array.reshape(-1)[::step]
        sample = sample.astype("<i4" if sample.dtype.kind == "i" else "<f4")
        self._digests[name] = hashlib.sha256(sample.tobytes()).hexdigest()

    def __str__(self) -> str:
        """Of the text model, which is the same with or without its vision tower."""
        return short_hash(self._of(vision=False))

    @property
    def of_vision(self) -> str | None:
        return short_hash(digests) if (digests := self._of(vision=True)) else None

    def _of(self, *, vision: bool) -> dict[str, str]:
        return {k: v for k, v in self._digests.items() if k.startswith(VISION_PREFIXES) == vision}


def short_hash(value: Any) -> str:
    """16 hex digits for anything that JSON can hold. The order of keys does not matter."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
