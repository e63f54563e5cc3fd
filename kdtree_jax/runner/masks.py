"""What grammars tell the device about a round's trees."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int32

from kdtree_jax.text.grammar.grammar import mask_bytes


class Masks(NamedTuple):
    barred: Int32[Any, "B Q words"]  # a bit for each token that may not follow a node
    reached: Bool[Any, "B Q"]  # the nodes that a path may take; without its root, a row waits

    @classmethod
    def allow_all(cls, rows: int, nodes: int, vocab_size: int) -> "Masks":
        barred = np.zeros((rows, nodes, mask_bytes(vocab_size) // 4), np.int32)
        return cls(barred, np.ones((rows, nodes), bool))
