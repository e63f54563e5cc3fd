"""New values for a loaded model's weights, checked before any of them is used."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import fields
from itertools import chain
from os import PathLike
from typing import Any, NamedTuple

import jax
import numpy as np

from kdtree_jax.errors import UserError, quote
from kdtree_jax.layers.parameter import Parameter, named_parameters
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.layers.vision import VISION_PREFIXES
from kdtree_jax.loading.float_experts import has_int4_experts, packed_names, with_float_experts
from kdtree_jax.loading.huggingface import is_stacked, tensor_names, tensor_shape
from kdtree_jax.loading.locate import Source, locate
from kdtree_jax.loading.orbax import is_orbax
from kdtree_jax.loading.stored import EMBEDDING, HEAD, HasHead, check_stored, ties_head
from kdtree_jax.loading.tensor_names import Place, bare, by_bare_name, find_place
from kdtree_jax.loading.transfer import keeps_scales_exact, open_checkpoint, with_progress
from kdtree_jax.loading.vision import lacks_tower
from kdtree_jax.loading.weight_files import tensor_files
from kdtree_jax.options import ModelName
from kdtree_jax.targets import read_target_config

WeightSource = ModelName | Mapping[str, Any]
# Saving a model again may change these, and none of them changes its logits.
_HARMLESS = (
    "stop_token_ids",
    "max_positions",
    "tensor_prefix",
    "prediction_layers",
    "tied_embeddings",
)


class Part(NamedTuple):
    """A weight, or one expert's or vision block's part of a weight that stacks them all."""

    name: str
    expert: int | None = None


def open_new_weights(source: WeightSource, model: Any) -> "FromFolder | FromMapping":
    """`model` is the loaded one as it was declared."""
    if isinstance(source, Mapping):
        return FromMapping(source, model)
    if not isinstance(source, str | PathLike):
        raise UserError(f"new weights must be a folder or a dict of arrays, got {quote(source)}")
    return FromFolder(source, model)


def refuse_rounding(
    update: "FromFolder | FromMapping", model: Any, held: Mapping[str, np.dtype]
) -> None:
    """Refuses values that a new load would keep, and that the loaded dtypes would round.

    Loading picks the dtype of a router and of INT4 scales from the first checkpoint, and the
    programs are compiled for it. `held` has each loaded weight's.
    """
    weights = named_parameters(model)
    exact_scales = has_int4_experts(model) and keeps_scales_exact(model)

    def widest(weight: Parameter) -> np.dtype:
        return np.dtype("f4") if exact_scales and weight.role == "int4_scales" else weight.dtype

    at_risk = {name for name in weights.keys() & held if held[name] != widest(weights[name])}
    for part, value in update.arrays(only=at_risk):
        dtype = held[part.name]
        if value.dtype != dtype and (value.astype(dtype) != value.astype(np.float32)).any():
            raise UserError(
                f"{part.name} has values that {dtype} cannot hold, and it was loaded as that; "
                f"cast it to {dtype} to accept the rounding, or make a new LLM, which keeps them"
            )


class FromFolder:
    def __init__(self, name: ModelName, model: Any) -> None:
        is_target = isinstance(model, HasHead)
        source = locate(name, demo_part="target" if is_target else "drafter")
        stored = model
        if is_target:
            if read_target_config(source.config()).vision is None or lacks_tower(source, model):
                model = model.without_vision()  # the loaded tower stays
            stored = _as_stored(source, model)
        self._reader = open_checkpoint(source, stored)
        if self._reader.model is not stored:
            raise UserError(f"{source.name} has a head of its own, but the loaded one is tied")
        self._loaded_names = named_parameters(model).keys()
        self.parts = set(_all_parts(model))

    def arrays(self, only: Container[str] | None = None) -> Iterator[tuple[Part, Any]]:
        arrays = self._reader.arrays(only)
        if only is None:
            arrays = with_progress(arrays, self._reader.model, "Updating")
        for name, array in arrays:
            if name in self._loaded_names:
                yield Part(name), array
            else:  # float experts, which are quantised one at a time
                yield from ((Part(name, expert), matrix) for expert, matrix in enumerate(array))


class FromMapping:
    """It reads each value again when it needs it, so the mapping may load them lazily."""

    def __init__(self, tensors: Mapping[str, Any], model: Any) -> None:
        if not tensors or not all(isinstance(name, str) for name in tensors):
            raise UserError("new weights must map one or more tensor names to arrays")
        self._tensors = tensors
        loaded = named_parameters(model)
        forms = [model, with_float_experts(model)] if has_int4_experts(model) else [model]
        self._weights = {name: w for form in forms for name, w in named_parameters(form).items()}
        by_bare = by_bare_name("the mapping", model, tensors)
        if ties_head(model) and HEAD not in self._weights and HEAD in by_bare:
            self._check_head_is_tied(by_bare.pop(HEAD), by_bare.get(EMBEDDING))
        # Each given tensor's parts. One that fuses the experts has many.
        self._places: dict[str, list[tuple[Part, Place]]] = {}
        for part, tensor in dict(chain(*map(_tensor_names, forms))).items():
            if place := find_place(tensor, by_bare):
                self._places.setdefault(place.name, []).append((part, place))
        for name in by_bare.values():
            if name not in self._places and not name.endswith(".weight_shape"):
                raise UserError(f"the model has no weight {quote(name)}{_hint(name)}")
        for name, places in self._places.items():
            self._check(name, *places[0])
        self.parts: set[Part] = set()
        for name, places in self._places.items():
            for part, _ in places:
                self._claim(name, part, is_float_expert=part.name not in loaded)

    def arrays(self, only: Container[str] | None = None) -> Iterator[tuple[Part, Any]]:
        for name, places in self._places.items():
            if only is not None and not any(part.name in only for part, _ in places):
                continue
            array = _as_array(name, self._tensors[name])
            for part, place in places:
                if place.expert is None:
                    yield part, array
                else:
                    rows = array.shape[1] // place.parts
                    yield part, array[place.expert, place.part * rows : (place.part + 1) * rows]

    def _claim(self, name: str, part: Part, *, is_float_expert: bool) -> None:
        """Adds the loaded parts that a tensor replaces."""
        names = packed_names(part.name) if is_float_expert else [part.name]
        parts = {Part(each, part.expert) for each in names}
        if not self.parts.isdisjoint(parts):
            raise UserError(
                f"{name} comes with weight_packed or weight_scale for the same expert; "
                "give either the float weight or those two"
            )
        self.parts |= parts

    def _check(self, name: str, part: Part, place: Place) -> None:
        weight = self._weights[part.name]
        array = _as_array(name, self._tensors[name])
        shape = tensor_shape(weight)
        if place.expert is not None:
            shape = weight.shape[0], place.parts * shape[0], shape[1]
        check_stored(name, array.shape, array.dtype, weight, shape)

    def _check_head_is_tied(self, head: str, embedding: str | None) -> None:
        """A tied model's state dict lists one array under both names."""
        tables = (_as_array(name, self._tensors[name]) for name in (head, embedding) if name)
        if embedding is None or not np.array_equal(*tables):
            raise UserError(
                f"{head} is tied to the embedding here, so it must come with it and equal it"
            )


