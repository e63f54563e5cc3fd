"""Chats as tokens: which are held out, and how they are packed into batches of one shape."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from kdtree_jax.errors import UserError
from kdtree_jax.layers.cache import pages_for
from kdtree_jax.loading.fingerprint import short_hash
from pallas_kernels.attention.geometry import PAGE_SIZE
from pallas_kernels.trees import PAD

_HELD_OUT_SHARE = 20  # one prompt in so many
_MOST_HELD_OUT = 64


class Chat(NamedTuple):
    tokens: Int32[np.ndarray, "N"]
    answer_start: int

    @property
    def room(self) -> int:
        """The tokens that it takes in a batch, where each chat starts a page."""
        return pages_for(len(self.tokens)) * PAGE_SIZE


class Batch(NamedTuple):
    tokens: Int32[np.ndarray, "T"]  # padded with -1
    positions: Int32[np.ndarray, "T"]  # within its chat
    to_come: Int32[np.ndarray, "T"]  # in an answer, the tokens of it that follow; elsewhere 0


def hold_out(chats: Sequence[Chat]) -> tuple[list[Chat], list[Chat]]:
    """The chats to train on, and the others. All answers to one prompt are on the same side."""
    usable = [chat for chat in chats if len(chat.tokens) - chat.answer_start > 1]
    keys = [short_hash(chat.tokens[: chat.answer_start].tolist()) for chat in usable]
    if len(distinct := sorted(set(keys))) < 2:
        raise UserError("training needs two different prompts with answers of two tokens or more")
    held = set(distinct[: min(max(len(distinct) // _HELD_OUT_SHARE, 1), _MOST_HELD_OUT)])
    sides: tuple[list[Chat], list[Chat]] = [], []
    for key, chat in zip(keys, usable, strict=True):
        sides[key in held].append(chat)
    return sides


def in_groups(chats: Iterable[Chat], size: int) -> Iterator[list[Chat]]:
    """In order, as many at a time as fit in `size` tokens."""
    group: list[Chat] = []
    used = 0
    for chat in chats:
        if used + chat.room > size:
            yield group
            group, used = [], 0
        group.append(chat)
        used += chat.room
    yield group


def shuffled_groups(chats: Sequence[Chat], size: int, seed: int) -> Iterator[list[Chat]]:
    """Pass after pass. It depends on its arguments alone, so a resumed run can skip ahead."""
    for epoch in count():
        order = np.random.default_rng([seed, epoch]).permutation(len(chats))
        yield from in_groups((chats[index] for index in order.tolist()), size)


def pack(chats: Sequence[Chat], size: int) -> Batch:
    batch = Batch(np.full(size, PAD, np.int32), *np.zeros((2, size), np.int32))
    start = 0
    for chat in chats:
        positions = np.arange(len(chat.tokens))
        place = slice(start, start + len(positions))
        batch.tokens[place] = chat.tokens
        batch.positions[place] = positions
        batch.to_come[place] = np.where(positions >= chat.answer_start, positions[::-1], 0)
        start += chat.room
    return batch
