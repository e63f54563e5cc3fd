"""Reads Hugging Face safetensors checkpoints."""

import math
import warnings
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from kdtree_jax.errors import UserError
from kdtree_jax.layers.parameter import Parameter, named_parameters, stored_shape
from kdtree_jax.layers.vision import VISION_PREFIXES
from kdtree_jax.loading.locate import Source
from kdtree_jax.loading.safetensors_file import DTYPES, Stored, read_header, read_into, same_values
from kdtree_jax.loading.stored import (
    EMBEDDING,
    HEAD,
    Loadable,
    NamedArrays,
    check_stored,
    ties_head,
    with_own_head,
)
from kdtree_jax.loading.tensor_names import Place, bare, match_names
from kdtree_jax.loading.weight_files import tensor_files

_READ_THREADS = 16
_READ_BYTES = 2**25
_PUBLISHED_DTYPES = {"int4_words": "int32", "bias": "float32", "token_offsets": "int64"}


def expected_tensors(model: Loadable) -> dict[str, jax.ShapeDtypeStruct]:
    """Every tensor of a checkpoint for `model`, with the dtype that Moonshot publishes it in."""
    expected = {}
    for name, weight in named_parameters(model).items():
        published = _PUBLISHED_DTYPES.get(weight.role, "bfloat16")
        if name.startswith(VISION_PREFIXES):  # only a router's bias is wider
            published = "bfloat16"
        struct = jax.ShapeDtypeStruct(tensor_shape(weight), published)
        for tensor in tensor_names(model, name, weight):
            expected[tensor] = struct
            if weight.role == "int4_words":
                expected[tensor.removesuffix("packed") + "shape"] = _SHAPE_RECORD
    return expected


_SHAPE_RECORD = jax.ShapeDtypeStruct((2,), "int32")


class HuggingFaceReader:
    """Checks every name against the index before it downloads a shard, and then every header."""

    def __init__(self, source: Source, model: Loadable) -> None:
        self._source = source
        self._files = tensor_files(source)
        self._headers: dict[str, dict[str, Stored]] = {}
        self.model = model
        places = self._open_shards()
        if ties_head(model) and HEAD not in named_parameters(model) and self._has_trained_head():
            warnings.warn(
                f"{source.name} has an lm_head that differs from its embedding, so that head is "
                "used; set tie_word_embeddings to false in config.json",
                stacklevel=1,
            )
            self.model = with_own_head(model)
            places = self._open_shards()
        self._weights = named_parameters(self.model)
        self._stored = {
            name: self._checked(weight, [places[t] for t in tensor_names(model, name, weight)])
            for name, weight in self._weights.items()
        }

    def arrays(self, only: Container[str] | None = None) -> NamedArrays:
        with ThreadPoolExecutor(_READ_THREADS) as pool:
            for name, tensors in self._stored.items():
                if only is not None and name not in only:
                    continue
                array = np.empty(stored_shape(self._weights[name]), DTYPES[tensors[0].dtype])
                buffers = array.view(np.uint8).reshape(len(tensors), -1)
                reads = [
                    pool.submit(read_into, buffer[at : at + _READ_BYTES], t.path, t.offset + at)
                    for buffer, t in zip(buffers, tensors, strict=True)
                    for at in range(0, len(buffer), _READ_BYTES)
                ]
                for read in reads:
                    read.result()
                yield name, array

    def _open_shards(self) -> dict[str, Place]:
        """Finds each tensor that the model needs, and reads the headers of those shards."""
        needed = [t for t in expected_tensors(self.model) if not t.endswith(".weight_shape")]
        places = match_names(self._source.name, self.model, needed, self._files)
        self._read_headers({self._files[place.name] for place in places.values()})
        return places

    def _read_headers(self, shards: set[str]) -> None:
        new = sorted(shards - self._headers.keys())
        self._source.fetch(new)
        with ThreadPoolExecutor(_READ_THREADS) as pool:
            headers = pool.map(read_header, [self._source.folder / shard for shard in new])
            self._headers.update(zip(new, headers, strict=True))

    def _has_trained_head(self) -> bool:
        """Merging and fine-tuning can part a head from its embedding and leave the config tied."""
        self._read_headers({shard for name, shard in self._files.items() if bare(name) == HEAD})
        # Savers differ in whether the index of a tied model lists its head, so ask the shards.
        tables = {}
        for shard, header in self._headers.items():
            for name, stored in header.items():
                if bare(name) in (HEAD, EMBEDDING) and self._files.setdefault(name, shard) == shard:
                    tables[bare(name)] = stored
        return len(tables) == 2 and not same_values(tables[HEAD], tables[EMBEDDING])

    def _checked(self, weight: Parameter, places: list[Place]) -> list[Stored]:
        """One tensor, or one for each expert."""
        tensors: list[Stored] = []
        shape = tensor_shape(weight)
        for place in places:
            shard = self._files[place.name]
            where = f"{place.name} in {self._source.folder / shard}"
            if (stored := self._headers[shard].get(place.name)) is None:
                raise UserError(f"the index lists {where}, which lacks it; the shard is stale")
            if stored.dtype not in DTYPES or (tensors and stored.dtype != tensors[0].dtype):
                kind = "FP8" if stored.dtype.startswith("F8") else "an unsupported or mixed dtype"
                raise UserError(f"{where} is {stored.dtype}, and {kind} cannot be loaded")
            dtype = DTYPES[stored.dtype]
            if place.expert is None:
                check_stored(where, stored.shape, dtype, weight, shape)
            else:
                fused_shape = len(places), place.parts * shape[0], shape[1]
                check_stored(where, stored.shape, dtype, weight, fused_shape)
                matrices_before = place.expert * place.parts + place.part
                offset = stored.offset + matrices_before * math.prod(shape) * dtype.itemsize
                stored = stored._replace(shape=shape, offset=offset)
            tensors.append(stored)
        return tensors


def is_stacked(weight: Parameter) -> bool:
    """Whether a checkpoint has a tensor for each index of its first axis, such as `experts.3.`."""
    return weight.axes[0] in ("experts", "blocks")


def tensor_shape(weight: Parameter) -> tuple[int, ...]:
    return weight.shape[1:] if is_stacked(weight) else stored_shape(weight)


def tensor_names(model: Loadable, name: str, weight: Parameter) -> Iterator[str]:
    tensor = model.tensor_name(name)
    if is_stacked(weight):
        stack = f".{weight.axes[0]}."
        yield from (tensor.replace(stack, f"{stack}{index}.") for index in range(weight.shape[0]))
    else:
        yield tensor