def _hint(name: str) -> str:
    if bare(name).startswith(VISION_PREFIXES):
        return "; the vision tower takes Moonshot's names, and language_model_only skips it"
    return ""


def _tensor_names(model: Any) -> Iterator[tuple[Part, str]]:
    weights = named_parameters(model).items()
    names = (each for name, weight in weights for each in tensor_names(model, name, weight))
    return zip(_all_parts(model), names, strict=True)


def _all_parts(model: Any) -> Iterator[Part]:
    for name, weight in named_parameters(model).items():
        experts: Any = range(weight.shape[0]) if is_stacked(weight) else [None]
        yield from (Part(name, expert) for expert in experts)


def _as_array(name: str, value: Any) -> Any:
    """A view of numpy's, JAX's or PyTorch's array, wherever it lies."""
    if hasattr(value, "detach"):
        return jax.dlpack.from_dlpack(value.detach().contiguous())
    if not isinstance(value, np.ndarray | jax.Array):
        raise UserError(f"{name} must be an array, got {type(value).__name__}")
    return value


def _as_stored(source: Source, target: Any) -> Any:
    """The target, or its form with float experts if the folder has those for INT4 ones."""
    if not has_int4_experts(target):
        _check_same_config(source, target.config)
        return target
    with_floats = with_float_experts(target)
    if not has_int4_experts(read_target_config(source.config()).build(Runtime())):
        _check_same_config(source, with_floats.config)
        return with_floats
    _check_same_config(source, target.config)
    # A trainer may save float experts, and copy the config that it started from.
    is_packed = is_orbax(source) or any(name.endswith("_packed") for name in tensor_files(source))
    return target if is_packed else with_floats


def _check_same_config(source: Source, loaded: Any) -> None:
    """The programs are compiled for the loaded config, so another would be silently ignored."""
    new = read_target_config(source.config())
    if loaded.vision is None:  # then the folder's tower is not read
        new = new.build(Runtime()).without_vision().config
    for name in (field.name for field in fields(loaded) if field.name not in _HARMLESS):
        if getattr(new, name, None) != getattr(loaded, name):
            raise UserError(
                f"{source.name}'s config differs from the loaded model's in {name}; "
                "that needs a new LLM"
            )
