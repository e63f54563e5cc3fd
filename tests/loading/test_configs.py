import copy
import json
import math

import pytest

from kdtree_jax.errors import UserError
from kdtree_jax.layers.parameter import named_parameters
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.loading.huggingface import expected_tensors
from kdtree_jax.options import Options
from tests.support import toy


@pytest.fixture
def read(tmp_path):
    def read(target=toy.TARGET, drafter=None):
        folder = toy.write_config(tmp_path / "target", target)
        draft_folder = drafter and toy.write_config(tmp_path / "drafter", drafter)
        return Blueprint.read(Options(model=folder, draft_model=draft_folder))

    return read


def without(config, key):
    return {name: value for name, value in config.items() if name != key}


def test_the_real_config_gives_the_audited_tensors(kimi_files):
    blueprint = Blueprint.read(Options(model=kimi_files))
    tensors = expected_tensors(blueprint.target.without_vision())
    assert len(tensors) == 208_215
    assert sum(math.prod(t.shape) * t.dtype.itemsize for t in tensors.values()) == 594_205_904_896
    packed = tensors["language_model.model.layers.60.mlp.experts.383.down_proj.weight_packed"]
    assert packed.shape == (7168, 256)
    assert blueprint.stop_token_ids == (163585, 163586)


def test_the_preset_equals_the_real_config(kimi_files):
    ours, real = (Blueprint.read(Options(model=m)) for m in ("preset:kimi-k2.6", kimi_files))
    assert ours.target.config == real.target.config


def test_the_drafter_preset_has_the_published_size():
    options = Options(model="preset:kimi-k2.6", draft_model="preset:kimi-k2.6-dflash")
    drafter = Blueprint.read(options).drafter
    assert len(expected_tensors(drafter)) == 69
    assert sum(math.prod(w.shape) for w in named_parameters(drafter).values()) == 3_479_277_056


def test_the_qwen3_preset_has_the_published_size():
    options = Options(model="preset:qwen3-8b", draft_model="preset:qwen3-8b-dflash")
    target = Blueprint.read(options).target
    assert len(expected_tensors(target)) == 399
    assert sum(math.prod(w.shape) for w in named_parameters(target).values()) == 8_190_735_360


@pytest.mark.parametrize(
    ("in_config", "in_generation_config", "expected"),
    [
        (5, None, (5,)),
        ([5, 6], 7, (5, 6, 7)),
        (None, [8, 0], (0, 8)),
        (163585, None, (163585, 163586)),
        (163586, None, (163585, 163586)),
    ],
)
def test_stop_ids_come_from_both_files(in_config, in_generation_config, expected, read, tmp_path):
    (tmp_path / "target").mkdir()
    generation = json.dumps({"eos_token_id": in_generation_config})
    (tmp_path / "target" / "generation_config.json").write_text(generation)
    drafter = toy.DRAFTER | {"eos_token_id": 9}  # a drafter's ids never count
    assert read(toy.TARGET | {"eos_token_id": in_config}, drafter).stop_token_ids == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_hand_edited_config_reads_the_same(encoding, read, tmp_path):
    clean = read().target.config
    edited = json.dumps(
        toy.TARGET | {"note": "größer", "rope_theta": 50000}, indent="\t", ensure_ascii=False
    )
    (tmp_path / "config.json").write_text(f"\n{edited}\n\n", encoding, newline="\r\n")
    assert Blueprint.read(Options(model=tmp_path)).target.config == clean


def test_whole_numbers_may_have_a_point(read):
    def with_points(config):
        return json.loads(json.dumps(config), parse_int=float)

    clean = read(toy.TARGET, toy.DRAFTER)
    pointed = read(with_points(toy.TARGET), with_points(toy.DRAFTER))
    assert repr(pointed.target.config) == repr(clean.target.config)
    assert repr(pointed.drafter.config) == repr(clean.drafter.config)
    with pytest.raises(UserError, match="hidden_size must be an integer"):
        read(toy.TARGET | {"hidden_size": 64.5})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "kimi_k2",}', "not valid JSON.*at column 2"),
        ("", "not valid JSON"),
        ("[]", "must hold a JSON object"),
        ('{"hidden_size": 1, "hidden_size": 2}', "hidden_size twice"),
    ],
)
def test_a_broken_config_is_named(text, message, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=rf"config\.json.*{message}"):
        Blueprint.read(Options(model=tmp_path))


OPTIONAL = {"eos_token_id", "q_lora_rank", "rope_scaling", "n_group", "quantization_config"}
UNUSED = {"pad_token_id", "num_key_value_heads", "topk_group", "model_type"}


@pytest.mark.parametrize("key", sorted(set(toy.TARGET) - UNUSED))
def test_a_missing_or_wrongly_typed_key_is_named(key, read):
    def nested(text):
        return {"model_type": "kimi_k25", "text_config": text}

    with pytest.raises(UserError, match=rf"config\.json: text_config\.{key} must be"):
        read(nested(toy.TARGET | {key: "8"}))
    if key not in OPTIONAL:
        with pytest.raises(UserError, match=rf"config\.json: text_config\.{key} is missing"):
            read(nested(without(toy.TARGET, key)))


