"""A router's choice in Mosaic GPU: one launch, where XLA's sort and later ops take several."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.experts.packing import NO_EXPERT
from pallas_kernels.launch import gpu_kernel
from pallas_kernels.layouts import LANES, one_warp
from pallas_kernels.ranking import SPENT, first, keys_of
from pallas_kernels.route.xla import LEAST_SUM


@partial(jax.jit, static_argnums=(3, 4, 5))
def route(
    logits: Float32[Array, "T experts"],
    bias: Float32[Array, "#T experts"],
    live: Bool[Array, "T"],
    topk: int,
    normalize: bool,
    scaling: float,
) -> tuple[Int32[Array, "T k"], Float32[Array, "T k"]]:
    tokens, experts = logits.shape
    padding = ((0, 0), (0, -experts % LANES))
    return gpu_kernel(
        partial(_route_kernel, experts, normalize, scaling),
        out_type=[jax.ShapeDtypeStruct((tokens, topk), kind) for kind in (jnp.int32, jnp.float32)],
        grid=(tokens,),
        grid_names=("token",),
        kernel_name="route",
        compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True),
    )(jnp.pad(logits, padding), jnp.pad(bias, padding), live.astype(jnp.int32))


def _route_kernel(experts: int, normalize: bool, scaling: float, *refs: Any) -> None:
    logits, bias, live, expert_ids, weights = refs
    token = lax.axis_index("token")
    is_live = live[token] != 0
    load = partial(plgpu.load, layout=one_warp(), optimized=False)
    ids = plgpu.broadcasted_iota(jnp.int32, logits.shape[1:], 0, layout=one_warp())
    all_logits = load(logits.at[token])
    all_biases = load(bias.at[token if bias.shape[0] > 1 else 0])
    keys = jnp.where(ids < experts, keys_of(_sigmoid(all_logits) + all_biases), SPENT)
    chosen = []
    for _ in range(expert_ids.shape[1]):
        chosen.append(first(keys == jnp.max(keys), ids))
        keys = jnp.where(ids == chosen[-1], SPENT, keys)
    scores = [_sigmoid(logits[token, expert]) for expert in chosen]
    factor = scaling / (sum(scores) + LEAST_SUM) if normalize else scaling
    for rank, (expert, score) in enumerate(zip(chosen, scores, strict=True)):
        expert_ids[token, rank] = jnp.where(is_live, expert, NO_EXPERT)
        weights[token, rank] = score * factor


def _sigmoid(x: Array) -> Array:
    """Within a few units of the last place, without the branches of a division."""
    root = lax.rsqrt(1 + jnp.exp(-x))
    return root * root
