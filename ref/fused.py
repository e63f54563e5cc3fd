"""The fused layer's ops in float64. Matrices are [out, in]."""

import numpy as np

from ref.attention import verify_attention
from ref.experts import routed_experts
from ref.layers import rms_norm, sigmoid


def norm_project(
    x: np.ndarray,
    gain: np.ndarray,
    eps: float,
    update: np.ndarray | None = None,
    weight: np.ndarray | None = None,
    gate_up: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """x and update [T, width] -> the stream, its norm, and each matrix's result."""
    stream = x.astype(np.float64) + (0 if update is None else update)
    normed = _norm(stream[:, : len(gain)], gain, eps)
    outputs = {"stream": stream}
    if weight is not None:
        outputs["product"] = normed @ weight.T
    if gate_up is not None:
        gate, up = np.split(normed @ gate_up.T, 2, -1)
        outputs["activations"] = gate * sigmoid(gate) * up
    if weight is not None and gate_up is not None:
        outputs["normed"] = normed
    return outputs


def project(
    x: np.ndarray,
    weight: np.ndarray,
    terms: np.ndarray | None = None,
    expert_ids: np.ndarray | None = None,
) -> np.ndarray:
    """x [T, in], and terms [T, k, out] that count where expert_ids [T, k] is not negative."""
    product = x.astype(np.float64) @ weight.T
    if terms is None or expert_ids is None:
        return product
    return product + terms.astype(np.float64).sum(1, where=expert_ids[..., None] >= 0)


def all_experts(
    x: np.ndarray,
    expert_ids: np.ndarray,
    routing_weights: np.ndarray,
    shared_activations: np.ndarray,
    shared_down: np.ndarray,
    **stacked: np.ndarray,
) -> np.ndarray:
    """`routed_experts`, plus shared_activations [T, shared] times shared_down [hidden, shared]."""
    routed = routed_experts(x, expert_ids, routing_weights, stacked)
    return routed + project(shared_activations, shared_down)


def absorb(
    q: np.ndarray,
    compressed: np.ndarray,
    gain: np.ndarray,
    key_up: np.ndarray,
    turns: np.ndarray,
    eps: float,
    interleaved: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """q [B, Q, H, d] and compressed [B, Q, width] -> queries [B, Q, H, W] and entries [B, Q, W]."""
    _, rank, plain = key_up.shape
    cos, sin = np.split(turns.astype(np.float64), 2, -1)

    def rotate(x: np.ndarray) -> np.ndarray:
        real, imaginary = (x[..., ::2], x[..., 1::2]) if interleaved else np.split(x, 2, -1)
        turned = (real + 1j * imaginary.astype(np.float64)) * (cos + 1j * sin)[:, :, None]
        return np.concatenate([turned.real, turned.imag], -1)

    absorbed = np.einsum("bqhd,hcd->bqhc", q[..., :plain].astype(np.float64), key_up)
    _, latent, key = np.split(compressed, [-rank - turns.shape[-1], -turns.shape[-1]], -1)
    entries = np.concatenate([_norm(latent, gain, eps), rotate(key[:, :, None])[:, :, 0]], -1)
    return np.concatenate([absorbed, rotate(q[..., plain:])], -1), entries


def low_rank_queries(
    compressed: np.ndarray, q_gain: np.ndarray, q_up: np.ndarray, heads: int, eps: float
) -> np.ndarray:
    """The first columns of compressed [B, Q, width] -> `absorb`'s q [B, Q, H, d]."""
    q = _norm(compressed[..., : len(q_gain)], q_gain, eps) @ q_up.T
    return q.reshape(*q.shape[:2], heads, -1)


def latent_attention(
    q: np.ndarray, new_rows: np.ndarray, value_up: np.ndarray, scale: float, **context: np.ndarray
) -> np.ndarray:
    """`verify_attention`, times value_up [H, value, rank] -> [B, Q, H, value]."""
    tree_kv = new_rows[:, : q.shape[1]]
    mixed = verify_attention(q, tree_kv, scale=scale, value_dim=value_up.shape[-1], **context)
    return np.einsum("bqhc,hdc->bqhd", mixed, value_up)


def _norm(x: np.ndarray, gain: np.ndarray, eps: float) -> np.ndarray:
    return rms_norm(x.astype(np.float64), {"norm.weight": gain}, "norm", eps)
