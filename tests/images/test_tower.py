"""The tower's programs against the numpy reference. On a GPU, bfloat16 goes through cuDNN."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kdtree_jax.checks.kernels import difference
from kdtree_jax.checks.vision import check_vision
from kdtree_jax.config import EngineConfig
from kdtree_jax.layers.patch_attention import patch_attention, patch_attention_backend
from kdtree_jax.layers.runtime import Runtime, per_shard
from kdtree_jax.layers.vision import workspace_bytes
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.options import Options
from kdtree_jax.runner import compiler
from kdtree_jax.sharding import REPLICATED, make_mesh
from ref.attention import masked_attention
from tests.support import seeing

KIMI = Options("preset:kimi-k2.6", dtype="bfloat16", tensor_parallel_size=1)
# The table of positions is shrunk and stretched, and the last image takes the larger program.
SIZES = (1, 1), (60, 20), (30, 200), (500, 420)


def assert_the_programs_are_right(folder, vision_config, dtype, tolerance):
    config = EngineConfig.make(Options(folder, tree_budget=0, dtype=dtype, tensor_parallel_size=1))
    runner = config.make_runner(config.blueprint.load())
    runner.compile(runner.encode_steps())
    sizing = config.blueprint.images.sizing
    for size in SIZES:
        image, grid = seeing.picture(*size), sizing.grid(*size)
        rows = np.random.default_rng(0).permutation(400)[: math.prod(grid)].astype(np.int32)
        before = np.array(runner.state.image_table)
        runner.encode(sizing.cut(image), grid, rows)
        after = np.array(runner.state.image_table)
        assert difference(after[rows], seeing.embeddings(image, vision_config)) < tolerance
        assert np.delete(after, rows, 0).tobytes() == np.delete(before, rows, 0).tobytes()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 4e-2)])
def test_an_image_of_any_shape_gets_the_references_embeddings(folder, dtype, tolerance):
    assert_the_programs_are_right(folder, seeing.VISION, dtype, tolerance)


@pytest.mark.gpu
def test_cudnns_programs_at_kimis_width_are_right_and_load_again_from_their_files(tmp_path):
    assert patch_attention_backend(Runtime("bfloat16"), 72) == "cudnn"
    vision = seeing.VISION | {"vt_hidden_size": 1152, "vt_num_attention_heads": 16}
    seeing.write(tmp_path, seeing.CONFIG | {"vision_config": vision})
    for _ in range(2):
        assert_the_programs_are_right(tmp_path, vision, "bfloat16", 4e-2)
        compiler._start.cache_clear()


@pytest.mark.gpu
def test_cudnn_attends_to_all_of_a_screenshot_and_none_of_its_padding():
    length = 10_764
    q, k, v = np.random.default_rng(0).standard_normal((3, 11_264, 16, 72)).astype(jnp.bfloat16)
    v[length:] = 1000
    attend = jax.jit(partial(patch_attention, backend="cudnn"))
    out = np.asarray(attend(q, k, v, np.int32(length)))
    some = np.linspace(0, length - 1, 24).astype(int)
    wide = (each.astype(np.float64) for each in (q[some], k[:length], v[:length]))
    expected = masked_attention(*wide, np.ones((len(some), length), bool), 72**-0.5)
    assert difference(out[some], expected) < 2e-2
    assert not out[length:].any()
    assert [finding.verdict for finding in check_vision(Blueprint.read(KIMI), 60)] == ["ok"]


@pytest.mark.parametrize("shards", [1, 8])
def test_for_a_gpu_kimis_tower_is_one_block_with_one_call_of_cudnn(
    shards, pretend_hopper, monkeypatch
):
    if shards > jax.device_count():
        pytest.skip(f"needs {shards} devices")
    monkeypatch.setattr(
        "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 92000
    )
    target = Blueprint.read(KIMI).target

    def encode(tower, projector, pixels, grid):
        return projector(tower(pixels, grid))

    pixels = jax.ShapeDtypeStruct((2816, target.config.vision.token_bytes), jnp.uint8)
    arguments = target.vision_tower, target.mm_projector, pixels, np.int32([39, 69])
    traced = jax.jit(per_shard(encode, make_mesh(shards), REPLICATED, REPLICATED)).trace(*arguments)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @__cudnn$fmhaSoftmax") == 1
    assert "CustomSPMDPartitioning" not in text and "all_reduce" not in text


def test_without_cudnn_the_largest_image_stays_within_the_plan():
    config = EngineConfig.make(
        Options("preset:kimi-k2.6", kernel_backend="xla", dtype="float32"),
        memory=DeviceMemory.named("9000GB"),
    )
    target, tokens = config.blueprint.target, config.buckets.image_tokens[-1]
    pixels = jax.ShapeDtypeStruct((tokens, target.config.vision.token_bytes), jnp.uint8)
    encode = jax.jit(lambda tower, projector, *image: projector(tower(*image)))
    lowered = encode.lower(target.vision_tower, target.mm_projector, pixels, np.int32([1, 1]))
    used = lowered.compile().memory_analysis().temp_size_in_bytes
    planned = workspace_bytes(target.config.vision, "float32", tokens)
    assert used <= planned <= config.plan.footprint.workspace
