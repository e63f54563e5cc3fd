"""Damaged and unusual Hugging Face folders."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from kdtree_jax import load
from kdtree_jax.errors import UserError
from kdtree_jax.layers.parameter import named_parameters
from kdtree_jax.loading import huggingface
from tests.support import toy

SHARD, INDEX = toy.shard_name(1), "model.safetensors.index.json"
EXPERT = "model.layers.2.mlp.experts.5.up_proj"


@pytest.fixture
def folder(tmp_path):
    return toy.write_checkpoint(tmp_path, toy.TARGET, toy.target_tensors())


def arrays(folder, **options):
    weights = load(folder, **{"tensor_parallel_size": 1, "dtype": "float32"} | options)
    return {
        name: np.asarray(weight[...]) for name, weight in named_parameters(weights.target).items()
    }


def assert_same(ours, expected):
    assert ours.keys() == expected.keys()
    for name in ours:
        np.testing.assert_array_equal(ours[name], expected[name], err_msg=name, strict=True)


def truncate(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: truncate(path, -1), "is truncated"),
        (lambda path: truncate(path, 100), "is truncated"),
        (lambda path: truncate(path, 0), "is truncated"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
            "LFS pointer",
        ),
        (lambda path: path.write_bytes(b"\2\0\0\0\0\0\0\0[]"), "is damaged"),
        (lambda path: shutil.copyfile(path.with_name(toy.shard_name(0)), path), "is stale"),
    ],
)
def test_a_bad_shard_is_named(damage, message, folder):
    damage(folder / SHARD)
    with pytest.raises(UserError, match=f"{SHARD}.*{message}"):
        arrays(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{EXPERT}.weight_packed": None}, f"lacks {EXPERT}.weight_packed"),
        (
            {f"{EXPERT}.weight_zero_point": np.zeros(2, np.int32)},
            f"holds {EXPERT}.weight_zero_point",
        ),
        ({"model.layers.3.input_layernorm.weight": np.ones(64, toy.BF16)}, "holds model.layers.3"),
        (
            {"model.norm.weight": np.ones(32, toy.BF16)},
            r"model.norm.weight.*\[32\].*implies \[64\]",
        ),
        ({"model.norm.weight": np.ones(64, np.int32)}, "model.norm.weight.*dtype int32"),
        ({"model.norm.weight": np.ones(64, ml_dtypes.float8_e4m3fn)}, "model.norm.weight.*FP8"),
    ],
)
def test_a_bad_tensor_is_named(changes, message, tmp_path):
    tensors = {k: v for k, v in (toy.target_tensors() | changes).items() if v is not None}
    with pytest.raises(UserError, match=message):
        arrays(toy.write_checkpoint(tmp_path, toy.TARGET, tensors))


def test_a_config_that_disagrees_about_packing_says_so(folder):
    toy.write_config(folder, toy.TARGET | {"quantization_config": None})
    with pytest.raises(UserError, match="weight_packed, so check quantization_config"):
        arrays(folder)


def test_the_index_cannot_point_outside_the_folder(folder):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"]["lm_head.weight"] = "../elsewhere.safetensors"
    (folder / INDEX).write_text(json.dumps(index))
    with pytest.raises(UserError, match="points outside"):
        arrays(folder)


def test_files_come_from_the_index_and_no_code_runs(folder):
    expected = arrays(folder)
    zeros = {name: np.zeros_like(tensor) for name, tensor in toy.target_tensors().items()}
    for name in toy.shard_name(0, 1), toy.shard_name(8, 9):
        save_file(zeros, folder / name)
    (folder / "modeling.py").write_text("raise SystemExit('the checkpoint was executed')")
    toy.write_config(folder, toy.TARGET | {"auto_map": {"AutoConfig": "modeling.Config"}})
    assert_same(arrays(folder), expected)


def test_one_file_with_harmless_extras_loads_the_same(folder, tmp_path_factory, monkeypatch):
    single = tmp_path_factory.mktemp("single")
    extras = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(32, np.float32),
        "model.layers.3.eh_proj.weight": np.ones(1, toy.BF16),
    }
    save_file(toy.target_tensors() | extras, single / "model.safetensors")
    toy.write_config(single, toy.TARGET | {"num_nextn_predict_layers": 1})
    expected = arrays(folder)
    monkeypatch.setattr(huggingface, "_READ_BYTES", 1000)  # so that tensors are read in pieces
    assert_same(arrays(single), expected)


def test_float16_scales_are_not_rounded(tmp_path):
    tensors = toy.target_tensors()
    for name in [name for name in tensors if name.endswith("weight_scale")]:
        tensors[name] = np.nextafter(tensors[name].astype(np.float16), np.float16(1))
    loaded = arrays(toy.write_checkpoint(tmp_path, toy.TARGET, tensors), dtype="bfloat16")
    ours = loaded["layers.2.mlp.experts.up_proj.weight_scale"][5]
    np.testing.assert_array_equal(ours, tensors[f"{EXPERT}.weight_scale"], strict=True)


def test_dummy_weights_need_only_a_config_and_ignore_the_shard_count(tmp_path):
    toy.write_config(tmp_path, toy.TARGET | {"num_hidden_layers": 1, "first_k_dense_replace": 0})
    with pytest.raises(UserError, match="has no weights"):
        arrays(tmp_path)
    one, many = (arrays(tmp_path, load_format="dummy", tensor_parallel_size=n) for n in (1, None))
    assert_same(many, one)
    assert all(np.isfinite(array).all() and array.std() > 0 for array in one.values())
