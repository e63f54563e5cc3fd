"""Decides the cache's size, or refuses the model, from the declared weights alone."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp

from kdtree_jax.decode.weights import cache_layouts
from kdtree_jax.drafters import build_drafter
from kdtree_jax.errors import UserError
from kdtree_jax.layers import vision
from kdtree_jax.layers.cache import CacheLayout, pages_for
from kdtree_jax.layers.parameter import bytes_per_device
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.loading.device_memory import COMMAND_FRACTION, DeviceMemory, fraction_variable
from kdtree_jax.loading.offload_plan import GIB, OffloadPlan, share_of_a_page
from kdtree_jax.sharding import allowed_shards
from pallas_kernels.attention.geometry import PAGE_SIZE

# A CPU shares its memory with everything else, so a cache grows past this only when asked to.
_CPU_CACHE_BYTES = 2**30
# Float32 vectors of hidden size that one token has alive at once, mostly for its experts.
_VECTORS_PER_TOKEN = 12
# The logits and two of the sampler's arrays. Prefill has none, but its mask is about that large.
_LOGIT_COPIES = 3
_SPARE_CACHE = 0.05  # the share of the cache that the long pass may take


class Passes(NamedTuple):
    """The sizes of an engine's work that take memory."""

    largest: int  # the most tokens that the target runs at once
    round_nodes: int  # in all sizes of round together; each keeps its verify pass's results
    image_tokens: int = 0  # the most that the vision tower encodes at once
    image_rows: int = 0  # in the table of images' embeddings
    long: int = 0  # tokens in a longer prefill pass, which is used only if there is room
    offloading: OffloadPlan | None = None


