"""How a block of the expert kernel finds its work, with no sort and no launch before it.

A choice is one entry of the flattened [T, k] expert ids. Each block scans the choices of a span
of tokens, and lists those that name its expert. Their order does not affect any result.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from pallas_kernels import lanes
from pallas_kernels.lanes import Word
from pallas_kernels.layouts import THREADS

_MAX_SPAN_TOKENS = 4096  # bounds the list in shared memory
_MEMBERS_A_SPAN = 128  # on average; more would leave too few blocks to fill the GPU
_MAX_TOKENS_AT_ONCE = 8  # in each thread
_MEMBERS, _EARLIER = 0, 1


class Routing(NamedTuple):
    tokens: int
    per_token: int
    experts: int

    @property
    def choices(self) -> int:
        return self.tokens * self.per_token

    @property
    def by_choice(self) -> bool:
        """With few choices, each gets blocks, and an expert's first choice does all its work."""
        return self.choices <= min(self.experts, _MAX_SPAN_TOKENS)

    @property
    def span_tokens(self) -> int:
        return min(self.tokens, _MAX_SPAN_TOKENS, _MEMBERS_A_SPAN * self.experts // self.per_token)

    @property
    def grid(self) -> tuple[int, int]:
        """A block for each span of tokens and each owner, which is a choice or an expert."""
        owners = self.choices if self.by_choice else self.experts
        return pl.cdiv(self.tokens, self.span_tokens), owners

    def scratch_types(self) -> list[Any]:
        return [plgpu.SMEM((self.span_tokens,), jnp.int32), plgpu.SMEM((2,), jnp.int32)]


def list_members(
    routing: Routing, span: Array, owner: Array, expert_ids: Any, members: Any, counters: Any
) -> tuple[Int32[Array, ""], Int32[Array, ""]]:
    """Fills `members`. Returns the block's expert, and how many choices it must compute."""
    thread = lanes.thread_ids()
    expert = expert_ids[owner] if routing.by_choice else owner
    exists = (expert >= 0) & (expert < routing.experts)
    if routing.by_choice and routing.tokens == 1:  # a token's experts are distinct
        lanes.write_shared(members, thread, lanes.each(owner), thread == 0)
        lanes.synchronize()
        return expert, lanes.as_integer(exists)
    lanes.write_shared(counters, thread, lanes.each(0), thread < 2)
    lanes.synchronize()

    end = jnp.minimum((span + 1) * routing.span_tokens, routing.tokens)
    reads = min(pl.cdiv(routing.span_tokens, THREADS), _MAX_TOKENS_AT_ONCE)
    words = math.gcd(routing.per_token, 4)

    def choice_of(token: Word) -> Word:
        """The one that names this block's expert, or -1."""
        first = jnp.minimum(token, end - 1) * routing.per_token
        choice = lanes.each(-1)
        for plus in range(0, routing.per_token, words):
            for index, name in enumerate(lanes.read(expert_ids, first, plus=plus, words=words)):
                choice = jnp.where(name == expert, first + (plus + index), choice)
        return jnp.where(token < end, choice, -1)

    @pl.loop(0, pl.cdiv(routing.span_tokens, reads * THREADS))
    def _scan(step: Array) -> None:
        first = span * routing.span_tokens + step * (reads * THREADS)
        for choice in [choice_of(thread + (first + i * THREADS)) for i in range(reads)]:
            ours = choice >= 0
            place = lanes.take_ticket(counters, lanes.each(_MEMBERS), ours)
            lanes.write_shared(members, place, choice, ours)
            if routing.by_choice:
                lanes.take_ticket(counters, lanes.each(_EARLIER), ours & (choice < owner))

    lanes.synchronize()
    has_work = exists & (counters[_EARLIER] == 0)
    return expert, jnp.where(has_work, counters[_MEMBERS], 0)
