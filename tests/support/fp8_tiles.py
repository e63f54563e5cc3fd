"""Stand-ins for `pallas_kernels.fp8.tiles` in Pallas's interpreter.

It cannot run inline PTX, and it keeps each view of shared memory in a buffer of its own.
"""

import jax.numpy as jnp

from pallas_kernels.fp8 import rows, tiles

_start_rotary_keys = tiles.start_rotary_keys


def start_rotary_keys(stages, slot, words, barrier):
    stages.values[slot] = words[...].view(jnp.bfloat16)
    _start_rotary_keys(stages, slot, words, barrier)


def widen(stages, slot, rank, part=tiles.WHOLE):
    if part.stop == 1:
        stages.values[slot] = rows.unpack(stages.words[slot, :, rank // 2 :], rank, jnp.bfloat16)
