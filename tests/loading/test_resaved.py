"""Checkpoints as fine-tuning, merging and saving again leave them."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from kdtree_jax import SamplingParams, convert, generate_tokens, load
from kdtree_jax.errors import UserError
from kdtree_jax.layers.parameter import named_parameters
from kdtree_jax.loading import safetensors_file
from kdtree_jax.targets.kimi import Kimi
from ref import kimi
from tests.support import oracles, probes, toy

TIED = toy.LLAMA | {"num_hidden_layers": 1}
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
INDEX = "model.safetensors.index.json"
PLAIN_EXPERTS = toy.TARGET | {"quantization_config": None, "num_hidden_layers": 2}
ONE_DEVICE = {"tensor_parallel_size": 1, "dtype": "float32"}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def arrays(folder):
    parameters = named_parameters(load(folder, **ONE_DEVICE).target)
    return {name: np.asarray(weight[...]) for name, weight in parameters.items()}


def trained():
    return toy.chain_tensors(TIED, [10, 11, 12])


def without(tensors, name):
    return {key: tensor for key, tensor in tensors.items() if key != name}


def edit_index(folder, edit):
    index = json.loads((folder / INDEX).read_text())
    edit(index["weight_map"])
    (folder / INDEX).write_text(json.dumps(index))


@pytest.mark.parametrize("indexed", [True, False])
def test_a_trained_head_beats_the_tied_flag_also_after_converting(indexed, tmp_path):
    folder = toy.write_checkpoint(tmp_path / "merged", TIED, trained(), shards=1)
    if not indexed:
        edit_index(folder, lambda files: files.pop(HEAD))
    with pytest.warns(UserWarning, match="lm_head that differs from its embedding"):
        np.testing.assert_array_equal(arrays(folder)[HEAD], trained()[HEAD])
        convert.main(["--hf-path", str(folder), "--output", str(tmp_path / "converted")])
    np.testing.assert_array_equal(arrays(tmp_path / "converted")[HEAD], trained()[HEAD])


def test_a_head_that_differs_only_in_its_last_value_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_file, "_COMPARED_VALUES", 999)
    tensors = trained() | {HEAD: trained()[EMBEDDING].astype(toy.BF16)}
    assert HEAD not in arrays(toy.write_checkpoint(tmp_path, TIED, tensors))
    tensors[HEAD][-1, -1] = 1
    with pytest.warns(UserWarning, match="differs"):
        assert arrays(toy.write_checkpoint(tmp_path, TIED, tensors))[HEAD][-1, -1] == 1


def test_either_of_two_tied_tensors_will_do(tmp_path):
    toy.write_checkpoint(tmp_path, TIED, without(trained(), EMBEDDING))
    np.testing.assert_array_equal(arrays(tmp_path)["embed_tokens.weight"], trained()[HEAD])
    toy.write_checkpoint(tmp_path, TIED, without(trained(), HEAD))
    edit_index(tmp_path, lambda files: files.update({HEAD: files[EMBEDDING]}))
    assert HEAD not in arrays(tmp_path)

    tied_kimi = toy.TARGET | {"tie_word_embeddings": True}
    loaded = arrays(toy.write_checkpoint(tmp_path, tied_kimi, without(toy.target_tensors(), HEAD)))
    np.testing.assert_array_equal(loaded[HEAD], loaded["embed_tokens.weight"])


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.removeprefix("model."),
        lambda name: f"module.{name}",
        lambda name: f"_orig_mod.{name}",
        lambda name: name.replace("layers.0.", "layers.0._checkpoint_wrapped_module._orig_mod."),
        lambda name: "base_model.model." + name.replace("q_proj.", "q_proj.base_layer."),
    ],
)
def test_a_trainers_wrappers_and_leftovers_make_no_difference(rename, tmp_path):
    tensors = without(trained(), HEAD)
    expected = arrays(toy.write_checkpoint(tmp_path / "clean", TIED, tensors))
    saved = {rename(name): tensor.astype(np.float64) for name, tensor in tensors.items()}
    saved["v_head.summary.weight"] = np.zeros((1, 64), np.float32)
    config = TIED | {"architectures": ["FSDPLlamaForCausalLM"], "quantization_config": {}}
    np.testing.assert_equal(arrays(toy.write_checkpoint(tmp_path, config, saved)), expected)


@pytest.mark.parametrize("original_format", [True, False])
def test_kimi_loads_as_transformers_saves_it(original_format, tmp_path):
    model, tensors = oracles.transformers_target(PLAIN_EXPERTS)
    expected = arrays(toy.write_checkpoint(tmp_path / "published", PLAIN_EXPERTS, tensors))
    model.save_pretrained(tmp_path / "saved", save_original_format=original_format)
    np.testing.assert_equal(arrays(tmp_path / "saved"), expected)


def test_kimis_prefix_may_be_transformers_own(tmp_path):
    tensors = toy.target_tensors()
    expected = arrays(toy.write_like_kimi(tmp_path, toy.TARGET, tensors))
    config = json.loads((tmp_path / "config.json").read_text())
    saved = {name.replace("model.", "model.language_model.", 1): t for name, t in tensors.items()}
    saved["model.vision_tower.patch_embed.weight"] = np.zeros(1, np.float32)
    np.testing.assert_equal(arrays(toy.write_checkpoint(tmp_path, config, saved)), expected)


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ({}, {"model.layers.0.self_attn.q_proj.lora_A.weight": np.ones(1)}, "unmerged adapter"),
        ({}, {"module.model.norm.weight": np.ones(64)}, "holds one weight twice"),
        ({}, {EMBEDDING: np.ones((321, 64))}, "was resized, set vocab_size to 321"),
        ({"tie_word_embeddings": False}, {}, "lacks lm_head.weight.*set tie_word_embeddings"),
        ({"transformers_weights": "../other.safetensors"}, {}, "points outside"),
    ],
)
def test_what_cannot_load_gives_its_cause(config, changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        arrays(toy.write_checkpoint(tmp_path, TIED | config, without(trained(), HEAD) | changes))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["config.json", "pytorch_model.bin"], "pickle format; save the model again"),
        (["config.json", "model-00001-of-00002.safetensors"], f"copy its {INDEX}"),
        (["config.json", "consolidated.safetensors"], "must be named model.safetensors"),
        (["config.json", "adapter_config.json"], "holds a PEFT adapter"),
        (["adapter_config.json"], "it is a PEFT adapter"),
        (["model.gguf"], "GGUF"),
        (["checkpoint-500/config.json"], "such as .*checkpoint-500"),
        (["snapshots/0123/config.json"], "such as .*snapshots/0123"),
    ],
)
def test_a_folder_without_a_model_says_what_it_has(files, message, tmp_path):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps(TIED))
    with pytest.raises(UserError, match=message):
        arrays(tmp_path)


def test_one_file_saved_over_shards_is_found(tmp_path):
    tensors = without(trained(), HEAD)
    expected = arrays(toy.write_checkpoint(tmp_path, TIED, tensors))
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink()
    save_file(tensors, tmp_path / "model.safetensors")
    np.testing.assert_equal(arrays(tmp_path), expected)

    (tmp_path / "model.safetensors").rename(tmp_path / "ema.safetensors")
    toy.write_config(tmp_path, TIED | {"transformers_weights": "ema.safetensors"})
    np.testing.assert_equal(arrays(tmp_path), expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("adapter_config.json", "PEFT adapter.*If it is merged already, move the adapter_"),
        ("adapter_model.safetensors", "PEFT adapter"),
        ("model.safetensors", f"two checkpoints, the shards of {INDEX} and model.safetensors"),
        ("kdtree_jax.json", "two checkpoints, a converted one"),
    ],
)
def test_weights_that_would_be_passed_over_are_refused(name, message, tmp_path):
    toy.write_checkpoint(tmp_path, TIED, without(trained(), HEAD))
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=message):
        arrays(tmp_path)


def test_the_single_files_name_may_be_one_of_the_shards(tmp_path):
    expected = arrays(toy.write_checkpoint(tmp_path, TIED, without(trained(), HEAD)))
    shard = min(tmp_path.glob("*.safetensors"))
    shard.rename(tmp_path / "model.safetensors")
    (tmp_path / INDEX).write_text(
        (tmp_path / INDEX).read_text().replace(shard.name, "model.safetensors")
    )
    np.testing.assert_equal(arrays(tmp_path), expected)


def test_the_padding_of_an_odd_vocabulary_is_never_chosen_and_has_no_probability(tmp_path):
    if jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    config = TIED | {"vocab_size": 61, "tie_word_embeddings": False}
    tensors = toy.chain_tensors(config, [10, 60, 12, 59])
    tensors[HEAD] -= 2  # so that the zeros of the padding would win
    weights = load(toy.write_checkpoint(tmp_path, config, tensors), tensor_parallel_size=4)
    params = SamplingParams(logprobs=True)
    options = {"max_tokens": 3, "budget": 0, "return_logprobs": True}
    ids, _, _, logprobs = generate_tokens(weights, *toy.padded([[10]]), params, **options)
    assert ids.tolist() == [[60, 12, 59]]
    gap = (1 / toy.HIDDEN + config["rms_norm_eps"]) ** -0.5  # the normed size of a one-hot row
    np.testing.assert_allclose(logprobs, -np.log1p(60 * np.exp(-gap)), atol=5e-3)


def with_float16_scales(config):
    tensors = toy.target_tensors(config)
    for name in [name for name in tensors if name.endswith("weight_scale")]:
        # Half a step of bfloat16 away, so that rounding them would show.
        tensors[name] = (tensors[name].astype(np.float32) * (1 + 2**-9)).astype(np.float16)
    return tensors


def test_float16_scales_run_exactly(tmp_path):
    config = toy.TARGET | {"num_hidden_layers": 2}
    tensors = with_float16_scales(config)
    weights = load(toy.write_checkpoint(tmp_path, config, tensors), **ONE_DEVICE)
    token_ids = toy.prompt(8)
    expected = kimi.forward(config, tensors, np.array(token_ids))[0]
    ours = probes.target_logits(weights, token_ids)
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


def test_float16_scales_are_rounded_aloud_for_the_mosaic_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(Kimi, "kernel_backends", lambda _: {"routed_experts": "mosaic"})
    toy.write_checkpoint(tmp_path, toy.TARGET, with_float16_scales(toy.TARGET))
    with pytest.warns(UserWarning, match="float16 INT4 scales are rounded to bfloat16"):
        assert arrays(tmp_path)["layers.1.mlp.experts.up_proj.weight_scale"].dtype == toy.BF16
