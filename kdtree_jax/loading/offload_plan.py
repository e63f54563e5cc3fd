"""What `kv_offloading_size` holds in host memory, and what it takes on the devices."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import jax

from kdtree_jax.decode.weights import cache_layouts
from kdtree_jax.errors import UserError
from kdtree_jax.layers.cache import CacheLayout
from kdtree_jax.loading import host_memory
from kdtree_jax.loading.blueprint import Blueprint
from pallas_kernels.attention.geometry import PAGE_SIZE

GIB = 2**30
LOADS_A_STEP = 8  # blocks. This bounds how long a returning history can pause a stream
MOST_FETCHES = 2 * LOADS_A_STEP  # so that the next step's blocks travel meanwhile
_BLOCK_BYTES = 12 * 2**20  # on a device: enough for a copy to reach the link's rate
_MOST_GPU_BLOCK_PAGES = 16
_MOST_CPU_BLOCK_PAGES = 2
# XLA pins no more than this for a GPU.
_LIMIT_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_DEFAULT_LIMIT = "64"


@dataclass(frozen=True)
class OffloadPlan:
    """Each device copies its share of a block's bytes, so nothing is stored twice."""

    size: int  # bytes on each host
    devices: int  # on a host
    page_bytes: int  # a device's share of a page
    pass_pages: int  # in a prefill pass, which may evict as many
    on_gpu: bool

    @classmethod
    def make(
        cls, gibibytes: float, blueprint: Blueprint, *, pass_pages: int, on_gpu: bool
    ) -> "OffloadPlan":
        shards = blueprint.target.runtime.shards
        page_bytes = share_of_a_page(cache_layouts(blueprint.target, blueprint.drafter), shards)
        plan = cls(int(gibibytes * GIB), _devices_a_host(shards), page_bytes, pass_pages, on_gpu)
        if plan.blocks < 1:
            least = 2 * (plan.blocks_in_transit + 1) * plan.block_bytes * plan.devices
            raise UserError(
                f"kv_offloading_size {gibibytes:g} is too small to keep a page besides those in "
                f"transit; it is in GiB, and for this model {-(-least * 100 // GIB) / 100} would do"
            )
        return plan

    @property
    def block_pages(self) -> int:
        most = _MOST_GPU_BLOCK_PAGES if self.on_gpu else _MOST_CPU_BLOCK_PAGES
        return min(max(_BLOCK_BYTES // self.page_bytes, 1), most)

    @property
    def block_bytes(self) -> int:
        """A device's share."""
        return self.block_pages * self.page_bytes

    @property
    def regions(self) -> list[int]:
        """A device's part of the size as rising powers of two, since XLA pins memory in such."""
        share = self.size // self.devices
        powers = (1 << bit for bit in range(share.bit_length()))
        return [power for power in powers if share & power and power >= self.block_bytes]

    @property
    def most_saves(self) -> int:
        """Blocks on their way to the host: what two steps' loads and a pass can evict."""
        return 2 * LOADS_A_STEP + self.pass_pages // self.block_pages

    @property
    def blocks_in_transit(self) -> int:
        """A block that the host drops keeps its memory until its copy has ended."""
        return self.most_saves + MOST_FETCHES

    @property
    def blocks(self) -> int:
        return sum(region // self.block_bytes for region in self.regions) - self.blocks_in_transit

    @property
    def tokens(self) -> int:
        return self.blocks * self.block_pages * PAGE_SIZE

    @property
    def staging_bytes(self) -> int:
        """On each device: the blocks in transit, a step's loads, and the one that was loaded last.

        A whole block exists only inside a step, in the memory that passes use for their own work.
        """
        return (self.blocks_in_transit + LOADS_A_STEP + 1) * self.block_bytes

    def require_room(self) -> None:
        """Pinned memory cannot be swapped out, so taking too much would get a process killed."""
        asked = f"kv_offloading_size is {self.size / GIB:g} GiB"
        if self.size > (spare := host_memory.spare_bytes()):
            raise UserError(
                f"{asked}, but this host or its container can spare {spare / GIB:.1f}; "
                "lower it, or free some memory"
            )
        limit = os.environ.get(_LIMIT_VARIABLE, _DEFAULT_LIMIT)
        needed = -(-self.size // (self.devices * GIB))
        if self.on_gpu and not (limit.isdecimal() and int(limit) >= needed):
            raise UserError(
                f"{asked}, but XLA pins at most {limit} for each of {self.devices} GPU(s); "
                f"set {_LIMIT_VARIABLE}={needed} before JAX starts"
            )

    def describe(self) -> str:
        return f"{self.tokens:,} tokens fit in {self.size / GIB:g} GiB of each host's memory"


def share_of_a_page(layouts: Iterable[CacheLayout], shards: int) -> int:
    """The bytes that one device sends to its host."""
    return -(-PAGE_SIZE * sum(layout.entry_bytes(1) for layout in layouts) // shards)


def _devices_a_host(shards: int) -> int:
    if jax.process_count() == 1:  # a dry run may plan for more devices than are here
        return shards
    return max(Counter(device.process_index for device in jax.devices()[:shards]).values())
