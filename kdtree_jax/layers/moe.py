"""The mixture-of-experts block: a sigmoid router, routed experts and a shared expert."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float32, Int32

from kdtree_jax.fields import Fields
from kdtree_jax.layers import int4
from kdtree_jax.layers.experts import Experts
from kdtree_jax.layers.feed_forward import FeedForward
from kdtree_jax.layers.linear import RMSNorm
from kdtree_jax.layers.parameter import declare, with_values
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.layers.stream import Stream, after_norm
from pallas_kernels.backends import Backend
from pallas_kernels.experts import all_experts
from pallas_kernels.route import route


@dataclass(frozen=True)
class MoEConfig:
    experts: int
    experts_per_token: int
    shared_experts: int
    width: int
    groups: int
    groups_per_token: int
    normalize: bool
    scaling: float
    packed: bool

    @classmethod
    def from_config(cls, config: Fields, *, packed: bool) -> "MoEConfig":
        config.only("scoring_func", "sigmoid")
        config.only("topk_method", "noaux_tc")
        config.only("moe_layer_freq", 1)
        groups = config.integer("n_group", 1)
        moe = cls(
            experts=config.integer("n_routed_experts"),
            experts_per_token=config.integer("num_experts_per_tok"),
            shared_experts=config.integer("n_shared_experts"),
            width=config.integer("moe_intermediate_size"),
            groups=groups,
            groups_per_token=config.integer("topk_group") if groups > 1 else 1,
            normalize=config.boolean("norm_topk_prob"),
            scaling=config.number("routed_scaling_factor"),
            packed=packed,
        )
        if moe.experts % groups or moe.experts < 2 * groups or moe.groups_per_token > groups:
            raise config.error(
                "n_group", f"({groups}) does not fit n_routed_experts and topk_group"
            )
        if moe.experts_per_token > (offered := moe.experts // groups * moe.groups_per_token):
            raise config.error("num_experts_per_tok", f"exceeds the {offered} experts on offer")
        for key in ("hidden_size", "moe_intermediate_size") if packed else ():
            if config.integer(key) % int4.GROUP:
                raise config.error(key, f"must be a multiple of {int4.GROUP} for INT4 experts")
        return moe


class Router(nnx.Module):
    """It computes in float32, in any model dtype: rounding here changes which experts run."""

    def __init__(self, hidden: int, config: MoEConfig, runtime: Runtime) -> None:
        self.config = config
        self.runtime = runtime
        self.weight = declare((config.experts, hidden), "float32", (None, None))
        self.e_score_correction_bias = declare((config.experts,), "float32", (None,), "bias")

    def choose(
        self, logits: Float32[Array, "T experts"], live: Bool[Array, "T"]
    ) -> tuple[Int32[Array, "T k"], Float32[Array, "T k"]]:
        """The chosen experts and their weights. The bias steers the choice alone."""
        config = self.config
        bias = self.e_score_correction_bias[...][None]
        if config.groups > 1:
            groups = (jax.nn.sigmoid(logits) + bias).reshape(len(logits), config.groups, -1)
            best = lax.top_k(lax.top_k(groups, 2)[0].sum(-1), config.groups_per_token)[1]
            allowed = (best[..., None] == jnp.arange(config.groups)).any(1)
            bias = jnp.where(jnp.repeat(allowed, groups.shape[-1], 1), bias, -jnp.inf)
        return route(
            logits,
            bias,
            live,
            topk=config.experts_per_token,
            normalize=config.normalize,
            scaling=config.scaling,
            backend=self.runtime.kernel_backend,
        )

    def prepared(self, mesh: Mesh) -> "Router":
        """Narrows a weight that bfloat16 holds exactly, as Moonshot's is, for the tensor cores.

        Nothing is rounded: float32 holds a product of two bfloat16 values.
        """
        weight = self.weight[...]
        bias = self.e_score_correction_bias[...]
        traced = isinstance(weight, jax.core.Tracer)  # with no values, expect a published router
        if self.runtime.dtype == "bfloat16" and (traced or _fits_bfloat16(weight)):
            weight = weight.astype(jnp.bfloat16)
        return with_values(self, {"weight": weight, "e_score_correction_bias": bias})


@jax.jit
def _fits_bfloat16(weight: Float32[Array, "experts hidden"]) -> Bool[Array, ""]:
    return (lax.bitcast_convert_type(weight, jnp.uint32) << 16 == 0).all()


class MoE(nnx.Module):
    def __init__(self, hidden: int, config: MoEConfig, runtime: Runtime) -> None:
        self.runtime = runtime
        self.gate = Router(hidden, config, runtime)
        self.experts = Experts(
            config.experts, hidden, config.width, runtime.dtype, packed=config.packed
        )
        self.shared_experts = FeedForward(hidden, config.width * config.shared_experts, runtime)

    def __call__(
        self, norm: RMSNorm, stream: Stream, live: Bool[Array, "T"], backend: Backend
    ) -> tuple[Stream, Int32[Array, "T k"]]:
        """Also returns the chosen experts. Tokens that are not `live` choose none."""
        shared = self.shared_experts
        matrices = {"weight": self.gate.weight[...], "gate_up": shared.gate_and_up()}
        inputs = after_norm(norm, stream, **matrices, out_dtype=jnp.float32, backend=backend)
        expert_ids, routing_weights = self.gate.choose(inputs.product, live)
        partial = all_experts(
            inputs.normed,
            expert_ids,
            routing_weights,
            *self.experts.matrices(),
            inputs.activations,
            shared.down_proj.weight[...],
            backend=self.runtime.kernel_backend,
        )
        return Stream(inputs.stream, self.runtime.all_reduce(partial)), expert_ids
