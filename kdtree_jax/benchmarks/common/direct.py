"""Drives an engine's programs with no scheduler, and with no reads on the host."""

from collections.abc import Sequence

from kdtree_jax.decode.state import DecodeState, Rows
from kdtree_jax.engine.engine import Engine
from kdtree_jax.engine.request import Request


def prefilled(engine: Engine, requests: Sequence[Request], chunk: int, *, sampled: bool) -> Rows:
    """A batch of prompts that each fit one chunk. With too few pages, rows share them."""
    programs, pages, used = engine.programs, engine.scheduler.free_pages, 0
    rows = programs.new_rows([None] * len(requests))
    for slot, request in enumerate(requests):
        sequence = engine.request(request.prompt_ids, request.params)
        sequence.pages = [
            pages[(used + page) % len(pages)] for page in range(sequence.pages_needed)
        ]
        used += sequence.pages_needed
        state = DecodeState(engine.caches, programs.new_rows([sequence]))
        engine.caches, row = programs.run(state, chunk, sampled=sampled)[0]
        rows = programs.insert(rows, slot, row)
    return rows
