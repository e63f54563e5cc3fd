"""The vision tower by itself: its programs' start, its time and its memory."""

import math
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from kdtree_jax.benchmarks.common import transformers_baseline
from kdtree_jax.benchmarks.images.rig import Results, Rig
from kdtree_jax.images.sizing import MERGED
from kdtree_jax.layers.patch_attention import patch_attention_backend
from kdtree_jax.layers.vision import workspace_bytes

_BALLAST_PIECE = 2**24


def warm_up(rig: Rig) -> Results:
    """An upper bound: in a whole warm-up, they compile while others are lowered."""
    runner = rig.runner
    steps = runner.encode_steps()
    start = time.perf_counter()
    runner.compile(steps)
    yield f"s to lower, compile and rehearse {len(steps)} programs", time.perf_counter() - start


def ours(rig: Rig) -> Results:
    """From the patches on the host to the embeddings on the device."""
    grid = rig.sizing.grid(*rig.args.screen)
    rig.tower_ms = rig.median_ms(_encoding(rig, grid))
    backend = patch_attention_backend(rig.weights.target.runtime, rig.vision.head_dim)
    yield f"ms for {math.prod(grid):,} tokens, with attention in {backend}", rig.tower_ms
    rows = np.asarray(rig.runner.state.image_table.addressable_data(0))[: math.prod(grid)]
    if not (np.isfinite(rows).all() and rows.any()):
        raise FloatingPointError("the embeddings are zero or not finite")


def transformers(rig: Rig) -> Results:
    """Its patches are on the device already."""
    rows, columns = rig.sizing.grid(*rig.args.screen)
    job = rig.torch_process.submit(
        transformers_baseline.vision_tower_seconds,
        rig.vision,
        rig.weights.target.config.hidden_size,
        (MERGED * rows, MERGED * columns),
        dtype=rig.weights.target.runtime.dtype,
        device="cuda" if rig.weights.on_gpu else "cpu",
        repeats=rig.repeats,
    )
    yield "ms for the same grid", (theirs := 1000 * job.result())
    if rig.tower_ms is not None:
        yield "times ours", theirs / rig.tower_ms


def largest_image(rig: Rig) -> Results:
    largest = rig.runner.encode_steps()[-1]
    # No file gives quite as many tokens as this program takes, and its memory is the same for all.
    rows = math.isqrt(largest.tokens)
    encode = _encoding(rig, (rows, largest.tokens // rows))
    yield f"ms for {rows * (largest.tokens // rows):,} tokens", rig.median_ms(encode)
    planned = workspace_bytes(rig.vision, rig.weights.target.runtime.dtype, largest.tokens)
    yield "MB planned for the tower's work", planned / 1e6
    if (analysis := rig.runner.programs.compiled[largest].memory_analysis()) is not None:
        yield "MB of temporary buffers in its program", analysis.temp_size_in_bytes / 1e6
    device = jax.local_devices()[0]
    if before := device.memory_stats():
        # The allocator's peak cannot be reset, so fill the memory up to it.
        pieces = -((before["bytes_in_use"] - before["peak_bytes_in_use"]) // _BALLAST_PIECE)
        ballast = [jnp.zeros(_BALLAST_PIECE, jnp.uint8, device=device) for _ in range(pieces)]
        jax.block_until_ready(ballast)
        held = device.memory_stats()["bytes_in_use"]
        jax.block_until_ready(encode())
        peak = device.memory_stats()["peak_bytes_in_use"]
        yield "MB that the allocator gave it at its peak", (peak - held) / 1e6


def _encoding(rig: Rig, grid: tuple[int, int]) -> Callable[[], jax.Array]:
    runner = rig.runner
    runner.compile(runner.encode_steps())
    shape = math.prod(grid), rig.vision.token_bytes
    patches = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    rows = np.arange(len(patches), dtype=np.int32)

    def encode() -> jax.Array:
        runner.encode(patches, grid, rows)
        return runner.state.image_table

    return encode
