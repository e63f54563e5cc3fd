"""Float experts in an update are quantised as compressed-tensors does it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kdtree_jax import LLM
from kdtree_jax.loading.float_experts import quantize
from tests.support import oracles, toy
from tests.support.new_weights import assert_same_weights
from tests.support.requests import PLAIN

FLOAT_CONFIG = toy.TARGET | {"quantization_config": None}
FLOATS = toy.target_tensors(FLOAT_CONFIG)


def compressed(matrix):
    """The package's own scales, levels and packing, for a numpy matrix."""
    torch = oracles.require("torch")
    quantization = oracles.require("compressed_tensors.quantization")
    utils = oracles.require("compressed_tensors.quantization.utils")
    packing = oracles.require("compressed_tensors.compressors.pack_quantized.base")
    weight = torch.tensor(matrix.astype(np.float32)).to(getattr(torch, matrix.dtype.name))
    arguments = quantization.QuantizationArgs(**toy.INT4_WEIGHTS, group_size=32)
    groups = weight.unflatten(1, (-1, 32))
    scale, _ = utils.calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    state = {"weight": weight, "weight_scale": scale}
    stored = packing.PackedQuantizationCompressor.compress(state, scheme)
    return {name: oracles.to_numpy(tensor) for name, tensor in stored.items()}


@pytest.mark.parametrize("dtype", [toy.BF16, np.float16, np.float32])
def test_words_and_scales_equal_the_packages_bit_for_bit(dtype):
    rng = np.random.RandomState(0)
    matrix = rng.randn(512, 1024) * 10.0 ** rng.uniform(-4, 1, (512, 1))
    matrix[0] = 0
    matrix[1, :32] = np.arange(32) / 2 - 8  # both ends of the range
    matrix[2, :32] = np.arange(32) % 16 - 7.5  # a scale of 1, and every value a tie
    matrix = matrix.astype(dtype)
    ours, theirs = quantize(jnp.asarray(matrix)), compressed(matrix)
    assert ours.scales.dtype == dtype
    np.testing.assert_array_equal(ours.scales, theirs["weight_scale"])
    np.testing.assert_array_equal(ours.words, theirs["weight_packed"])


@pytest.mark.parametrize("shards", [1, 8])
def test_each_form_of_update_equals_loading_the_packages_checkpoint(shards, toy_target, tmp_path):
    if shards > jax.device_count():
        pytest.skip(f"needs {shards} devices")
    packed, fused = {}, {}
    for name, array in FLOATS.items():
        if ".experts." not in name:
            packed[name] = fused[name] = array
            continue
        module = name.removesuffix(".weight")
        packed |= {f"{module}.{key}": value for key, value in compressed(array).items()}
    for layer in 1, 2:
        module = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            np.stack([FLOATS[f"{module}.{expert}.{name}_proj.weight"] for expert in range(8)])
            for name in ("gate", "up", "down")
        )
        # A trainer's own: fused, on its device, and in float32.
        fused[f"{module}.gate_up_proj"] = jnp.float32(np.concatenate([gate, up], 1))
        fused[f"{module}.down_proj"] = jnp.float32(down)

    options = PLAIN | {"tensor_parallel_size": shards}
    expected = LLM(toy.write_like_kimi(tmp_path / "packed", toy.TARGET, packed), **options)
    llm = LLM(toy_target, **options)
    for source in (
        toy.write_like_kimi(tmp_path / "floats", FLOAT_CONFIG, FLOATS),
        toy.write_like_kimi(tmp_path / "old config", toy.TARGET, FLOATS),
        fused,
    ):
        llm.update_weights(source)
        assert_same_weights(llm, expected)
        llm.update_weights(toy_target)
