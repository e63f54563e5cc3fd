"""Launches the Mosaic GPU expert kernel, with tiles that suit the number of tokens."""

import math
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import lanes
from pallas_kernels.experts.kernel import CHUNK, SLOTS, Tiles, arrange, expert_kernel
from pallas_kernels.experts.members import Routing
from pallas_kernels.experts.packing import Packed
from pallas_kernels.layouts import WARPS


def why_unsupported(dtype: DTypeLike, hidden: int, width: int, *, packed: bool) -> str | None:
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"it takes bfloat16, not {jnp.dtype(dtype)}"
    if not packed:
        return "it takes INT4 experts"
    if hidden % CHUNK or width % CHUNK:
        return f"the hidden size {hidden} and a shard's width {width} must be multiples of {CHUNK}"
    return None


def choose_tiles(routing: Routing, hidden: int, width: int) -> tuple[Tiles, Tiles]:
    """For gate and up, and for down."""
    members = routing.span_tokens * routing.per_token / routing.experts  # on average
    down_chunks = math.gcd(width // CHUNK, 2)
    if members > 0.75 * SLOTS:
        # Bound by arithmetic: the warps share the tokens, and long blocks pay for the scan.
        passes = math.gcd(hidden // 128, 14)
        gated, down = Tiles(4, 7, 1, 1, 1), Tiles(2, 8, down_chunks, 1, passes)
        return _fit_slots(gated, members), _fit_slots(down, members)
    # Bound by memory: many small blocks, each with many reads in flight.
    warps = WARPS if hidden % (WARPS * CHUNK) == 0 else 1
    chunks = math.gcd(hidden // (warps * CHUNK), 14 if routing.tokens == 1 else 2)
    if routing.tokens == 1:
        return Tiles(2, 1, chunks, warps, 1), Tiles(1, 1, down_chunks, 1, 1)
    passes = math.gcd(hidden // 128, 2 if routing.tokens <= 16 else 4)
    return Tiles(2, 1, chunks, warps, 1), Tiles(2, 1, down_chunks, 1, passes)


def _fit_slots(largest: Tiles, members: float) -> Tiles:
    """Most experts have about the average of tokens, and get one of up to two bodies that just fit
    them. The others get a body with more slots."""
    usual = math.ceil(members / SLOTS)
    slots = min(usual + 2, largest.slots)  # which fill a thread's registers
    fewer = range(max(usual - 1, 2), min(max(usual, 2) + 1, slots))
    return largest._replace(slots=slots, fewer_slots=tuple(fewer))


@jax.jit
def routed_experts(
    x: Float[Array, "T hidden"],
    expert_ids: Int32[Array, "T k"],
    routing_weights: Float32[Array, "T k"],
    gate: Packed,
    up: Packed,
    down: Packed,
) -> Float32[Array, "T hidden"]:
    (experts, width, _), hidden = gate.words.shape, x.shape[1]
    routing = Routing(len(x), expert_ids.shape[1], experts)
    if routing.choices * max(hidden, width) >= 2**31:
        raise ValueError(f"routed_experts: {len(x)} tokens overflow the kernel's 32-bit offsets")
    gated_tiles, down_tiles = choose_tiles(routing, hidden, width)

    def launch(name: str, tiles: Tiles, inputs: Array, *matrices: Packed) -> Array:
        outputs, inputs = matrices[0].words.shape[1], arrange(inputs) if tiles.arranged else inputs
        return lanes.kernel(
            partial(expert_kernel, routing, tiles),
            out_type=jax.ShapeDtypeStruct((routing.choices, outputs), x.dtype),
            scratch_types=[*routing.scratch_types(), tiles.scratch_type()],
            grid=(*routing.grid, outputs // tiles.block_outputs(gated=len(matrices) == 2)),
            grid_names=("span", "owner", "rows"),
            kernel_name=name,
        )(inputs, expert_ids.reshape(-1), routing_weights.reshape(-1), matrices)

    activations = launch("experts_gate_up", gated_tiles, x, gate, up)
    terms = launch("experts_down", down_tiles, activations, down).reshape(*expert_ids.shape, hidden)
    # XLA folds this sum into the addition that follows it. Atomics would not be repeatable.
    computed = (expert_ids >= 0) & (expert_ids < experts)
    terms = jnp.where(computed[..., None], terms, 0).astype(jnp.float32)
    return reduce(jnp.add, jnp.unstack(terms, axis=1))
