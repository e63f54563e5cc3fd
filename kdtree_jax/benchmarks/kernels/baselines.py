"""What one would write without our kernels. torch is optional, so it comes as an argument.

The attention baselines have the easier job of one unpaged context and no mask. torch's experts
are its two grouped bfloat16 products alone, on rows that are already sorted by expert.
"""

import heapq
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from kdtree_jax.benchmarks.kernels.case import Inputs, TorchBaseline

_ROTARY = 64


def dense_attention(
    scale: float, q: Float[Array, "B Q H W"], _: Any, cache: Float[Array, "pages 64 W"], *__: Any
) -> Float[Array, "B rows latent"]:
    q, rows = (x.reshape(len(q), -1, q.shape[-1]) for x in (q, cache))
    scores = jnp.einsum("brw,bnw->brn", q, rows, preferred_element_type=jnp.float32)
    return jax.nn.softmax(scores * scale).astype(q.dtype) @ rows[..., :-_ROTARY]


def torch_attention(scale: float, torch: Any, inputs: Sequence[Inputs]) -> TorchBaseline:
    def attend(q: Any, rows: Any) -> Any:
        return torch.softmax(q @ rows.mT, -1) @ rows[..., :-_ROTARY]

    def convert(q: Array, _: Any, cache: Array, *__: Any) -> Inputs:
        ours, rows = (torch.from_dlpack(x).view(len(q), -1, q.shape[-1]) for x in (q, cache))
        return ours * scale, rows

    return attend, [convert(*each) for each in inputs]


def torch_experts(torch: Any, inputs: Sequence[Inputs]) -> TorchBaseline:
    x, _, _, gate, *_ = inputs[0]
    experts, width, _ = gate.words.shape
    hidden = x.shape[1]
    gate_up, down = (
        torch.randn(experts, *shape, dtype=torch.bfloat16, device="cuda").mT
        for shape in ((2 * width, hidden), (hidden, width))
    )

    def run(rows: Any, activations: Any, ends: Any) -> Any:
        return torch._grouped_mm(rows, gate_up, ends), torch._grouped_mm(activations, down, ends)

    def convert(x: Array, expert_ids: Array, *_: Any) -> Inputs:
        ids = np.asarray(expert_ids)
        ends = np.bincount(ids.ravel(), minlength=experts).cumsum(dtype=np.int32)
        rows = torch.from_dlpack(x).repeat(ids.shape[1], 1)
        return rows, rows[:, :width].contiguous(), torch.from_numpy(ends).cuda()

    return run, [convert(*each) for each in inputs]


def torch_top_logits(topk: int, torch: Any, inputs: Sequence[Inputs]) -> TorchBaseline:
    converted: list[Inputs] = [(torch.from_dlpack(logits),) for [logits] in inputs]
    return lambda logits: (logits.topk(topk), logits.logsumexp(-1)), converted


def heap_tree(
    budget: int,
    top_log_probs: Float32[Array, "B D K"],
    top_token_ids: Int32[Array, "B D K"],
    _: Any,
) -> tuple[Int32[Array, "B Q"], Int32[Array, "B Q"], Array]:
    """Tokens, parents and visibility from `heapq`, with the copies to the host and back."""
    # An array keeps its host copy, so each call must fetch new ones.
    tables, token_ids = jax.device_get((jnp.copy(top_log_probs), jnp.copy(top_token_ids)))
    tokens, parents = np.full((2, len(tables), budget + 1), -1, np.int32)
    visibility = np.tile(np.eye(budget + 1, dtype=bool), (len(tables), 1, 1))
    for row, table in enumerate(tables.tolist()):
        heap = [(-table[0][0], 0, 0, 0, 0)]
        for node in range(1, budget + 1):
            cost, _, parent, depth, rank = heapq.heappop(heap)
            tokens[row, node] = token_ids[row, depth, rank]
            parents[row, node] = parent
            visibility[row, node] |= visibility[row, parent]
            if rank + 1 < len(table[depth]):
                sibling = cost + table[depth][rank] - table[depth][rank + 1]
                heapq.heappush(heap, (sibling, 2 * node, parent, depth, rank + 1))
            if depth + 1 < len(table):
                heapq.heappush(heap, (cost - table[depth + 1][0], 2 * node + 1, node, depth + 1, 0))
    return jax.device_put((tokens, parents, visibility))
