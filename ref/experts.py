"""A router's choice, and routed INT4 experts, in float64."""

import numpy as np

from ref.layers import Tensors, sigmoid, swiglu


def route(
    logits: np.ndarray,
    bias: np.ndarray,
    live: np.ndarray,
    topk: int,
    normalize: bool,
    scaling: float,
) -> tuple[np.ndarray, np.ndarray]:
    """logits [T, experts], bias [T or 1, experts], live [T] -> expert ids and weights [T, k]."""
    scores = sigmoid(logits.astype(np.float64))
    chosen = np.argsort(-(scores + bias), kind="stable")[:, :topk]
    weights = np.take_along_axis(scores, chosen, 1)
    weights *= scaling / (weights.sum(1, keepdims=True) if normalize else 1)
    return np.where(live[:, None], chosen, -1).astype(np.int32), weights


def routed_experts(
    x: np.ndarray, expert_ids: np.ndarray, routing_weights: np.ndarray, stacked: Tensors
) -> np.ndarray:
    """x [T, hidden] and [T, k] choices, of which -1 adds nothing -> [T, hidden].

    `stacked` holds `{gate,up,down}_proj.weight_{packed,scale}`, with the experts first.
    """
    out = np.zeros(x.shape)
    for expert in np.unique(expert_ids[expert_ids >= 0]):
        tokens, places = np.nonzero(expert_ids == expert)
        tensors = {f"expert.{name}": array[expert] for name, array in stacked.items()}
        outputs = swiglu(x[tokens].astype(np.float64), tensors, "expert")
        out[tokens] += routing_weights[tokens, places, None] * outputs
    return out
