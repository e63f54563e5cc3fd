"""Recognises the variants of DFlash that are not implemented.

One that computes something else altogether is refused. One that differs in a detail loads with a
warning: the target checks every draft, so a drafter that is computed wrongly costs only speed.
"""

import json
import warnings
from collections.abc import Callable

from kdtree_jax.errors import UserError
from kdtree_jax.fields import Fields

# Relatives of DFlash whose tensors load, or nearly, but which compute something else.
_OTHER_FORMATS = {
    "speculators": ("speculators_model_type", "speculators_config", "transformer_layer_config"),
    "DFlash2": ("conv_kernel_size", "selector_rank"),
    "DSpark": ("markov_rank",),
}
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
    *("mask_token", "num_anchors", "loss_decay_gamma"),
}
_MASK_FILE = "mask_embedding.pt"
_COST = "the output stays exact, but fewer drafts may be accepted"


def holder_of(key: str, config: Fields) -> Fields:
    """A key may be under `dflash_config`, which wins, or at the top level."""
    dflash = config.section("dflash_config", {})
    return config if key in config and key not in dflash else dflash


def describes_a_drafter(config: Fields) -> bool:
    """True for DFlash and for its relatives, which `refuse_other_formats` names."""
    names = " ".join(config.strings("architectures", ()))
    keys = ("dflash_config", *(key for keys in _OTHER_FORMATS.values() for key in keys))
    return "DFlash" in names or "DSpark" in names or any(key in config for key in keys)


def refuse_other_formats(config: Fields) -> None:
    architectures = " ".join(config.strings("architectures", ()))
    for name, keys in _OTHER_FORMATS.items():
        # Some exporters write every key, with 0 for a part that the drafter lacks.
        if name in architectures or any(holder_of(key, config).values.get(key) for key in keys):
            raise UserError(
                f"{config.file} describes a {name} drafter, which is not supported; "
                "use a DFlashDraftModel checkpoint"
            )
    dflash = config.section("dflash_config", {})
    if dflash.string("attention_mode", "gqa") == "mla":
        raise dflash.error("attention_mode", "is mla, and MLA drafters are not supported")
    if not describes_a_drafter(config):
        raise config.error("architectures", "must name DFlashDraftModel for a draft model")
    config.only("attention_bias", False)
    config.only("hidden_act", "silu")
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
    if ignored:
        listed = json.dumps(ignored)[1:-1]
        warnings.warn(f"{config.file}: the drafter runs without {listed}; {_COST}", stacklevel=1)


def warn_of_unread_files(checkpoint: str, has_file: Callable[[str], bool]) -> None:
    if has_file(_MASK_FILE):
        problem = f"{_MASK_FILE} is a pickle and is not read, so masks get the target's embedding"
        warnings.warn(f"{checkpoint}: {problem}; {_COST}", stacklevel=1)


def is_ignored_tensor(name: str) -> bool:
    """The weights of `projector_type` domino and of `attention_sink_bias`."""
    return name.startswith(("prefix_gru.", "embed_proj.")) or name.endswith(".attention_sink_bias")
