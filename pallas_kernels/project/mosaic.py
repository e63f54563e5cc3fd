"""The last product of either half of a layer, with the sum over a token's experts."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int32

from pallas_kernels import lanes
from pallas_kernels.lanes import Word
from pallas_kernels.thin.product import Product, add_up, group_of, write_pair
from pallas_kernels.thin.tiles import Tiles


@partial(jax.jit, static_argnames=("tiles", "group"))
def project(
    x: Float[Array, "T inputs"],
    weight: Float[Array, "outputs inputs"],
    terms: Float[Array, "T k outputs"] | None,
    expert_ids: Int32[Array, "T k"] | None,
    *,
    tiles: Tiles,
    group: int,
) -> Float[Array, "T outputs"]:
    return lanes.kernel(
        partial(_project_kernel, tiles, group),
        out_type=jax.ShapeDtypeStruct((len(x), len(weight)), x.dtype),
        scratch_types=[tiles.scratch_type(group)],
        kernel_name="project",
        **tiles.grid(rows=len(weight) // (2 * tiles.pairs), group=pl.cdiv(len(x), group)),
    )(weight, (x, terms, expert_ids))


def _project_kernel(
    tiles: Tiles, group: int, weight: Any, by_token: Any, out: Any, scratch: Any
) -> None:
    x, terms, expert_ids, out = group_of((*by_token, out), lax.axis_index("group"), group)
    product = Product(tiles, group, scratch)
    first_pair = lax.axis_index("rows") * tiles.pairs

    def read_terms(token: Word, pair: Word) -> list[Word]:
        if terms is None:
            return []
        _, choices, outputs = terms.shape
        start = token * (choices * outputs) + 2 * (first_pair + pair)
        words = []
        for choice in range(choices):
            [expert] = lanes.read(expert_ids, token * choices, plus=choice)
            [word] = lanes.read(terms, start, plus=choice * outputs)
            words.append(jnp.where(expert >= 0, word, 0))
        return words

    sums = product.multiply_rows(weight, first_pair, x)
    addends = [read_terms(token, pair) for token, pair, _ in product.outputs()]
    product.send(sums)
    product.wait()
    for total, words in zip(product.totals(), addends, strict=True):
        pairs = [(total.first, total.second), *map(lanes.unpack, words)]
        first, second = map(add_up, zip(*pairs, strict=True))
        write_pair(out, total._replace(first=first, second=second), first_pair)
