"""Whether a sequence's mask is steady enough to be held for a step of several rounds."""

from dataclasses import dataclass

import numpy as np

from kdtree_jax.text.grammar.matcher import Mask

# A wrong guess wastes about six rounds, and so many tokens under a right one win them back.
TOKENS_TO_PAY = 16


@dataclass
class MaskRun:
    """The latest mask that the host has computed for a sequence's next token."""

    mask: Mask | None = None
    free: bool = False  # in reasoning or text, which only a marker ends
    tokens: int = 0  # since the mask last changed
    patience: int = TOKENS_TO_PAY  # the tokens after which it counts as steady
    _start: int = 0

    @property
    def steady(self) -> bool:
        return self.free or self.tokens >= self.patience

    def see(self, mask: Mask, output_length: int, *, free: bool) -> None:
        if self.mask is None or not np.array_equal(mask, self.mask):
            self.mask = mask
            self._start = output_length
        self.free = free
        self.tokens = output_length - self._start

    def learn_from_a_miss(self, tokens: int) -> None:
        """`tokens` is the length of the run that was held. Escapes keep those of code short."""
        if tokens < self.patience + TOKENS_TO_PAY:
            self.patience *= 2
