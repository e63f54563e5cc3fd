"""The tower's weights: in each format, left out, and in the memory plan."""

import math

import jax
import numpy as np
import pytest

from kdtree_jax import convert, load
from kdtree_jax.cli.results_file import Results
from kdtree_jax.config import EngineConfig
from kdtree_jax.errors import UserError
from kdtree_jax.fields import Fields
from kdtree_jax.layers.parameter import named_parameters
from kdtree_jax.layers.vision import VISION_PREFIXES
from kdtree_jax.loading import orbax
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.loading.fingerprint import Fingerprint
from kdtree_jax.loading.huggingface import expected_tensors
from kdtree_jax.loading.new_weights import open_new_weights
from kdtree_jax.options import Options
from tests.support import seeing

ONE = {"tensor_parallel_size": 1, "dtype": "float32"}


def arrays(folder, **options):
    weights = named_parameters(load(folder, **ONE, **options).target)
    return {name: np.asarray(weight[...]) for name, weight in weights.items()}


def test_kimis_tower_has_the_audited_tensors(kimi_files):
    tensors = expected_tensors(Blueprint.read(Options(kimi_files)).target)
    tower = {name: each for name, each in tensors.items() if name.startswith(VISION_PREFIXES)}
    assert (len(tower), sum(math.prod(each.shape) for each in tower.values())) == (335, 471_143_920)
    assert {each.dtype.name for each in tower.values()} == {"bfloat16"}
    assert tower["vision_tower.encoder.blocks.26.mlp.fc0.weight"].shape == (4304, 1152)


def test_a_conversion_keeps_the_tower_and_its_preprocessing(folder, tmp_path):
    convert.main(["--hf-path", str(folder), "--output", str(output := tmp_path / "converted")])
    np.testing.assert_equal(arrays(output), arrays(folder))
    assert Blueprint.read(Options(output)).images.sizing.patch_limit == 1100
    text_only = arrays(output, language_model_only=True)
    np.testing.assert_equal(text_only, arrays(folder, language_model_only=True))
    assert not any(name.startswith(VISION_PREFIXES) for name in text_only)


def test_a_checkpoint_without_the_tower_is_a_text_model(folder, tmp_path, monkeypatch):
    """An earlier release's conversion, a fine-tune of the text model, and transformers' layout."""
    monkeypatch.setattr("kdtree_jax.loading.transfer.is_gpu", lambda _: False)  # stored layout
    expected = arrays(folder, language_model_only=True)
    orbax.save(tmp_path / "converted", folder, iter(expected.items()))
    seeing.write(tmp_path / "text", tower={})
    seeing.write(tmp_path / "other", tower={"model.vision_tower.layers.0.norm1.bias": np.ones(1)})
    seeing_model = Blueprint.read(Options(folder, **ONE)).target
    for each in tmp_path.iterdir():
        np.testing.assert_equal(arrays(each), expected)
        assert "lacks the vision tower" in Blueprint.read(Options(each)).why_no_images
        assert {part.name for part in open_new_weights(each, seeing_model).parts} == set(expected)
    update = open_new_weights(folder, seeing_model.without_vision())
    assert {part.name for part in update.parts} == set(expected)


def test_half_a_tower_is_refused(tmp_path):
    tower = seeing.tower_tensors()
    del tower["vision_tower.encoder.blocks.1.wo.bias"]
    with pytest.raises(UserError, match=r"lacks vision_tower.encoder.blocks.1.wo.bias"):
        load(seeing.write(tmp_path, tower=tower))


def test_results_files_tell_towers_apart_and_keep_the_text_models_fingerprint(folder, tmp_path):
    def fingerprint(folder, **options):
        Blueprint.read(Options(folder, **ONE, **options)).load(found := Fingerprint())
        return {"name": "m", "weights": str(found), "vision": found.of_vision}

    ours, text_only = fingerprint(folder), fingerprint(folder, language_model_only=True)
    results = Results([])
    results.earlier_model = Fields(text_only, "file")
    results.require_same(ours)
    results.earlier_model = Fields(ours, "file")
    with pytest.raises(UserError, match="had the vision"):
        results.require_same(
            fingerprint(seeing.write(tmp_path, tower=seeing.tower_tensors(seed=3)))
        )


@pytest.mark.parametrize("shards", [1, 8])
def test_the_plan_counts_the_tower_and_the_table_on_each_device(folder, shards):
    if shards > jax.device_count():
        pytest.skip(f"needs {shards} devices")
    config = EngineConfig.make(Options(folder, tensor_parallel_size=shards, dtype="float32"))
    runner = config.make_runner(config.blueprint.load())

    def held(tree):
        return sum(array.addressable_shards[-1].data.nbytes for array in jax.tree.leaves(tree))

    assert held(runner.weights.target) == config.plan.footprint.target
    assert held(runner.state.image_table) == config.plan.footprint.images > 0


def test_language_model_only_gives_the_towers_memory_to_the_cache():
    def plan(**options):
        options = Options("preset:kimi-k2.6", dtype="bfloat16", tensor_parallel_size=8, **options)
        return EngineConfig.make(options, memory=DeviceMemory.named("110GB")).plan

    whole, text_only = plan(), plan(language_model_only=True)
    assert whole.footprint.target - text_only.footprint.target == 2 * 471_143_920
    with pytest.raises(UserError, match="or language_model_only"):
        plan(max_model_len=text_only.max_model_len)
