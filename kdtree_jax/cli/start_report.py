"""What a server says about itself as it starts."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import psutil

from kdtree_jax.cli import log
from kdtree_jax.config import EngineConfig
from kdtree_jax.version import __version__
from pallas_kernels.attention.geometry import PAGE_SIZE

_log = logging.getLogger("kdtree_jax.server")


def tell(*lines: str) -> None:
    for line in lines:
        _log.info("%s", line)
    log.flush()  # a progress bar or an error may follow


@contextmanager
def phase(name: str) -> Iterator[None]:
    start = time.monotonic()
    yield
    tell(f"{name} took {time.monotonic() - start:.1f} s")


def seconds_since_the_start() -> float:
    return time.time() - psutil.Process().create_time()


def version_line() -> str:
    return f"kdtree-jax {__version__}, jax {jax.__version__}"


def describe(config: EngineConfig, *, card: str | None = None) -> list[str]:
    """`card` names devices that are only planned for. Their kernels are not known here."""
    blueprint = config.blueprint
    runtime = blueprint.target.runtime
    plan = config.plan
    weights = ", dummy weights" if blueprint.dummy else ""
    split = ", split by --context-parallel" if runtime.context_parallel else ""
    fp8 = " in FP8" if runtime.fp8_cache else ""
    sharing = "on" if config.prefix_caching else "off"
    kernels = [] if card else [f"kernels: {_kernels(config)}"]
    return [
        f"model: {blueprint.target_source.name}, {runtime.dtype}{weights}",
        f"devices: {runtime.shards} x {card or _devices(runtime.shards)}",
        *kernels,
        f"drafter: {_drafter(config)}",
        f"context: {plan.max_model_len:,} tokens; {config.buckets.max_num_seqs} requests at once",
        f"cache: {plan.pages * PAGE_SIZE:,} tokens{fp8}, {plan.cache_bytes / 1e9:.3g} GB a device"
        f"{split}; prefix caching is {sharing}",
        *([f"offloading: {plan.offloading.describe()}"] if plan.offloading else []),
    ]


def _devices(count: int) -> str:
    kinds = dict.fromkeys(device.device_kind for device in jax.devices()[:count])
    hosts = f", on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return " and ".join(kinds) + hosts


def _kernels(config: EngineConfig) -> str:
    ops = defaultdict[str, list[str]](list)
    for op, backend in config.blueprint.kernel_backends().items():
        ops[backend].append(op)
    return "; ".join(f"{backend} for {', '.join(names)}" for backend, names in ops.items())


def _drafter(config: EngineConfig) -> str:
    blueprint = config.blueprint
    if blueprint.drafter is None:
        return "none, since the tree budget is 0"
    name = "ngram" if blueprint.draft_source is None else blueprint.draft_source.name
    *smaller, largest = (str(shape.budget) for shape in config.buckets.shapes)
    budget = f"auto, among {', '.join(smaller)} and {largest}" if smaller else largest
    return f"{name}; tree budget {budget}"
