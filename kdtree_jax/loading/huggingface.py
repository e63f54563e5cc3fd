"""Reads Hugging Face safetensors checkpoints."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

import jax
import numpy as np

from kdtree_jax.errors import UserError
from kdtree_jax.fields import Fields
from kdtree_jax.layers.parameter import Parameter, named_parameters
from kdtree_jax.loading.locate import Source
from kdtree_jax.loading.safetensors_file import DTYPES, Stored, read_header, read_into
from kdtree_jax.loading.stored import Loadable, NamedArrays, check_stored

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_READ_THREADS = 16
_READ_BYTES = 2**25


def expected_tensors(model: Loadable) -> dict[str, jax.ShapeDtypeStruct]:
    """Every tensor of a checkpoint for `model`, with the dtype that Moonshot publishes it in."""
    expected = {}
    for name, weight in named_parameters(model).items():
        published = {"int4_words": "int32", "bias": "float32"}.get(weight.role, "bfloat16")
        struct = jax.ShapeDtypeStruct(_tensor_shape(weight), published)
        for tensor in _tensor_names(model, name, weight):
            expected[tensor] = struct
            if weight.role == "int4_words":
                expected[tensor.removesuffix("packed") + "shape"] = _SHAPE_RECORD
    return expected


_SHAPE_RECORD = jax.ShapeDtypeStruct((2,), "int32")


class HuggingFaceReader:
    """Checks every name against the index before it downloads a shard, and then every header."""

    def __init__(self, source: Source, model: Loadable) -> None:
        self._model, self._weights = model, named_parameters(model)
        files = _tensor_files(source)
        # weight_shape only repeats what the packed shape says, so it is not needed.
        needed = [name for name in expected_tensors(model) if not name.endswith(".weight_shape")]
        _check_names(source, model, needed, files)

        shards = sorted({files[name] for name in needed})
        source.fetch(shards)
        with ThreadPoolExecutor(_READ_THREADS) as pool:
            found = pool.map(read_header, [source.folder / shard for shard in shards])
            headers = dict(zip(shards, found, strict=True))
        self._stored: dict[str, list[Stored]] = {}
        for name, weight in self._weights.items():
            self._stored[name] = tensors = []
            for tensor in _tensor_names(model, name, weight):
                where = f"{tensor} in {source.folder / files[tensor]}"
                if (stored := headers[files[tensor]].get(tensor)) is None:
                    raise UserError(f"the index lists {where}, which lacks it; the shard is stale")
                tensors.append(stored)
                if stored.dtype not in DTYPES or stored.dtype != tensors[0].dtype:
                    kind = (
                        "FP8" if stored.dtype.startswith("F8") else "an unsupported or mixed dtype"
                    )
                    raise UserError(f"{where} is {stored.dtype}, and {kind} cannot be loaded")
                check_stored(
                    where, stored.shape, DTYPES[stored.dtype], weight, _tensor_shape(weight)
                )

    def arrays(self) -> NamedArrays:
        with ThreadPoolExecutor(_READ_THREADS) as pool:
            for name, tensors in self._stored.items():
                array = np.empty(self._weights[name].shape, DTYPES[tensors[0].dtype])
                buffers = array.view(np.uint8).reshape(len(tensors), -1)
                reads = [
                    pool.submit(read_into, buffer[at : at + _READ_BYTES], t.path, t.offset + at)
                    for buffer, t in zip(buffers, tensors, strict=True)
                    for at in range(0, len(buffer), _READ_BYTES)
                ]
                for read in reads:
                    read.result()
                yield name, array


def _is_stacked(weight: Parameter) -> bool:
    return weight.axes[0] == "experts"


def _tensor_shape(weight: Parameter) -> tuple[int, ...]:
    return weight.shape[1:] if _is_stacked(weight) else weight.shape


def _tensor_names(model: Loadable, name: str, weight: Parameter) -> Iterator[str]:
    tensor = model.tensor_name(name)
    if _is_stacked(weight):
        yield from (tensor.replace(".experts.", f".experts.{e}.") for e in range(weight.shape[0]))
    else:
        yield tensor


def _tensor_files(source: Source) -> dict[str, str]:
    """Tensor name -> shard. The index decides, so stray shards in the folder do not matter."""
    source.fetch([INDEX_FILE])
    if not (source.folder / INDEX_FILE).exists():
        source.fetch([SINGLE_FILE])
        if not (source.folder / SINGLE_FILE).exists():
            raise UserError(
                f"{source.folder} has no weights: neither {INDEX_FILE} nor {SINGLE_FILE}"
            )
        return dict.fromkeys(read_header(source.folder / SINGLE_FILE), SINGLE_FILE)
    weight_map = Fields.read(source.folder / INDEX_FILE).section("weight_map")
    files = {name: weight_map.string(name) for name in weight_map.values}
    for shard, name in {shard: name for name, shard in files.items()}.items():
        if (path := PurePosixPath(shard)).is_absolute() or ".." in path.parts:
            raise weight_map.error(name, f"points outside the checkpoint, to {shard}")
    return files


def _check_names(source: Source, model: Loadable, needed: list[str], files: dict[str, str]) -> None:
    if missing := [name for name in needed if name not in files]:
        stem = missing[0].rpartition(".")[0]
        hint = ""
        if others := [name for name in files if name.startswith(f"{stem}.weight")]:
            hint = f"; it has {others[0]}, so check quantization_config"
        raise UserError(f"{source.folder} lacks {_some(missing)}{hint}")
    known = {*needed, *(name.removesuffix("packed") + "shape" for name in needed)}
    if extra := [name for name in files if name not in known and not model.ignores_tensor(name)]:
        raise UserError(f"{source.folder} holds {_some(extra)}, for which config.json has no place")


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")
