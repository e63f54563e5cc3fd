"""Toy checkpoints in the published layout, written without the product's own declarations."""

import base64
import json
from functools import cache

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from ref import kimi
from ref.layers import matrix

BF16 = ml_dtypes.bfloat16
VOCAB, HIDDEN, CONTEXT = 320, 64, 400
EOS, PAD_ID, MASK = 301, 319, 318
YARN = {
    "type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
INT4_WEIGHTS = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group"}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"weights": INT4_WEIGHTS | {"group_size": 32}}},
}
TARGET = {
    "model_type": "kimi_k2",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 3,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
    "eos_token_id": EOS,
    "pad_token_id": PAD_ID,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 24,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 64,
    "v_head_dim": 8,
    "rope_theta": 50000.0,
    "rope_scaling": YARN,
    "first_k_dense_replace": 1,
    "intermediate_size": 96,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 256,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.827,
    "quantization_config": INT4,
}
# Its RoPE, eps and windows differ from the target's on purpose, and its taps are out of order.
DRAFTER = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "rms_norm_eps": 1e-3,
    "rope_theta": 1000.0,
    "rope_scaling": YARN | {"factor": 2.0},
    "use_sliding_window": True,
    "sliding_window": 70,
    "layer_types": ["sliding_attention", "full_attention"],
    "block_size": 8,
    "num_target_layers": 3,
    "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [2, 0]},
}
QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-3,
    "rope_theta": 5000.0,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100},
    "tie_word_embeddings": False,
    "eos_token_id": EOS,
}
# With these settings its four pairs are kept, blended and stretched.
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 100}
LLAMA = {key: value for key, value in QWEN3.items() if key != "head_dim"} | {
    "model_type": "llama",
    "num_key_value_heads": 4,
    "rope_scaling": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "tie_word_embeddings": True,
}
SPECIAL_IDS = {
    "[EOS]": 300,
    "<|im_end|>": EOS,
    "<|im_user|>": 302,
    "<|im_assistant|>": 303,
    "<|im_system|>": 306,
    "<|im_middle|>": 310,
    "<think>": 312,
    "</think>": 313,
}
# A STAND-IN for Kimi's chat template, written from a description of its output. It is not
# Moonshot's file, and it leaves out tools and earlier turns' reasoning.
STAND_IN_TEMPLATE = """\
{% for message in messages %}
    {% if message.role == "tool" %}{% continue %}{% endif %}
    {% if message.role not in ["system", "user", "assistant"] %}
        {{- raise_exception("unknown role " ~ message.role | tojson(separators=(",", ":"))) }}
    {% endif %}
<|im_{{ message.role }}|>{{ message.name or message.role }}<|im_middle|>
    {%- if message.role == "assistant" %}<think></think>{% endif %}{{ message.content }}<|im_end|>
{%- endfor %}
{% if add_generation_prompt %}
<|im_assistant|>assistant<|im_middle|><think>{% if not thinking %}</think>{% endif %}
{% endif %}
"""


