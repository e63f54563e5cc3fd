"""What lies between MLA's projections and its attention."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.absorb import low_rank, mosaic, xla
from pallas_kernels.absorb.low_rank import LowRank
from pallas_kernels.absorb.xla import Absorbed
from pallas_kernels.backends import Backend, choose_backend
from pallas_kernels.checks import FLOATS, Arguments
from pallas_kernels.norm_project import norm_project
from pallas_kernels.recording import recordable
from pallas_kernels.thin import tiles as thin_tiles
from pallas_kernels.varying import varying_like

_ROTARY = 64
_MOST_TOKENS = 1024  # in a longer pass, XLA drops the product if no attention needs it


def _why_unsupported(
    dtype: DTypeLike, tokens: int, width: int, rank: int, plain: int, rotary: int
) -> str | None:
    if rotary != _ROTARY:
        return f"it rotates {_ROTARY} columns, not {rotary}"
    if tokens > _MOST_TOKENS:
        return f"it takes at most {_MOST_TOKENS} tokens, not {tokens}"
    return thin_tiles.why_unsupported(dtype, [width], [rank, plain])


@recordable
def absorb(
    q: Float[Array, "B Q H plain+rotary"] | LowRank,
    compressed: Float[Array, "B Q width"],
    gain: Float[Array, "rank"],
    key_up: Float[Array, "H rank plain"],
    turns: Float32[Array, "B Q rotary"],
    *,
    eps: float,
    interleaved: bool,
    fp8: bool = False,
    backend: Backend = "auto",
) -> Absorbed:
    """Moves the queries into the latent's space, normalises the latent, and applies RoPE.

    Args:
        q: if `LowRank`, its norm has the same `eps`. For a few tokens, that saves a launch.
        compressed: its last columns are the latent and then the rotary key.
        gain, eps: of the latent's RMSNorm.
        turns: each pair's cosine, then each pair's sine.
        interleaved: whether the inputs' pairs are neighbours. The results hold the pairs' first
            members, then their second members.
        fp8: whether to round the entries as an FP8 cache would.
    """
    check = Arguments("absorb")
    compressed = check.array("compressed", compressed, "B Q width", *FLOATS)
    dtype = compressed.dtype
    inputs = (
        compressed,
        check.array("gain", gain, "rank", dtype),
        check.array("key_up", key_up, "H rank plain", dtype),
        check.array("turns", turns, "B Q rotary", jnp.float32),
    )
    batch, nodes, width = compressed.shape
    heads, rank, plain = key_up.shape
    rotary = turns.shape[-1]
    if width < rank + rotary:
        raise ValueError(f"absorb: compressed needs {rank} + {rotary} columns")
    unsupported = _why_unsupported(dtype, batch * nodes, width, rank, plain, rotary)
    in_mosaic = choose_backend("absorb", backend, unsupported=unsupported) == "mosaic"
    static: dict[str, Any] = {"eps": float(eps), "fp8": fp8}
    with jax.enable_x64(False):
        if isinstance(q, LowRank):
            q = LowRank(
                check.array("q.gain", q.gain, "q_rank", dtype),
                check.array("q.up", q.up, f"{heads * (plain + rotary)} q_rank", dtype),
            )
            if width < len(q.gain):
                raise ValueError(f"absorb: compressed needs the queries' {len(q.gain)} columns")
            if in_mosaic and low_rank.fits(q, key_up, interleaved):
                return varying_like(low_rank.absorb(q, *inputs, **static), *q, *inputs)
            x = compressed.reshape(-1, width)
            projected = norm_project(x, q.gain, eps=eps, weight=q.up, backend=backend)
            q = projected.product.reshape(batch, nodes, heads, -1)
        q = check.array("q", q, f"B Q H {plain + rotary}", dtype)
        run = mosaic.absorb if in_mosaic else xla.absorb
        return varying_like(run(q, *inputs, interleaved=interleaved, **static), q, *inputs)
