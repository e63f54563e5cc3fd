"""Matches a checkpoint's tensor names to a model's, whichever tool saved it."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kdtree_jax.errors import UserError
from kdtree_jax.loading.stored import EMBEDDING, HEAD, Loadable, ties_head

# Modules that only hold another: transformers' own, DDP's, PEFT's and TRL's.
_PREFIXES = re.compile(r"^(?:(?:model|language_model|module|base_model|pretrained_model)\.)+")
# torch.compile, FSDP, activation checkpointing and PEFT wrap modules at any depth.
_WRAPPERS = re.compile(r"\b(?:_orig_mod|_(?:fsdp|checkpoint)_wrapped_module|base_layer)\.")
# DFlash2's are published without `.weight`, and its authors' class saves them with it.
_CODEBOOK_SUFFIX = re.compile(r"(?<=_codebook)\.weight$")
# Buffers, Transformer Engine's state and the value head of an RL run. None shapes the logits.
_UNUSED = re.compile(r"\.inv_freq$|\._extra_state$|^v_head\.")
_ADAPTER = re.compile(r"\.(?:lora_\w+|modules_to_save)\b")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


class Place(NamedTuple):
    """A stored tensor, or one expert's matrix inside a tensor that fuses all the experts."""

    name: str
    expert: int | None = None
    part: int = 0  # which of the `parts` matrices that each expert has there
    parts: int = 1


def bare(name: str) -> str:
    """A tensor's name without the modules around the model, which is how weights are named."""
    return _CODEBOOK_SUFFIX.sub("", _PREFIXES.sub("", _WRAPPERS.sub("", name)))


def match_names(
    checkpoint: str, model: Loadable, needed: Sequence[str], stored: Iterable[str]
) -> dict[str, Place]:
    """Where each needed tensor lies. Refuses a checkpoint that lacks one or has others."""
    by_bare = by_bare_name(checkpoint, model, stored)
    if ties_head(model):  # a saver keeps either one of two tied tensors
        for name, other in ((HEAD, EMBEDDING), (EMBEDDING, HEAD)):
            if other in by_bare:
                by_bare.setdefault(name, by_bare[other])
    places = {name: place for name in needed if (place := find_place(name, by_bare))}
    if missing := [name for name in needed if name not in places]:
        raise UserError(f"{checkpoint} lacks {_some(missing)}{_hint(missing[0], by_bare)}")

    used = {place.name for place in places.values()}
    # weight_shape only repeats what the packed shape says.
    used |= {name.removesuffix("packed") + "shape" for name in used if name.endswith("_packed")}
    if ties_head(model):
        used.add(by_bare[HEAD])
    if extra := [name for name in by_bare.values() if name not in used]:
        raise UserError(f"{checkpoint} holds {_some(extra)}, for which config.json has no place")
    return places


def by_bare_name(checkpoint: str, model: Loadable, stored: Iterable[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for name in stored:
        short = bare(name)
        if _UNUSED.search(short) or model.ignores_tensor(short):
            continue
        if _ADAPTER.search(short):
            raise UserError(f"{checkpoint} holds an unmerged adapter ({name}); merge it first")
        if names.setdefault(short, name) != name:
            raise UserError(f"{checkpoint} holds one weight twice, as {names[short]} and {name}")
    return names


def find_place(tensor: str, by_bare: dict[str, str]) -> Place | None:
    name = bare(tensor)
    if name in by_bare:
        return Place(by_bare[name])
    if not (expert := _EXPERT.fullmatch(name)):
        return None
    # transformers 5 holds the experts fused, and some trainers save them so.
    module, index, projection = expert.groups()
    if projection == "down":
        fused = by_bare.get(f"{module}.down_proj")
        return None if fused is None else Place(fused, int(index))
    fused = by_bare.get(f"{module}.gate_up_proj")
    return None if fused is None else Place(fused, int(index), int(projection == "up"), parts=2)


def _hint(missing: str, by_bare: dict[str, str]) -> str:
    if bare(missing) == HEAD:
        return "; if the head is the embedding, set tie_word_embeddings in config.json"
    module = bare(missing).rpartition(".")[0]
    kinds = f"{module}.weight", f"{module}.qweight"
    if others := [name for short, name in by_bare.items() if short.startswith(kinds)]:
        return f"; it has {others[0]}, so check quantization_config"
    return ""


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")
