"""Finds the requests whose contexts start with the same pages, so that a block reads those once.

A plain step's queries fill only 8 of a block's 64 rows. So the rows are divided into seats. A
leader takes the first, and its riders take the others for as long as their pages are the leader's.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.attention.geometry import PAGE_SIZE

MOST_REQUESTS = 256  # every pair of page tables is compared


class Sharing(NamedTuple):
    leader: Int32[Array, "B"]  # a request that rides with nobody is its own
    seat: Int32[Array, "B"]
    common_tiles: Int32[Array, "B"]  # that a rider has in common with its leader; 0 for a leader
    seated: Int32[Array, "B seats"]  # a leader and then its riders; any request in an empty seat


def find_sharing(
    page_table: Int32[Array, "B P"], lengths: Int32[Array, "B"], *, seats: int, keys: int
) -> Sharing:
    """A rider has in common with its leader at least 3/4 of the most that it has with anyone."""
    requests = jnp.arange(len(lengths))
    itself = requests == requests[:, None]
    common = jnp.where(itself, 0, _common_pages(page_table, lengths))
    most = common.max(1)

    def first_with(pages: Array) -> Array:
        return (itself | (common >= jnp.maximum(pages, 1)[:, None])).argmax(1)

    # Asking for less than the most keeps a group whole when a few of it share a little more.
    group = first_with(most - most // 4)
    in_group = group == group[:, None]
    # Those that share the most come first and so lead, and close relatives sit together.
    order = first_with(most) - most * len(requests)
    ahead = jnp.where(order == order[:, None], requests < requests[:, None], order < order[:, None])
    party, seat = jnp.divmod((in_group & ahead).sum(1), seats)
    in_party = in_group & (party == party[:, None])
    seated = (in_party[:, None] & (seat == jnp.arange(seats)[:, None])).argmax(2)
    leader = seated[:, 0]
    common_tiles = common[requests, leader] * (PAGE_SIZE // keys)
    seated = jnp.where(jnp.arange(seats) == 0, requests[:, None], seated)
    return Sharing(leader, seat, common_tiles, seated)


def _common_pages(
    page_table: Int32[Array, "B P"], lengths: Int32[Array, "B"]
) -> Int32[Array, "B B"]:
    """How many full pages each pair of contexts starts with."""
    columns = page_table.shape[1]
    same = page_table == page_table[:, None]
    first_difference = jnp.where(same, columns, jnp.arange(columns)).min(2)
    return jnp.minimum(first_difference, jnp.minimum(lengths, lengths[:, None]) // PAGE_SIZE)
