"""FlashInfer's paged MLA, as vLLM and SGLang call it. It has a causal mask and no other.

Its first call compiles for a minute or more. Its plan is host work, and is not timed.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kdtree_jax.benchmarks.kernels.case import Inputs, TorchBaseline
from pallas_kernels.attention.geometry import PAGE_SIZE

_WORKSPACE_BYTES = 2**28


def attention(scale: float, latent: int, torch: Any, inputs: Sequence[Inputs]) -> TorchBaseline:
    """Takes `verify_attention`'s arguments, with contexts of whole pages."""
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")

    def integers(values: Any) -> Any:
        return torch.tensor(np.asarray(values), dtype=torch.int32, device="cuda")

    def convert(q: Any, tree_kv: Any, cache: Any, page_table: Any, lengths: Any, _: Any) -> Inputs:
        batch, nodes, heads, width = q.shape
        # It reads the nodes' own entries from the cache too, so each request gets one more page.
        own = torch.nn.functional.pad(torch.from_dlpack(tree_kv), (0, 0, 0, PAGE_SIZE - nodes))
        pages = torch.cat([torch.from_dlpack(cache), own])
        counts = np.asarray(lengths) // PAGE_SIZE
        tables = [
            [*table[: counts[request]], len(cache) + request]
            for request, table in enumerate(np.asarray(page_table))
        ]
        wrapper = BatchMLAPagedAttentionWrapper(workspace, backend="auto")
        wrapper.plan(
            qo_indptr=integers(np.arange(batch + 1) * nodes),
            kv_indptr=integers(np.cumsum([0, *map(len, tables)])),
            kv_indices=integers(np.concatenate(tables)),
            kv_len_arr=integers(np.asarray(lengths) + nodes),
            num_heads=heads,
            head_dim_ckv=latent,
            head_dim_kpe=width - latent,
            page_size=PAGE_SIZE,
            causal=True,
            sm_scale=scale,
            q_data_type=torch.bfloat16,
            kv_data_type=torch.bfloat16,
        )
        rows = torch.from_dlpack(q).flatten(0, 1)
        queries = rows[..., :latent].contiguous(), rows[..., latent:].contiguous()
        return wrapper, *queries, pages[..., :latent], pages[..., latent:]

    return lambda wrapper, *arrays: wrapper.run(*arrays), [convert(*each) for each in inputs]
