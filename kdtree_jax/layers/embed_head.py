"""The embedding and the output head. Each device holds a slice of the vocabulary.

Whole logits never meet on one device: a choice among tokens merges a few candidates from each
shard. Ties go to the lowest id, whatever the shard count.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from kdtree_jax.layers.parameter import Role, declare
from kdtree_jax.layers.runtime import Runtime
from pallas_kernels.matmul import matmul
from pallas_kernels.top_logits import top_logits


class _Table(nnx.Module):
    """A row for each token, and padding if the devices do not divide the vocabulary."""

    role: Role

    def __init__(self, vocab_size: int, hidden: int, runtime: Runtime) -> None:
        padding = -vocab_size % runtime.shards
        shape = vocab_size, hidden
        self.weight = declare(shape, runtime.dtype, ("vocab", None), self.role, padding)
        self.vocab_size = vocab_size
        self.runtime = runtime

    def logits(self, x: Float[Array, "... hidden"]) -> Float32[Array, "... vocab_shard"]:
        """The padding's logits are -inf, so it is never chosen and has no probability."""
        table = self.weight[...]
        logits = matmul(x, table, jnp.float32)
        if not self.weight.padding:
            return logits
        token_ids = self.runtime.shard_index() * len(table) + lax.iota(jnp.int32, len(table))
        return jnp.where(token_ids < self.vocab_size, logits, -jnp.inf)


class Embedding(_Table):
    role = "embedding"

    def __call__(self, token_ids: Int32[Array, "*shape"]) -> Float[Array, "*shape hidden"]:
        """Padding, id -1, gives zeros."""
        table = self.weight[...]
        local_ids = token_ids - self.runtime.shard_index() * len(table)
        rows = table.at[local_ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return self.runtime.all_reduce(rows)


class Head(_Table):
    role = "matrix"

    def __call__(self, x: Float[Array, "... hidden"]) -> Float32[Array, "... vocab_shard"]:
        return self.logits(x)


def greedy_tokens(
    logits: Float32[Array, "*rows vocab_shard"], runtime: Runtime
) -> tuple[Int32[Array, "*rows"], Bool[Array, "*rows"]]:
    """Each row's best token, and whether it is valid: no NaN in the row and a finite maximum."""
    best = jnp.where(jnp.isnan(logits).any(-1), jnp.inf, logits.max(-1))
    values, ids = _gather(
        runtime, logits.shape[-1], best, lax.argmax(logits, logits.ndim - 1, jnp.int32)
    )
    top = values.max(0)
    return jnp.where(values == top, ids, jnp.iinfo(jnp.int32).max).min(0), jnp.isfinite(top)


def top_log_probs(
    logits: Float32[Array, "*rows vocab_shard"], topk: int, runtime: Runtime
) -> tuple[Float32[Array, "*rows K"], Int32[Array, "*rows K"]]:
    """Each row's K best log-probabilities, descending, and their ids. NaN counts as -inf."""
    log_probs, token_ids, _ = _ranked(logits, logits[..., :0], topk, runtime)
    return log_probs, token_ids


class Scores(NamedTuple):
    logprobs: Float32[Array, "*rows"]
    top_logprobs: Float32[Array, "*rows K"] | None  # descending
    top_ids: Int32[Array, "*rows K"] | None


def score_tokens(
    logits: Float32[Array, "*rows vocab_shard"],
    token_ids: Int32[Array, "*rows"],
    topk: int,
    runtime: Runtime,
) -> Scores:
    """The given tokens' log-probabilities, NaN if their row has one, beside the K best.

    A token among the best has the very same value there, which evaluations rely on.
    """
    columns = token_ids[..., None] - runtime.shard_index() * logits.shape[-1]
    own = jnp.take_along_axis(logits, columns, -1, mode="clip")
    own = jnp.where((columns >= 0) & (columns < logits.shape[-1]), own, -jnp.inf)
    own = jnp.where(jnp.isnan(logits).any(-1, keepdims=True), jnp.inf, own)
    top, top_ids, own = _ranked(logits, own, topk, runtime)
    return Scores(jnp.where(own == jnp.inf, jnp.nan, own)[..., 0], top, top_ids)


def _ranked(
    logits: Float32[Array, "*rows vocab_shard"],
    others: Float32[Array, "*rows M"],
    topk: int,
    runtime: Runtime,
) -> tuple[Float32[Array, "*rows K"], Int32[Array, "*rows K"], Float32[Array, "*rows M"]]:
    """As `top_log_probs`. It also normalises some other logits, each the largest of any shard."""
    *rows, size = logits.shape
    count = min(topk, size)
    top = top_logits(logits.reshape(-1, size), topk=count, backend=runtime.kernel_backend)
    values, ids, log_total = (array.reshape(*rows, -1) for array in top)
    if runtime.shards > 1:
        # The shard's total and the other logits ride along as candidates, which saves collectives.
        values = jnp.concatenate([values, log_total, others], -1)
        ids = jnp.pad(ids, [(0, 0)] * len(rows) + [(0, values.shape[-1] - count)])
        values, ids = _gather(runtime, size, values, ids)
        log_total = jax.nn.logsumexp(values[..., count : count + 1], 0)
        others = values[..., count + 1 :].max(0)
        values, order = lax.top_k(jnp.concatenate(list(values[..., :count]), -1), topk)
        ids = jnp.take_along_axis(jnp.concatenate(list(ids[..., :count]), -1), order, -1)
    return values - log_total, ids, others - log_total


def _gather(
    runtime: Runtime, shard_size: int, values: Float32[Array, "*shape"], ids: Int32[Array, "*shape"]
) -> tuple[Float32[Array, "shards *shape"], Int32[Array, "shards *shape"]]:
    """Every shard's candidates, with global ids, in one collective."""
    ids += runtime.shard_index() * shard_size
    both = runtime.all_gather(jnp.stack([lax.bitcast_convert_type(values, jnp.int32), ids]))
    return lax.bitcast_convert_type(both[:, 0], jnp.float32), both[:, 1]
