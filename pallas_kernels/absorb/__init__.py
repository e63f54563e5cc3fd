"""What lies between MLA's projections and its attention."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.absorb import mosaic, xla
from pallas_kernels.absorb.xla import Absorbed
from pallas_kernels.backends import Backend, choose_backend
from pallas_kernels.checks import FLOATS, Arguments
from pallas_kernels.recording import recordable
from pallas_kernels.thin import tiles as thin_tiles
from pallas_kernels.varying import varying_like

_ROTARY = 64


def _why_unsupported(
    dtype: DTypeLike, tokens: int, width: int, rank: int, plain: int, rotary: int
) -> str | None:
    if rotary != _ROTARY:
        return f"it rotates {_ROTARY} columns, not {rotary}"
    return thin_tiles.why_unsupported(dtype, tokens, [width], [rank, plain])


@recordable
def absorb(
    q: Float[Array, "B Q H plain+rotary"],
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
        compressed: its last columns are the latent and then the rotary key.
        gain, eps: of the latent's RMSNorm.
        turns: each pair's cosine, then each pair's sine.
        interleaved: whether the inputs' pairs are neighbours. The results hold the pairs' first
            members, then their second members.
        fp8: whether to round the entries as an FP8 cache would.
    """
    check = Arguments("absorb")
    q = check.array("q", q, "B Q H head_dim", *FLOATS)
    inputs = (
        q,
        check.array("compressed", compressed, "B Q width", q.dtype),
        check.array("gain", gain, "rank", q.dtype),
        check.array("key_up", key_up, "H rank plain", q.dtype),
        check.array("turns", turns, "B Q rotary", jnp.float32),
    )
    batch, nodes, width = compressed.shape
    _, rank, plain = key_up.shape
    rotary = turns.shape[-1]
    if q.shape[-1] != plain + rotary or width < rank + rotary:
        raise ValueError(
            f"absorb: q needs {plain} + {rotary} columns, and compressed {rank} + {rotary}"
        )
    unsupported = _why_unsupported(q.dtype, batch * nodes, width, rank, plain, rotary)
    run: Callable[..., Absorbed] = xla.absorb
    if choose_backend("absorb", backend, unsupported=unsupported) == "mosaic":
        run = mosaic.absorb
    with jax.enable_x64(False):
        absorbed = run(*inputs, eps=float(eps), interleaved=interleaved, fp8=fp8)
        return varying_like(absorbed, *inputs)
