"""One eighth of Kimi K2.6 and of its drafter, as configs that both engines load on one GPU."""

import json
from pathlib import Path
from typing import Any

from kdtree_jax.loading.locate import locate

_SHARDS = 8
_SPLIT = (
    "vocab_size",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "moe_intermediate_size",
)
_COMMON = {"hidden_act": "silu", "dtype": "bfloat16", "bos_token_id": 1, "eos_token_id": 2}
# What Moonshot's config says, and our preset leaves to defaults.
_TARGET = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_key_value_heads": 64,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "n_group": 1,
    "topk_group": 1,
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 0,
}
_NOT_QUANTISED = "self_attn", "shared_experts", r"mlp\.(gate|up|gate_up|down)_proj", "lm_head"
# vLLM runs a drafter with windows only on its newer model runner, so neither engine gets them.
_LEFT_OUT = "use_sliding_window", "sliding_window", "layer_types", "rope_scaling"


def write(folder: Path, layers: int) -> tuple[Path, Path]:
    """The folders of the target and of the drafter."""
    configs = {"target": _target(layers), "dflash": _drafter(layers)}
    for name, config in configs.items():
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(config))
    return folder / "target", folder / "dflash"


def _target(layers: int) -> dict[str, Any]:
    config = _share(_preset("kimi-k2.6")["text_config"] | _TARGET)
    quantisation = config["quantization_config"]
    quantisation["config_groups"]["experts"]["targets"] = ["Linear"]
    quantisation["ignore"] = [f"re:.*{name}.*" for name in _NOT_QUANTISED]
    quantisation["quantization_status"] = "compressed"
    return config | {"num_hidden_layers": layers}


def _drafter(layers: int) -> dict[str, Any]:
    whole = _preset("kimi-k2.6-dflash")
    config = _share({name: value for name, value in whole.items() if name not in _LEFT_OUT})
    taps = whole["dflash_config"]["target_layer_ids"]
    config["dflash_config"] = {
        "mask_token_id": config["vocab_size"] - 1,
        "target_layer_ids": sorted({tap * layers // whole["num_target_layers"] for tap in taps}),
    }
    config["max_position_embeddings"] = 262_144  # or vLLM would stop drafting at 32,768
    return config | {"model_type": "qwen3", "num_target_layers": layers}


def _share(config: dict[str, Any]) -> dict[str, Any]:
    return config | _COMMON | {name: config[name] // _SHARDS for name in _SPLIT if name in config}


def _preset(name: str) -> Any:
    return json.loads((locate(f"preset:{name}").folder / "config.json").read_text())
