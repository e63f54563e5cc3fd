"""A batch entry's fields that are meant as settings, but are not ours.

Unknown fields pass through to the result. For a setting, that would look like obeying it.
"""

import difflib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from kdtree_jax.errors import UserError, quote

# From vLLM, SGLang, transformers, TGI, llama.cpp and OpenAI, with the values that do nothing.
_NEUTRAL: dict[str, Sequence[Any]] = {
    **dict.fromkeys(["best_of", "num_beams", "num_beam_groups", "length_penalty"], (1,)),
    **dict.fromkeys(["typical_p", "tfs_z", "encoder_repetition_penalty", "guidance_scale"], (1,)),
    **dict.fromkeys(["top_a", "top_n_sigma", "epsilon_cutoff", "eta_cutoff", "mirostat"], (0,)),
    **dict.fromkeys(["no_repeat_ngram_size", "diversity_penalty", "penalty_alpha"], (0,)),
    **dict.fromkeys(["dry_multiplier", "xtc_probability", "dynatemp_range"], (0,)),
    **dict.fromkeys(["echo", "stream", "use_beam_search", "return_full_text"], (False,)),
    **dict.fromkeys(["add_special_tokens", "return_hidden_states", "token_healing"], (False,)),
    **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens"], (False, True)),
    **dict.fromkeys(["detokenize", "add_generation_prompt"], (True,)),
    "truncation_side": ("left",),
    **dict.fromkeys(["bad_words", "bad_words_ids", "force_words_ids", "allowed_token_ids"], ()),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "forced_eos_token_id"], ()),
    **dict.fromkeys(["logits_processors", "custom_logit_processor", "stop_regex"], ()),
    **dict.fromkeys(["guided_grammar", "guided_whitespace_pattern", "ebnf", "structural_tag"], ()),
    **dict.fromkeys(["lora_request", "lora_path", "chat_template", "prompt_embeds"], ()),
    **dict.fromkeys(["multi_modal_data", "image_data", "input_embeds"], ()),
}
# Settings that we have under another name.
_MEANT = {
    **dict.fromkeys(["max_new_tokens", "max_output_tokens", "max_length"], "max_tokens"),
    **dict.fromkeys(["n_predict", "num_predict", "max_gen_toks"], "max_tokens"),
    **dict.fromkeys(["min_new_tokens", "min_length"], "min_tokens"),
    **dict.fromkeys(["stop_sequences", "stop_strings", "stop_words"], "stop"),
    **dict.fromkeys(["temp", "do_sample"], "temperature"),
    **dict.fromkeys(["sampling_seed", "random_seed"], "seed"),
    **dict.fromkeys(["return_logprob", "top_logprobs_num", "n_probs"], "logprobs"),
    **dict.fromkeys(["system", "system_prompt"], "a system turn in messages"),
    **dict.fromkeys(["enable_thinking", "reasoning_effort", "no_thinking"], "chat_template_kwargs"),
    **dict.fromkeys(["allow_special", "ignore_chat_template"], "the flag of that name"),
    **dict.fromkeys(["sampling_params", "generation_config"], "its settings at the top level"),
    "guided_decoding": "choice, regex or json_schema",
    "repeat_penalty": "repetition_penalty",
    "eos_token_id": "stop_token_ids",
    "sequence_bias": "logit_bias",
}
# These hold settings in some engines, and data in some data sets. Their contents decide.
_CONTAINERS = (
    *("parameters", "params", "options", "settings", "sampling", "extra_body"),
    *("generation_kwargs", "gen_kwargs", "generation_params", "kwargs"),
)
_ORDINARY_WORDS = {"speed", "top"}  # a letter away from a setting, but fields in their own right
_KEEP_IT = "or rename it to pass it to the result"


def is_other_engines(key: str) -> bool:
    return key in _NEUTRAL


def refuse_unless_neutral(key: str, value: Any) -> None:
    if (neutral := _NEUTRAL.get(_snake_case(key))) is None:
        return
    if (value := _typed(value)) not in (None, "", [], {}, *neutral):
        only = f"only {neutral[0]!r} is supported" if neutral else "that is not supported"
        raise UserError(f"{key} is {quote(value)}, and {only}; remove it, {_KEEP_IT}")


def refuse_near_misses(unknown: Mapping[str, Any], ours: tuple[str, ...]) -> None:
    for key, value in unknown.items():
        if meant := _meant(key, value, ours):
            raise UserError(f"unknown key {quote(key)}; use {meant}, {_KEEP_IT}")


def _meant(key: str, value: Any, ours: tuple[str, ...]) -> str | None:
    name = _snake_case(key)
    if name in _ORDINARY_WORDS or name in _NEUTRAL:
        return None
    # A data set may hold a model's `thinking` or a `grammar` score, so these go by their values.
    if name == "thinking" and isinstance(_typed(value), bool | dict):
        return "chat_template_kwargs"
    if name == "grammar" and (isinstance(value, dict) or "::=" in str(value)):
        return "regex or json_schema"
    if name in _CONTAINERS and isinstance(inner := _typed(value), dict):
        is_setting = (each in ours or each in _MEANT or each in _NEUTRAL for each in inner)
        return "its settings at the top level" if any(is_setting) else None
    return _spelled_like(key, ours)


@lru_cache  # every entry of a file has much the same keys
def _spelled_like(key: str, ours: tuple[str, ...]) -> str | None:
    exact = {_letters(other): meant for other, meant in _MEANT.items()}
    spellings = {_letters(each): each for each in ours}
    close = difflib.get_close_matches(_letters(key), spellings, n=1, cutoff=0.82)
    return exact.get(_letters(key)) or (spellings[close[0]] if close else None)


def _typed(value: Any) -> Any:
    """A table's unknown columns stay text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value.lower())
    return value


def _snake_case(name: str) -> str:
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
