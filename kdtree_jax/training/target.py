"""Trains a model of Kimi's architecture on next-token prediction."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float32, Int32, PRNGKeyArray

from kdtree_jax.layers.linear import RMSNorm
from kdtree_jax.layers.mla import MLA
from kdtree_jax.layers.moe import MoE
from kdtree_jax.layers.parameter import named_parameters
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.layers.stream import Stream, out_of_block
from kdtree_jax.loading.stored import NamedArrays
from kdtree_jax.sharding import make_mesh
from kdtree_jax.targets.kimi import Kimi, KimiConfig
from kdtree_jax.training.optimize import (
    Parameters,
    Schedule,
    as_model,
    initial_parameters,
    optimize,
)
from pallas_kernels.experts import packing
from pallas_kernels.matmul import contract

_BALANCE_STEP = 1e-3


class TargetTrainer:
    """Trains at the full context length. INT4 experts are trained through their rounding."""

    def __init__(self, config: KimiConfig, dtype: str) -> None:
        self._config = config
        self._unpacked = replace(config, moe=replace(config.moe, packed=False))
        self._model = self._unpacked.build(Runtime(dtype, kernel_backend="xla"))  # has gradients
        self._window = config.max_positions + 1

    def train(self, stream: np.ndarray, schedule: Schedule) -> Parameters:
        def objective(
            parameters: Parameters, stream: Int32[Array, "N"], key: PRNGKeyArray
        ) -> tuple[Array, Parameters]:
            starts = jax.random.randint(
                key, (schedule.batch_size, 1), 0, len(stream) - self._window + 1
            )
            return self._loss(parameters, stream[starts + jnp.arange(self._window)])

        parameters = initial_parameters(self._unpacked.build(Runtime("float32")), schedule.seed)
        return optimize(objective, parameters, jnp.asarray(stream), schedule, make_mesh(1))

    def held_out_loss(self, parameters: Parameters, stream: np.ndarray, batch_size: int) -> float:
        """Nats a token, over the stream's whole batches of windows."""
        count = len(stream) // self._window
        batch_size = min(batch_size, count)
        whole = count // batch_size * batch_size * self._window
        loss = jax.jit(lambda parameters, tokens: self._loss(parameters, tokens)[0])
        batches = stream[:whole].reshape(-1, batch_size, self._window)
        return float(np.mean([loss(parameters, tokens) for tokens in batches]))

    def export(self, parameters: Parameters) -> NamedArrays:
        quantize = jax.jit(packing.quantize)
        for name, weight in named_parameters(self._unpacked.build(Runtime("bfloat16"))).items():
            if self._is_packed(name):
                words, scales = jax.device_get(quantize(parameters[name]))
                yield from ((f"{name}_packed", words), (f"{name}_scale", scales))
            else:
                yield name, np.asarray(parameters[name]).astype(weight.dtype)

    def _is_packed(self, name: str) -> bool:
        return self._config.moe.packed and ".experts." in name

    def _loss(
        self, parameters: Parameters, tokens: Int32[Array, "B T+1"]
    ) -> tuple[Float32[Array, ""], Parameters]:
        rounded = {name: _rounded(x) for name, x in parameters.items() if self._is_packed(name)}
        logits, nudges = forward(as_model(self._model, parameters | rounded), tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(), nudges


def forward(model: Kimi, tokens: Int32[Array, "B T"]) -> tuple[Float32[Array, "B T V"], Parameters]:
    """Differentiable logits, and the router bias steps that would even out the experts' load."""
    stream = Stream.of(model.embed(tokens))
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1], dtype=jnp.int32), tokens.shape)
    live = jnp.ones(tokens.size, bool)
    nudges = {}
    for index, layer in enumerate(model.layers):
        stream = _expanded_attention(layer.self_attn, layer.input_layernorm, stream, positions)
        if isinstance(layer.mlp, MoE):
            stream, chosen = layer.mlp(layer.post_attention_layernorm, stream, live, "xla")
            load = (chosen.reshape(-1, 1) == jnp.arange(model.config.moe.experts)).sum(0)
            name = f"layers.{index}.mlp.gate.e_score_correction_bias"
            nudges[name] = _BALANCE_STEP * jnp.sign(load.mean() - load)
        else:
            stream = layer.mlp(layer.post_attention_layernorm, stream, "xla")
    return model.logits(model.norm(stream.states(tokens.shape))), nudges


def _expanded_attention(
    mla: MLA, norm: RMSNorm, stream: Stream, positions: Int32[Array, "B T"]
) -> Stream:
    """MLA with its heads written out, which is cheaper than the absorbed form without a cache."""
    config = mla.config
    x, q, absorbed = mla.attention_inputs(norm, stream, positions, "xla")
    assert q is not None
    q_plain, q_rotary = jnp.split(q, [config.plain_dim], -1)
    q = jnp.concatenate([q_plain, config.rope.rotate(q_rotary, positions)], -1)
    latent, rotary = jnp.split(absorbed.entries, [config.kv_rank], -1)
    key_up, value_up = mla.up_projections()
    plain = contract("btc,hcd->bthd", latent, key_up)
    values = contract("btc,hdc->bthd", latent, value_up)
    keys = jnp.concatenate([plain, jnp.repeat(rotary[:, :, None], config.heads, 2)], -1)
    width = max(q.shape[-1], config.value_dim)
    # The fused attention wants one width for all three.
    padded = (jnp.pad(a, [(0, 0)] * 3 + [(0, width - a.shape[-1])]) for a in (q, keys, values))
    mixed = jax.nn.dot_product_attention(
        *padded,
        scale=config.geometry.scale,
        is_causal=True,
        implementation="cudnn" if x.dtype == jnp.bfloat16 else "xla",
    )
    return out_of_block(x, mixed[..., : config.value_dim], mla.o_proj, mla.runtime, "xla")


def _rounded(matrix: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """The INT4 values going forward, and the identity going back."""
    exact = lax.stop_gradient(matrix)
    return packing.dequantize(*packing.quantize(exact), jnp.float32) + (matrix - exact)
