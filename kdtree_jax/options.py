"""Every option of a model and its engine, declared once.

`LLM`'s signature and help, `load`'s options and the commands' flags are all made from `Options`.
To add one, add a field here and a row to docs/usage.md.
"""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

from kdtree_jax.errors import (
    UserError,
    python_scalar,
    quote,
    require_bool,
    require_choice,
    require_int,
    require_positive,
)
from pallas_kernels.backends import BACKENDS, Backend
from pallas_kernels.tree_build.frontier import MAX_BUDGET

ModelName = str | os.PathLike[str]
DEMO = "demo"


class Kind(NamedTuple):
    """What values an option takes."""

    parse: Callable[[str], Any]  # reads a flag's text; `bool` makes a switch with a --no- form
    check: Callable[[str, Any], Any] = lambda _, value: value  # returns a plain Python value
    choices: tuple[str, ...] | None = None


class Declaration(NamedTuple):
    kind: Kind
    meaning: str
    shapes_weights: bool  # whether `load`, which makes no engine, takes it too


def budget(text: str) -> int | str:
    return text if text == "auto" else int(text)


def _check_budget(name: str, value: Any) -> int | str:
    return value if value == "auto" else require_int(name, value, 0, MAX_BUDGET)


def _at_least(low: int) -> Kind:
    return Kind(int, partial(require_int, low=low))


def _one_of(*choices: str) -> Kind:
    return Kind(str, partial(require_choice, choices=choices), choices)


def _check_size(name: str, value: Any) -> float:
    value = python_scalar(value)
    if isinstance(value, bool) or not (isinstance(value, int | float) and 0 <= value <= 1e6):
        raise UserError(f"{name} must be a number of GiB from 0 to a million, got {quote(value)}")
    return float(value)


_NAME = Kind(str)
_SWITCH = Kind(bool, require_bool)


def _of_weights(default: Any, kind: Kind, meaning: str) -> Any:
    return field(default=default, metadata={Declaration: Declaration(kind, meaning, True)})


def _of_engine(default: Any, kind: Kind, meaning: str) -> Any:
    return field(default=default, metadata={Declaration: Declaration(kind, meaning, False)})


@dataclass(frozen=True)
class Options:
    """The order above `KW_ONLY` is public: users pass those to `LLM` by position."""

    model: ModelName = _of_weights(
        DEMO, _NAME, "demo, a folder (Hugging Face or converted), a hub id or preset:kimi-k2.6"
    )
    draft_model: ModelName | None = _of_weights(
        None,
        _NAME,
        "a DFlash, DSpark or DFlash2 drafter, named as the model is, or ngram, which needs no "
        "weights; by default the demo has its own, and any other model gets ngram",
    )
    tree_budget: int | str = _of_engine(
        "auto",
        Kind(budget, _check_budget),
        f"tree nodes besides the root, from 0 (plain decoding) to {MAX_BUDGET}; auto times a few "
        "budgets as it runs, and uses the one that gives the most tokens a second",
    )
    draft_topk: int | None = _of_engine(
        None, _at_least(1), "candidates for each draft position; by default the budget, up to 64"
    )
    dtype: str = _of_weights(
        "auto",
        _one_of("auto", "bfloat16", "float32"),
        "bfloat16, float32, or auto for float32 on a CPU and bfloat16 on a GPU",
    )
    tensor_parallel_size: int | None = _of_weights(
        None, _at_least(1), "devices to split over; by default as many as the shapes allow"
    )
    max_model_len: int | None = _of_engine(
        None,
        _at_least(2),
        "the most tokens in a prompt and its output; by default the config's limit, or what fits",
    )
    max_num_seqs: int = _of_engine(32, _at_least(1), "the most requests that run at once")
    kernel_backend: Backend = _of_weights(
        "auto", _one_of(*BACKENDS), "mosaic, xla, or auto for Mosaic wherever it can run"
    )
    load_format: str = _of_weights(
        "auto", _one_of("auto", "dummy"), "auto, or dummy for random weights"
    )
    _: KW_ONLY
    draft_causal: bool | None = _of_weights(
        None,
        _SWITCH,
        "whether the drafter's sliding layers are causal inside the block; by default what its "
        "config implies. It changes only the acceptance length",
    )
    draft_rope_amplitude: float | None = _of_weights(
        None,
        Kind(float, require_positive),
        "the amplitude of the drafter's cos and sin; by default what its config implies. "
        "It changes only the acceptance length",
    )
    revision: str | None = _of_weights(
        None, _NAME, "a branch, tag or commit of the model's hub id; by default its main branch"
    )
    draft_revision: str | None = _of_weights(None, _NAME, "the same for the drafter")
    enable_prefix_caching: bool = _of_engine(
        True, _SWITCH, "reuse the cached pages of any prefix that was seen before"
    )
    max_cache_tokens: int | None = _of_engine(
        None,
        _at_least(2),
        "the page pool's size; by default what fits, up to a full context for each slot",
    )
    kv_offloading_size: float = _of_engine(
        0,
        Kind(float, _check_size),
        "GiB of pinned memory on each host, which keeps the pages that the devices evict",
    )
    capture_collectives: bool = _of_engine(
        False, _SWITCH, "on GPUs, put the collectives inside the CUDA graphs"
    )
    context_parallel: bool = _of_weights(
        False,
        _SWITCH,
        "split an MLA target's cache over the devices, where each would keep a copy; "
        "several times as many tokens fit, for two more collectives a layer",
    )
    kv_cache_dtype: str = _of_weights(
        "auto",
        _one_of("auto", "fp8"),
        "auto for the model's dtype, or fp8 for an MLA target's cache; "
        "fp8 fits about 1.7 times as many tokens, and changes the outputs",
    )
    language_model_only: bool = _of_weights(
        False, _SWITCH, "leave out Kimi's vision tower, and give its memory to the cache"
    )
    chat_template: str | os.PathLike[str] | None = _of_engine(
        None, _NAME, "a Jinja file, or a template's own text, to use instead of the model's"
    )

    def __post_init__(self) -> None:
        for name, declared in DECLARATIONS.items():
            value = getattr(self, name)
            if value is not None or getattr(Options, name) is not None:
                object.__setattr__(self, name, declared.kind.check(name, value))


DECLARATIONS: dict[str, Declaration] = {
    each.name: each.metadata[Declaration] for each in fields(Options)
}
