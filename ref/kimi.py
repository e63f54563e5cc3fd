"""Kimi K2.6's text model on one whole sequence: expanded heads, no cache."""

import numpy as np

from ref.attention import masked_attention
from ref.fp8 import pack, unpack
from ref.layers import (
    Config,
    Tensors,
    linear,
    matrix,
    rms_norm,
    rotations,
    sigmoid,
    swiglu,
    under,
    yarn_mscale,
)

_LATENT_EPS = 1e-6


def forward(
    config: Config,
    tensors: Tensors,
    token_ids: np.ndarray,
    embeddings: np.ndarray | None = None,
    fp8: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """token_ids [N] -> logits [N, vocabulary] and every layer's output [layers, N, hidden].

    `embeddings` [N, hidden] replace the tokens' own, as an image's do. With `fp8`, each latent and
    rotary key is rounded as an FP8 cache rounds it.
    """
    eps = config["rms_norm_eps"]
    x = matrix(tensors, "model.embed_tokens")[token_ids] if embeddings is None else embeddings
    outputs = []
    for index in range(config["num_hidden_layers"]):
        layer = under(tensors, f"model.layers.{index}.")
        normed = rms_norm(x, layer, "input_layernorm", eps)
        x = x + _attention(config, under(layer, "self_attn."), normed, fp8)
        normed = rms_norm(x, layer, "post_attention_layernorm", eps)
        dense = index < config["first_k_dense_replace"]
        x = x + (swiglu(normed, layer, "mlp") if dense else _moe(config, layer, normed))
        outputs.append(x)
    return linear(rms_norm(x, tensors, "model.norm", eps), tensors, "lm_head"), np.stack(outputs)


def _attention(config: Config, tensors: Tensors, x: np.ndarray, fp8: bool) -> np.ndarray:
    count, heads = len(x), config["num_attention_heads"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    turn = rotations(config, rotary, np.arange(count))

    def rotate(pairs: np.ndarray) -> np.ndarray:
        return (np.ascontiguousarray(pairs).view(np.complex128) * turn).view(np.float64)

    if config["q_lora_rank"] is None:
        q = linear(x, tensors, "q_proj")
    else:
        q = rms_norm(linear(x, tensors, "q_a_proj"), tensors, "q_a_layernorm", _LATENT_EPS)
        q = linear(q, tensors, "q_b_proj")
    q_plain, q_rotary = np.split(q.reshape(count, heads, -1), [plain], -1)
    latent, k_rotary = np.split(linear(x, tensors, "kv_a_proj_with_mqa"), [-rotary], -1)
    latent = rms_norm(latent, tensors, "kv_a_layernorm", _LATENT_EPS)
    k_rotary = rotate(k_rotary[:, None])
    if fp8:
        latent, k_rotary[:, 0] = _as_cached(latent, k_rotary[:, 0])
    kv = linear(latent, tensors, "kv_b_proj")
    k_plain, values = np.split(kv.reshape(count, heads, -1), [plain], -1)

    q = np.concatenate([q_plain, rotate(q_rotary)], -1)
    keys = np.concatenate([k_plain, k_rotary.repeat(heads, 1)], -1)
    mscale = yarn_mscale(config.get("rope_scaling") or {}, "mscale_all_dim")
    scale = (plain + rotary) ** -0.5 * mscale**2
    out = masked_attention(q, keys, values, np.tri(count, dtype=bool), scale)
    return linear(out.reshape(count, -1), tensors, "o_proj")


def _as_cached(latent: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A cache's row has the rotary pairs' first members before their second members."""
    rank = latent.shape[1]
    entries = np.concatenate([latent, pairs[:, ::2], pairs[:, 1::2]], 1)
    latent, halves = np.split(unpack(pack(entries, rank), rank), [rank], 1)
    return latent, np.stack(np.split(halves, 2, 1), 2).reshape(pairs.shape)


def _moe(config: Config, layer: Tensors, x: np.ndarray) -> np.ndarray:
    scores = sigmoid(linear(x, layer, "mlp.gate"))
    groups = (scores + layer["mlp.gate.e_score_correction_bias"]).reshape(
        len(x), config["n_group"], -1
    )
    group_scores = np.sort(groups)[..., -2:].sum(-1)
    groups[_ranks(group_scores) >= config["topk_group"]] = -np.inf
    weights = scores * (_ranks(groups.reshape(scores.shape)) < config["num_experts_per_tok"])
    if config["norm_topk_prob"]:
        weights /= weights.sum(-1, keepdims=True) + 1e-20
    weights *= config["routed_scaling_factor"]
    out = swiglu(x, layer, "mlp.shared_experts")
    for expert in np.flatnonzero(weights.any(0)):
        out += weights[:, expert, None] * swiglu(x, layer, f"mlp.experts.{expert}")
    return out


def _ranks(scores: np.ndarray) -> np.ndarray:
    """0 for the largest entry of each row, 1 for the next, and so on."""
    return np.argsort(np.argsort(-scores, kind="stable"))
