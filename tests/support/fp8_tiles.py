"""Stand-ins for `pallas_kernels.fp8.tiles` in Pallas's interpreter.

It cannot run inline PTX, and it keeps each view of shared memory in a buffer of its own.
"""

import jax.numpy as jnp

from pallas_kernels.fp8 import rows, tiles

_start_words = tiles.start_words


def start_words(stages, place, words, barrier):
    stages.values[place] = words[...].view(jnp.bfloat16)
    _start_words(stages, place, words, barrier)


def widen(stages, slot, rank):
    stages.values[slot] = rows.unpack(stages.words[slot, :, rank // 2 :], rank, jnp.bfloat16)
