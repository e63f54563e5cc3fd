"""An MLA cache row in FP8: the latent in e4m3 with one scale, and the rotary key in bfloat16.

A row is int16, so that every copy keeps its bits. Word c of the first `rank / 2` has the latent's
column c in its low byte and column `c + rank / 2` in its high byte, so a kernel can widen them
where they land. The rotary key follows.

The scale is a power of two. So bfloat16 holds each rounded value exactly, and rounding it again
changes nothing. Its exponent replaces the last bit of the rotary key's first four values, since
Mosaic copies tiles only from rows that are multiples of 128 bytes.
"""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int16, Int32

DTYPE = "int16"
EXPONENT_BITS = 4
LEAST_EXPONENT = 1 - 2**EXPONENT_BITS  # of a scale; the largest scale is 1
LARGEST_CODE = 448.0
LARGEST_ROTARY = float(jnp.finfo(jnp.bfloat16).max)
_E4M3 = jnp.finfo(jnp.float8_e4m3fn)


def can_hold(width: int, rank: int) -> bool:
    return rank % 2 == 0 and width - rank >= EXPONENT_BITS


def row_width(width: int, rank: int) -> int:
    """Of the row for an entry of `width` values, whose first `rank` are the latent."""
    return width - rank // 2


def rank_of(rows: Int16[Array, "... row"], width: int) -> int:
    return 2 * (width - rows.shape[-1])


def holds_fp8(cache: Array) -> bool:
    return cache.dtype == DTYPE


def round_entries(entries: Float[Array, "... width"], rank: int) -> Float[Array, "... width"]:
    """What the cache would give back for them."""
    codes, scale, rotary = _round(entries, rank)
    rotary = rotary.view(jnp.bfloat16).astype(entries.dtype)
    return jnp.concatenate([(codes * scale).astype(entries.dtype), rotary], -1)


def pack(entries: Float[Array, "... width"], rank: int) -> Int16[Array, "... row"]:
    codes, _, rotary = _round(entries, rank)
    low, high = jnp.split(codes.astype(_E4M3.dtype).view(jnp.uint8).astype(DTYPE), 2, -1)
    return jnp.concatenate([low | high << 8, rotary], -1)


def unpack(rows: Int16[Array, "... row"], rank: int, dtype: DTypeLike) -> Float[Array, "... width"]:
    words, rotary = jnp.split(rows, [rank // 2], -1)
    codes = jnp.concatenate([words, words >> 8], -1).astype(jnp.uint8).view(_E4M3.dtype)
    bits = [(rotary[..., bit, None].astype(jnp.int32) & 1) << bit for bit in range(EXPONENT_BITS)]
    latent = codes.astype(jnp.float32) * power_of_two(sum(bits, jnp.int32(LEAST_EXPONENT)))
    return jnp.concatenate([latent.astype(dtype), rotary.view(jnp.bfloat16).astype(dtype)], -1)


def _round(
    entries: Float[Array, "... width"], rank: int
) -> tuple[Float32[Array, "... rank"], Float32[Array, "... 1"], Int16[Array, "... rotary"]]:
    """The latent over its scale, the scale, and the rotary key's words.

    This rounds by arithmetic, since XLA may drop a conversion to a narrow type and back.
    """
    latent, rotary = jnp.split(entries.astype(jnp.float32), [rank], -1)
    exponent = scale_exponent(jnp.abs(latent).max(-1, keepdims=True))
    codes = jnp.clip(latent * power_of_two(-exponent), -LARGEST_CODE, LARGEST_CODE)
    binade = (jnp.abs(codes).view(jnp.int32) >> 23) - 127
    step = jnp.maximum(binade, _E4M3.minexp) - _E4M3.nmant
    codes = jnp.round(codes * power_of_two(-step)) * power_of_two(step)

    words = jnp.clip(rotary, -LARGEST_ROTARY, LARGEST_ROTARY).astype(jnp.bfloat16).view(DTYPE)
    column = lax.broadcasted_iota(jnp.int32, words.shape, words.ndim - 1)
    bit = ((exponent - LEAST_EXPONENT) >> column & 1).astype(DTYPE)
    return codes, power_of_two(exponent), jnp.where(column < EXPONENT_BITS, words & -2 | bit, words)


def scale_exponent(largest: Float32[Array, "*shape"]) -> Int32[Array, "*shape"]:
    """Of the least scale under which `largest` rounds to at most 448, which is 1.75 * 2^8."""
    bits = lax.bitcast_convert_type(largest, jnp.int32) & 0x7FFFFFFF
    # A mantissa above 1.8125 would round up to 1.875, and carries into the exponent here.
    exponent = ((bits - (13 * 2**19 + 1)) >> 23) + (1 - 127 - 8)
    return jnp.minimum(jnp.maximum(exponent, LEAST_EXPONENT), 0)


def power_of_two(exponent: Int32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
