"""Launches the Mosaic GPU expert kernels, with tiles that suit the number of tokens."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import lanes
from pallas_kernels.backends import Card
from pallas_kernels.experts import sorting, staged
from pallas_kernels.experts.kernel import CHUNK, SLOTS, Block, Tiles, expert_kernel
from pallas_kernels.experts.members import Routing
from pallas_kernels.experts.packing import Packed
from pallas_kernels.layouts import WARPS

_FEW_MEMBERS = 4  # choices of an expert, on average
# For gate and up, by the most such members. Small tiles let more blocks share a multiprocessor,
# and large ones read the tokens less often. Two blocks must fit in its shared memory.
_STAGED_TILES = {
    6: staged.Tiles(rows=2, sizes=(8, 16), stages=2, unpacked=4),
    12: staged.Tiles(rows=2, sizes=(16, 24), stages=2, unpacked=4),
    24: staged.Tiles(rows=2, sizes=(16, 24, 32, 40), stages=2),
    48: staged.Tiles(rows=4, sizes=(32, 48, 64), stages=2),
    math.inf: staged.Tiles(rows=4, sizes=(32, 64, 80, 88, 96), stages=2),
}


def why_unsupported(dtype: DTypeLike, hidden: int, width: int, *, packed: bool) -> str | None:
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"it takes bfloat16, not {jnp.dtype(dtype)}"
    if not packed:
        return "it takes INT4 experts"
    if hidden % CHUNK or width % CHUNK:
        return f"the hidden size {hidden} and a shard's width {width} must be multiples of {CHUNK}"
    return None


def choose_tiles(routing: Routing, hidden: int, width: int) -> tuple[Tiles, Tiles]:
    """The tiles of the launch for gate and up, and those of the launch for down."""
    members = routing.span_tokens * routing.per_token / routing.experts  # on average
    down_chunks = math.gcd(width // CHUNK, 2)
    if members > 0.75 * SLOTS:
        # Bound by arithmetic: warps share the tokens, and few, long blocks scan the ids less often.
        gated = Tiles(4, 7, 1, 1, 1)
        down = Tiles(2, 8, down_chunks, 1, math.gcd(hidden // 128, 14))
        return _fit_slots(gated, members), _fit_slots(down, members)
    # Bound by memory: many small blocks, each with many reads in flight.
    warps = WARPS if hidden % (WARPS * CHUNK) == 0 else 1
    chunks = math.gcd(hidden // (warps * CHUNK), 14 if routing.tokens == 1 else 2)
    if routing.tokens == 1:
        return Tiles(1, 1, chunks, warps, 1), Tiles(1, 1, down_chunks, 1, 1)
    passes = math.gcd(hidden // 128, 2 if routing.tokens <= 16 else 4)
    return Tiles(2, 1, chunks, warps, 1), Tiles(2, 1, down_chunks, 1, passes)


def _fit_slots(largest: Tiles, members: float) -> Tiles:
    """The kernel has a body for each of a few token counts, and a block runs the least that fits.

    Up to two bodies are near the average count, which most experts have. One more is larger.
    """
    usual = math.ceil(members / SLOTS)
    slots = min(usual + 2, largest.slots)  # more than `largest` would not fit in registers
    fewer = range(max(usual - 1, 2), min(max(usual, 2) + 1, slots))
    return largest._replace(slots=slots, fewer_slots=tuple(fewer))


def choose_staged_tiles(routing: Routing, hidden: int) -> tuple[staged.Tiles, staged.Tiles]:
    """As `choose_tiles`, for Hopper's kernel. The rules were fitted on an H200."""
    members = routing.choices / routing.experts  # on average
    gated = next(tiles for most, tiles in _STAGED_TILES.items() if members <= most)
    rows = 4 if gated.sizes[-1] > 64 else 2
    return gated, gated._replace(rows=rows, stages=3, passes=math.gcd(hidden // 256, 14))


@partial(jax.jit, static_argnames="card")
def terms(
    x: Float[Array, "T hidden"],
    expert_ids: Int32[Array, "T k"],
    routing_weights: Float32[Array, "T k"],
    gate: Packed,
    up: Packed,
    down: Packed,
    *,
    card: Card,
) -> Float[Array, "T k hidden"]:
    """Each choice's weighted output. Rows whose expert id is out of range are not written."""
    experts, width, _ = gate.words.shape
    (tokens, hidden), per_token = x.shape, expert_ids.shape[1]
    routing = Routing(tokens, per_token, experts)
    if routing.choices * max(hidden, width) >= 2**31:
        raise ValueError(f"routed_experts: {tokens} tokens overflow the kernel's 32-bit offsets")
    many = routing.choices > _FEW_MEMBERS * experts
    if card.wgmma and many and math.gcd(hidden, width) % staged.COLUMNS == 0:
        first, second = choose_staged_tiles(routing, hidden)
        order = sorting.sort(x, expert_ids, experts, first.sizes[-1])
        out = staged.multiply("experts_gate_up", first, order, order.x, routing_weights, [gate, up])
        out = staged.multiply("experts_down", second, order, out, routing_weights, [down])
    else:
        out = activations(x, expert_ids, routing_weights, gate, up)
        _, tiles = choose_tiles(routing, hidden, width)
        out = _launch("experts_down", routing, tiles, out, expert_ids, None, [down])
    return out.reshape(tokens, per_token, hidden)


@jax.jit
def activations(
    x: Float[Array, "T hidden"],
    expert_ids: Int32[Array, "T k"],
    routing_weights: Float32[Array, "T k"],
    gate: Packed,
    up: Packed,
) -> Float[Array, "T*k width"]:
    """Each choice's SwiGLU activations, times its routing weight."""
    experts, width, _ = gate.words.shape
    routing = Routing(len(expert_ids), expert_ids.shape[1], experts)
    tiles, _ = choose_tiles(routing, x.shape[1], width)
    return _launch("experts_gate_up", routing, tiles, x, expert_ids, routing_weights, [gate, up])


def _launch(
    name: str,
    routing: Routing,
    tiles: Tiles,
    inputs: Array,
    expert_ids: Int32[Array, "T k"],
    routing_weights: Float32[Array, "T k"] | None,
    matrices: list[Packed],
) -> Float[Array, "T*k outputs"]:
    outputs = matrices[0].words.shape[1]
    return lanes.kernel(
        partial(expert_kernel, routing, tiles),
        out_type=jax.ShapeDtypeStruct((routing.choices, outputs), inputs.dtype),
        scratch_types=[*routing.scratch_types(), Block.scratch_type(tiles)],
        grid=(*routing.grid, outputs // tiles.block_outputs(gated=len(matrices) == 2)),
        grid_names=("span", "owner", "rows"),
        kernel_name=name,
    )(Block.arrange(tiles, inputs), expert_ids.reshape(-1), routing_weights, matrices)