@dataclass(frozen=True)
class Footprint:
    """Bytes on each device."""

    shards: int
    target: int
    drafter: int
    workspace: int  # an estimate of XLA's temporary buffers
    layouts: tuple[CacheLayout, CacheLayout]
    images: int = 0  # the table of their embeddings
    long_pass: int = 0  # the workspace that it would add
    offloading: OffloadPlan | None = None

    @classmethod
    def of(cls, blueprint: Blueprint, passes: Passes, **changes: Any) -> "Footprint":
        """`changes` are to the blueprint's `Runtime`."""
        config = blueprint.target.config
        runtime = replace(blueprint.target.runtime, **changes)
        shards = runtime.shards
        target = config.build(runtime)
        drafter = blueprint.drafter
        if drafter is not None:
            drafter = build_drafter(drafter.config, runtime)
        target_bytes = bytes_per_device(target, shards)
        layouts = cache_layouts(target, drafter)
        entries = sum(layout.new_entry_bytes(shards) for layout in layouts)
        in_layers = 4 * _VECTORS_PER_TOKEN * config.hidden_size + entries
        logits = 4 * (_LOGIT_COPIES * config.vocab_size // shards)
        workspace = passes.largest * (in_layers + logits)
        workspace += target.attention_workspace(passes.largest)
        if config.vision is not None:  # the tower runs between passes, in the same memory
            tower = vision.workspace_bytes(config.vision, runtime.dtype, passes.image_tokens)
            workspace = max(workspace, tower)
        long_workspace = passes.long * in_layers + target.attention_workspace(passes.long)
        long_pass = max(long_workspace - workspace, 0)
        # The share of the weights stands for unpacked experts and the allocator's holes.
        workspace += target_bytes // 100
        states = 1 + (0 if drafter is None else len(drafter.tap_ids))
        state_bytes = config.hidden_size * jnp.dtype(runtime.dtype).itemsize
        masks = config.vocab_size // 8
        workspace += passes.round_nodes * (entries + states * state_bytes + masks)
        drafter_bytes = bytes_per_device(drafter, shards)
        images = passes.image_rows * state_bytes
        if (offloading := passes.offloading) is not None:
            offloading = replace(offloading, page_bytes=share_of_a_page(layouts, shards))
        weights = target_bytes, drafter_bytes
        return cls(shards, *weights, workspace, layouts, images, long_pass, offloading)

    @property
    def per_token(self) -> int:
        return sum(layout.bytes_per_token(self.shards) for layout in self.layouts)

    @property
    def splits_pages(self) -> bool:
        return self.layouts[0].splits_pages

    @property
    def staging(self) -> int:
        return 0 if self.offloading is None else self.offloading.staging_bytes

    @property
    def without_cache(self) -> int:
        return self.target + self.drafter + self.images + self.staging + self.workspace

    def cache_bytes(self, pages: int) -> int:
        return sum(layout.bytes_per_device(pages, self.shards) for layout in self.layouts)

    def pages_within(self, limit: float) -> int:
        step = self.shards if self.splits_pages else 1  # a page for each device
        return max(0, int(limit - self.without_cache) // self.cache_bytes(step)) * step


@dataclass(frozen=True)
class MemoryPlan:
    memory: DeviceMemory
    footprint: Footprint
    max_model_len: int
    pages: int
    other_ways: dict[str, Footprint]  # by the flag that is switched, where that changes anything
    scratch: int = 0  # that all-reduces over NVLink keep, outside JAX's pool
    has_long_pass: bool = False

    @classmethod
    def make(
        cls,
        blueprint: Blueprint,
        memory: DeviceMemory,
        *,
        max_model_len: int | None,
        max_num_seqs: int,
        passes: Passes,
        max_cache_tokens: int | None = None,
    ) -> "MemoryPlan":
        footprint = Footprint.of(blueprint, passes)
        other_ways = _other_ways(blueprint, passes)
        pages = footprint.pages_within(memory.limit)
        needed = pages_for(max_cache_tokens or max_model_len or 1)
        if pages < needed:
            option = "max_model_len" if max_cache_tokens is None else "max_cache_tokens"
            raise UserError(_refusal(blueprint, memory, footprint, needed, passes, option))
        longest = blueprint.target.config.max_positions
        if max_cache_tokens is not None:
            max_model_len = max_model_len or min(longest, max_cache_tokens)
            return cls(memory, footprint, max_model_len, needed, other_ways)
        if memory.fraction is None:
            modest = _CPU_CACHE_BYTES // (footprint.shards * footprint.per_token * PAGE_SIZE)
            pages = min(pages, max(needed, modest))
        max_model_len = max_model_len or min(longest, pages * PAGE_SIZE)
        pages = min(pages, max_num_seqs * pages_for(max_model_len))
        return cls(memory, footprint, max_model_len, pages, other_ways)

    def with_long_pass(self, *, may_shrink: bool) -> "MemoryPlan":
        """Unchanged, unless that leaves the whole context and nearly all of the cache."""
        long_pass = self.footprint.long_pass
        pages = min(self.pages, self.footprint.pages_within(self.memory.limit - long_pass))
        least = (1 - _SPARE_CACHE) * self.pages if may_shrink else self.pages
        if pages < max(least, pages_for(self.max_model_len)):
            return self
        return replace(self, pages=pages, has_long_pass=True)

    @property
    def cache_bytes(self) -> int:
        return self.footprint.cache_bytes(self.pages)

    @property
    def offloading(self) -> OffloadPlan | None:
        return self.footprint.offloading

    @property
    def total_bytes(self) -> int:
        long_pass = self.footprint.long_pass if self.has_long_pass else 0
        return self.footprint.without_cache + long_pass + self.cache_bytes

    def describe(self) -> str:
        footprint = self.footprint
        fraction = self.memory.fraction
        share = "host memory" if fraction is None else f"{fraction:.0%} of the card"
        cache = f"{self.pages * PAGE_SIZE:,} tokens at {footprint.per_token:,} bytes"
        lines = [
            ("target weights", footprint.target, ""),
            ("drafter weights", footprint.drafter, ""),
            ("cache", self.cache_bytes, cache),
            *([("image embeddings", footprint.images, "")] if footprint.images else []),
            *([("pages in transit", footprint.staging, "")] if footprint.staging else []),
            ("workspace", footprint.workspace, "estimated"),
            *([("long prefill", footprint.long_pass, "estimated")] if self.has_long_pass else []),
            ("total", self.total_bytes, ""),
            ("limit", self.memory.limit, share),
        ]
        fit = footprint.pages_within(self.memory.limit) * PAGE_SIZE
        text = [
            f"Memory on each of {footprint.shards} device(s):",
            *(f"  {name:<16}{_size(size):>10}  {note}".rstrip() for name, size, note in lines),
            f"{fit:,} tokens fit. max_model_len is {self.max_model_len:,}.",
        ]
        if self.offloading is not None:
            text.append(f"{self.offloading.describe()}.")
        if self.scratch:
            text.append(
                f"With NVLink, all-reduces keep up to {_size(self.scratch)} of the "
                f"{_size(self.memory.outside_the_pool)} outside the limit."
            )
        for way, other in self.other_ways.items():
            text.append(f"{way}, {other.pages_within(self.memory.limit) * PAGE_SIZE:,} would fit.")
        if self.offloading is None:
            pages = GIB / (footprint.shards * share_of_a_page(footprint.layouts, footprint.shards))
            kept = f"each GiB of host memory would keep about {pages * PAGE_SIZE:,.0f}"
            text.append(f"With --kv-offloading-size, {kept}.")
        return "\n".join(text)


def _other_ways(blueprint: Blueprint, passes: Passes) -> dict[str, Footprint]:
    runtime = blueprint.target.runtime
    if not blueprint.target.config.has_latent_cache:
        return {}
    switches = {"fp8_cache": "--kv-cache-dtype fp8"}
    if runtime.shards > 1:
        switches["context_parallel"] = "--context-parallel"
    ways = {}
    for name, flag in switches.items():
        is_on = getattr(runtime, name)
        way = f"{'Without' if is_on else 'With'} {flag}"
        ways[way] = Footprint.of(blueprint, passes, **{name: not is_on})
    return ways


def _refusal(
    blueprint: Blueprint,
    memory: DeviceMemory,
    footprint: Footprint,
    pages: int,
    passes: Passes,
    option: str,
) -> str:
    """`option` is the one that asked for so many pages."""
    cache = footprint.cache_bytes(pages)
    fixes = []
    if fit := footprint.pages_within(memory.limit):
        fixes.append(f"{option} {fit * PAGE_SIZE}")
    other_ways = _other_ways(blueprint, passes)
    split = other_ways.get("With --context-parallel")
    splitting_fits = split is not None and split.pages_within(memory.limit) >= pages
    if splitting_fits:
        fixes.append("context_parallel")
    fp8 = other_ways.get("With --kv-cache-dtype fp8")
    if fp8 is not None and fp8.pages_within(memory.limit) >= pages:
        fixes.append("kv_cache_dtype fp8 (which changes the outputs)")
    if memory.fraction is not None:
        raised = memory.limit / memory.fraction * COMMAND_FRACTION
        if footprint.pages_within(raised) >= pages:
            fixes.append(f"{fraction_variable()}={COMMAND_FRACTION}, set before JAX starts")
        elif split is not None and not splitting_fits and split.pages_within(raised) >= pages:
            fixes.append(f"context_parallel and {fraction_variable()}={COMMAND_FRACTION}")
        for shards in allowed_shards(blueprint.split_sizes()):
            if shards <= footprint.shards:
                continue
            wider = Footprint.of(blueprint, passes, shards=shards)
            if wider.pages_within(memory.limit) >= pages:
                fixes.append(f"tensor_parallel_size {shards}")
                break
    if footprint.images:
        text_only = replace(blueprint, target=blueprint.target.without_vision())
        smaller = Footprint.of(text_only, passes._replace(image_rows=0))
        if smaller.pages_within(memory.limit) >= pages:
            fixes.append("language_model_only")
    fixes.append(f"devices with {_size(footprint.without_cache + cache)} to spare")
    workspace = footprint.workspace + footprint.images + footprint.staging
    share = "" if memory.fraction is None else f" ({fraction_variable()} is {memory.fraction})"
    return (
        f"the model does not fit: each of {footprint.shards} device(s) needs "
        f"{_size(footprint.target + footprint.drafter)} for weights, "
        f"{_size(workspace)} of workspace and {_size(cache)} for "
        f"{pages * PAGE_SIZE:,} tokens of cache, but has {_size(memory.limit)}{share}; "
        f"it would fit with {', or '.join(fixes)}"
    )


def _size(count: int) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"
