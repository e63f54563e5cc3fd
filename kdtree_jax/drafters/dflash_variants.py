"""Recognises the formats of DFlash and its relatives, and the variants that are not implemented.

One that computes something else altogether is refused. One that differs in a detail loads with a
warning: the target checks every draft, so a drafter that is computed wrongly costs only speed.
"""

import json
import re
import warnings
from collections.abc import Callable

from kdtree_jax.fields import Fields

_SPECULATORS_KEYS = "speculators_model_type", "speculators_config", "transformer_layer_config"
_SPECULATORS_TYPES = "dflash", "dspark", "dflash2"
_RELATIVES_KEYS = "markov_rank", "conv_kernel_size", "selector_rank"
# DSpark's authors name a class for each backbone, and only Qwen3's is DFlash's.
_OTHER_ARCHITECTURE = re.compile(r"(?i:.*eagle)|(?!Qwen3)\w+DSpark")
# Keys that other engines act on and this one does not, each with the value that changes nothing.
_IGNORED = {
    "projector_type": "dflash",
    "use_gemma_norm": False,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "sample_from_anchor": False,
    "use_aux_hidden_state": True,
    "use_qk_norm": True,
    "pure_draft_prefix_len": 0,
}
# The keys of `dflash_config` that are read or refused, and those that only training uses.
_UNDERSTOOD = {
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers"),
    *("causal", "use_swa", "swa_window_size", "attention_mode"),
    *("is_neox_style", "attention_value_scale", "logit_scale", "shift_label"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
    *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
    *("mask_token", "num_anchors", "loss_decay_gamma"),
}
_MASK_FILE = "mask_embedding.pt"
_COST = "the output stays exact, but fewer drafts may be accepted"


def holder_of(key: str, config: Fields) -> Fields:
    """A key may be under `dflash_config`, which wins, or at the top level."""
    dflash = config.section("dflash_config", {})
    return config if key in config and key not in dflash else dflash


def is_set(key: str, config: Fields) -> bool:
    """Some exporters write every key, with 0 for a part that the drafter lacks."""
    return bool(holder_of(key, config).values.get(key))


def is_speculators(config: Fields) -> bool:
    return any(key in config for key in _SPECULATORS_KEYS)


def backbone_of(config: Fields) -> Fields:
    return config.section("transformer_layer_config") if is_speculators(config) else config


def architectures(config: Fields) -> str:
    return " ".join(config.strings("architectures", ()))


def names_dspark(config: Fields) -> bool:
    return "DSpark" in architectures(config)


def is_z_lab_format(config: Fields) -> bool:
    """That of DFlash's authors, which has neither `sample_from_anchor` nor `draft_vocab_size`."""
    return not (is_speculators(config) or names_dspark(config) or is_set("markov_rank", config))


def describes_a_drafter(config: Fields) -> bool:
    """True for DFlash and its relatives, also those that `refuse_other_variants` names."""
    keys = "dflash_config", *_SPECULATORS_KEYS, *_RELATIVES_KEYS
    named = "DFlash" in architectures(config) or names_dspark(config)
    return named or any(key in config for key in keys)


def refuse_other_variants(config: Fields) -> None:
    others = "which is not supported; use a DFlash, DSpark or DFlash2 drafter"
    key = "speculators_model_type"
    if is_speculators(config) and (kind := config.string(key)) not in _SPECULATORS_TYPES:
        raise config.error(key, f"is {kind}, {others}")
    for name in filter(_OTHER_ARCHITECTURE.match, config.strings("architectures", ())):
        raise config.error("architectures", f"names {name}, {others}")
    if not describes_a_drafter(config):
        raise config.error("architectures", "must name DFlashDraftModel for a draft model")
    dflash = config.section("dflash_config", {})
    if dflash.string("attention_mode", "gqa") == "mla":
        raise dflash.error("attention_mode", "is mla, and MLA drafters are not supported")
    backbone = backbone_of(config)
    backbone.only("attention_bias", False)
    backbone.only("hidden_act", "silu")
    config.only("target_hidden_size", backbone.integer("hidden_size"))
    neutral = {"input_embedding_scale": 1, "output_multiplier": 1, "final_logit_softcapping": 0}
    for key, value in neutral.items():
        holder_of(key, config).only(key, value)


def warn_of_ignored_keys(config: Fields) -> None:
    """Names the known ones, and whatever else is set under `dflash_config`."""
    dflash = config.section("dflash_config", {})
    ignored = {
        key: value
        for key, value in dflash.values.items()
        if value and key not in _UNDERSTOOD and key not in _IGNORED
    }
    for key, neutral in _IGNORED.items():
        if (value := holder_of(key, config).values.get(key)) not in (None, neutral):
            ignored[key] = value
    if not is_z_lab_format(config):
        ignored.pop("sample_from_anchor", None)
    if ignored:
        listed = json.dumps(ignored)[1:-1]
        warnings.warn(f"{config.file}: the drafter runs without {listed}; {_COST}", stacklevel=1)


def warn_of_unread_files(checkpoint: str, has_file: Callable[[str], bool]) -> None:
    if has_file(_MASK_FILE):
        problem = f"{_MASK_FILE} is a pickle and is not read, so masks get the target's embedding"
        warnings.warn(f"{checkpoint}: {problem}; {_COST}", stacklevel=1)


def is_ignored_tensor(name: str, *, has_own_head: bool) -> bool:
    # Trainers freeze the target's tables, and some save their copies. `t2d` only repeats `d2t`.
    copies = "embed_tokens.weight", "t2d", *(() if has_own_head else ("lm_head.weight", "d2t"))
    # The confidence head never sees a candidate, so it cannot rank one. The others are the weights
    # of `projector_type` domino and of `attention_sink_bias`.
    unused = name.startswith(("confidence_head.", "prefix_gru.", "embed_proj."))
    return name in copies or unused or name.endswith(".attention_sink_bias")