class Tensors(dict):
    def __init__(self, seed):
        self.rng = np.random.RandomState(seed)

    def matrix(self, name, outputs, inputs):
        self[f"{name}.weight"] = (self.rng.randn(outputs, inputs) / inputs**0.5).astype(BF16)

    def norm(self, name, width):
        self[f"{name}.weight"] = self.rng.uniform(0.5, 1.5, width).astype(BF16)

    def int4(self, name, outputs, inputs):
        scales = self.rng.uniform(0.5, 1.5, (outputs, inputs // 32)) / (4.6 * inputs**0.5)
        words = self.rng.randint(-(2**31), 2**31, (outputs, inputs // 8), np.int32)
        self[f"{name}.weight_packed"], self[f"{name}.weight_scale"] = words, scales.astype(BF16)
        self[f"{name}.weight_shape"] = np.array([outputs, inputs], np.int32)

    def swiglu(self, name, hidden, width, packed=False):
        add = self.int4 if packed else self.matrix
        add(f"{name}.gate_proj", width, hidden)
        add(f"{name}.up_proj", width, hidden)
        add(f"{name}.down_proj", hidden, width)

    def block_norms(self, layer, hidden):
        self.norm(f"{layer}.input_layernorm", hidden)
        self.norm(f"{layer}.post_attention_layernorm", hidden)


def target_tensors(config=TARGET):
    t, hidden, heads = Tensors(0), config["hidden_size"], config["num_attention_heads"]
    plain, rotary, value = (config[f"{k}_head_dim"] for k in ("qk_nope", "qk_rope", "v"))
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    t["model.embed_tokens.weight"] = t.rng.randn(config["vocab_size"], hidden).astype(BF16)
    t.matrix("lm_head", config["vocab_size"], hidden)
    t.norm("model.norm", hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        t.block_norms(layer, hidden)
        if q_rank is None:
            t.matrix(f"{attention}.q_proj", heads * (plain + rotary), hidden)
        else:
            t.matrix(f"{attention}.q_a_proj", q_rank, hidden)
            t.norm(f"{attention}.q_a_layernorm", q_rank)
            t.matrix(f"{attention}.q_b_proj", heads * (plain + rotary), q_rank)
        t.matrix(f"{attention}.kv_a_proj_with_mqa", kv_rank + rotary, hidden)
        t.norm(f"{attention}.kv_a_layernorm", kv_rank)
        t.matrix(f"{attention}.kv_b_proj", heads * (plain + value), kv_rank)
        t.matrix(f"{attention}.o_proj", hidden, heads * value)
        if index < config["first_k_dense_replace"]:
            t.swiglu(mlp, hidden, config["intermediate_size"])
            continue
        experts, width = config["n_routed_experts"], config["moe_intermediate_size"]
        t.matrix(f"{mlp}.gate", experts, hidden)
        t[f"{mlp}.gate.e_score_correction_bias"] = np.float32(t.rng.randn(experts) / 5)
        t.swiglu(f"{mlp}.shared_experts", hidden, width * config["n_shared_experts"])
        for expert in range(experts):
            packed = config["quantization_config"] is not None
            t.swiglu(f"{mlp}.experts.{expert}", hidden, width, packed)
    return dict(t)


def drafter_tensors(config=DRAFTER):
    t, hidden, head_dim = Tensors(1), config["hidden_size"], config["head_dim"]
    t.matrix("fc", hidden, hidden * len(config["dflash_config"]["target_layer_ids"]))
    t.norm("hidden_norm", hidden)
    t.norm("norm", hidden)
    for index in range(config["num_hidden_layers"]):
        attention = f"layers.{index}.self_attn"
        t.block_norms(f"layers.{index}", hidden)
        t.matrix(f"{attention}.q_proj", config["num_attention_heads"] * head_dim, hidden)
        t.matrix(f"{attention}.o_proj", hidden, config["num_attention_heads"] * head_dim)
        for name in "kv":
            t.matrix(f"{attention}.{name}_proj", config["num_key_value_heads"] * head_dim, hidden)
        for name in "qk":
            t.norm(f"{attention}.{name}_norm", head_dim)
        t.swiglu(f"layers.{index}.mlp", hidden, config["intermediate_size"])
    return dict(t)


def chain_tensors(config, chain):
    """A one-layer Llama whose greedy token after chain[i] is chain[i + 1]."""
    vocab, hidden, width = (config[f"{key}_size"] for key in ("vocab", "hidden", "intermediate"))
    kv_width = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    tensors = {
        "model.embed_tokens.weight": np.eye(vocab, hidden, dtype=np.float32),
        "lm_head.weight": np.zeros((vocab, hidden), np.float32),
    }
    tensors["lm_head.weight"][chain[1:], chain[:-1]] = 1
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{name}.weight"] = np.ones(hidden, np.float32)
    shapes = {f"self_attn.{n}": (kv_width if n in "kv" else hidden, hidden) for n in "qkvo"}
    shapes |= {"mlp.gate": (width, hidden), "mlp.up": (width, hidden), "mlp.down": (hidden, width)}
    for name, shape in shapes.items():
        tensors[f"model.layers.0.{name}_proj.weight"] = np.zeros(shape, np.float32)
    return tensors


def shard_name(index, count=3):
    return f"model-{index + 1:05}-of-{count:06}.safetensors"


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def write_checkpoint(folder, config, tensors, shards=3):
    write_config(folder, config)
    files = {name: shard_name(i * shards // len(tensors), shards) for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def write_like_kimi(folder, config, tensors):
    """With K2.6's nested config, tensor prefix and vision tensors."""
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    tensors["vision_tower.patch_embed.weight"] = np.zeros((4, 4), BF16)
    tensors["mm_projector.proj.0.bias"] = np.zeros(4, BF16)
    nested = {"model_type": "kimi_k25", "text_config": config, "vision_config": {"patch_size": 14}}
    return write_checkpoint(folder, nested, tensors)


def write_tokenizer(folder, template=STAND_IN_TEMPLATE):
    """One token a byte, so ASCII codes are ids."""
    lines = [f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256)]
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {token_id: {"content": name} for name, token_id in SPECIAL_IDS.items()}
    config = {"added_tokens_decoder": added, "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template is not None:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def prompt(length, seed=0):
    return np.random.RandomState(seed).randint(0, 300, length).tolist()


def padded(prompts, width=None, fill=-7):
    width = width or max(map(len, prompts))
    ids = np.array([[*ids, *[fill] * (width - len(ids))] for ids in prompts], np.int32)
    return ids, np.array(list(map(len, prompts)), np.int32)


@cache
def _unpacked_target():

    tensors = target_tensors()
    packed = [name.removesuffix(".weight_packed") for name in tensors if name.endswith("_packed")]
    return tensors | {f"{name}.weight": matrix(tensors, name) for name in packed}


def reference_logits(token_ids, fp8=False):
    return kimi.forward(TARGET, _unpacked_target(), np.array(token_ids), fp8=fp8)[0]


def assert_greedy(prompt_ids, output_ids):
    """Every output token is the float64 reference's choice after the tokens before it."""
    logits = reference_logits([*prompt_ids, *output_ids])[len(prompt_ids) - 1 : -1]
    assert list(output_ids) == logits.argmax(-1).tolist()