def int4_with(**changes):
    scheme = copy.deepcopy(toy.INT4)
    scheme["config_groups"]["group_0"]["weights"] |= changes
    return {"quantization_config": scheme}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e4m3"}}, "FP8"),
        ({"quantization_config": toy.INT4 | {"format": "float-quantized"}}, "FP8"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "NVFP4"),
        ({"quantization_config": toy.INT4 | {"format": "nvfp4-pack-quantized"}}, "NVFP4"),
        ({"quantization_config": {"quant_method": "awq"}}, "AWQ"),
        (int4_with(group_size=128), "group_size is 128"),
        (int4_with(num_bits=8), "num_bits is 8"),
        (int4_with(symmetric=False), "symmetric is false"),
        (int4_with(actorder="group"), "actorder"),
        ({"model_type": "gpt2"}, "supported ones are kimi_k25, kimi_k2, deepseek_v3, llama, qwen3"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 'type is "linear"'),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok exceeds"),
        ({"n_group": 3}, "n_group"),
        ({"hidden_size": True}, "hidden_size must be an integer"),
        (toy.DRAFTER, "marks a drafter"),
    ],
)
def test_other_targets_are_refused_by_name(changes, message, read):
    with pytest.raises(UserError, match=message):
        read(toy.TARGET | changes)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (toy.LLAMA | {"attention_bias": True}, "attention_bias is true"),
        (toy.LLAMA | {"mlp_bias": True}, "mlp_bias is true"),
        (toy.LLAMA | {"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        (toy.LLAMA | {"sliding_window": 64}, "sliding_window is 64"),
        (toy.LLAMA | {"rope_interleaved": True}, "rope_interleaved is true"),
        (toy.LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        (toy.LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2}}, 'type is "dynamic"'),
        (toy.LLAMA | {"rope_scaling": toy.LLAMA3_ROPE}, "low_freq_factor is missing"),
        (toy.LLAMA | {"num_key_value_heads": 3}, r"num_key_value_heads \(3\) must divide"),
        (toy.LLAMA | {"architectures": ["LlamaForCausalLMEagle3"]}, "only LlamaForCausalLM"),
        (toy.QWEN3 | {"architectures": ["DFlashDraftModel"]}, "only Qwen3ForCausalLM"),
        (toy.QWEN3 | {"head_dim": 15}, "head_dim is 15"),
        (toy.QWEN3 | {"is_causal": False}, "is_causal is false"),
        (toy.QWEN3 | {"use_sliding_window": True}, "use_sliding_window is true"),
        (toy.QWEN3 | {"layer_types": ["sliding_attention"] * 2}, "has sliding_attention"),
        (toy.QWEN3 | {"quantization_config": {"quant_method": "fp8"}}, "describes fp8 weights"),
        (toy.QWEN3 | {"quantization_config": toy.INT4}, "must be unquantized"),
    ],
)
def test_dense_options_that_we_lack_are_refused_by_name(config, message, read):
    with pytest.raises(UserError, match=message):
        read(config)


def test_an_early_llama_config_gets_transformers_defaults(read):
    spelled = toy.LLAMA | {"num_key_value_heads": 8, "head_dim": 8, "rope_theta": 10000}
    silent = without(without(toy.LLAMA, "num_key_value_heads"), "rope_theta")
    assert read(silent).target.config == read(spelled).target.config


def test_modelopts_own_file_is_recognised(read, tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "target" / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": "NVFP4"}}'
    )
    with pytest.raises(UserError, match="NVFP4"):
        read(without(toy.TARGET, "quantization_config"))


def dflash_with(**changes):
    return {"dflash_config": toy.DRAFTER["dflash_config"] | changes}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 128}, "hidden_size is 128, but the target has 64"),
        ({"vocab_size": 640}, "vocab_size is 640, but the target has 320"),
        ({"num_target_layers": 61}, "num_target_layers is 61, but the target has 3 layers"),
        (dflash_with(target_layer_ids=[0, 3]), "reach 3, but the target has 3 layers"),
        (dflash_with(mask_token_id=320), "mask_token_id is 320, but the target has 320 ids"),
        (dflash_with(target_layer_ids=None), "target_layer_ids is missing"),
        (dflash_with(target_layer_ids=[]), "target_layer_ids is empty"),
        (dflash_with(target_layer_ids=[-1]), "target_layer_ids must be"),
        (dflash_with(mask_token_id=None), "mask_token_id is missing"),
        ({"layer_types": ["full_attention"]}, "layer_types must be 2 entries"),
        (dflash_with(attention_mode="mla"), "MLA drafters"),
        (
            {"architectures": ["Qwen3ForCausalLM"], "dflash_config": None},
            "must name DFlashDraftModel",
        ),
    ],
)
def test_other_drafters_are_refused_by_name(changes, message, read):
    with pytest.raises(UserError, match=message):
        read(drafter=toy.DRAFTER | changes)


def test_drafter_keys_may_sit_at_either_level(read):
    moved = without(toy.DRAFTER, "block_size") | toy.DRAFTER["dflash_config"]
    moved["dflash_config"] = {"block_size": 8}
    assert read(drafter=moved).drafter.config == read(drafter=toy.DRAFTER).drafter.config
