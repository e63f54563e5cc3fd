"""Finds which files hold a Hugging Face checkpoint's tensors, or says why there are none."""

from pathlib import PurePosixPath

from kdtree_jax.errors import UserError
from kdtree_jax.fields import Fields
from kdtree_jax.loading.locate import ADAPTER_FILE, MANIFEST_FILE, Source
from kdtree_jax.loading.safetensors_file import read_header

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_ADAPTER_FILES = ADAPTER_FILE, "adapter_model.safetensors", "adapter_model.bin"
_PICKLES = "pytorch_model.bin", "pytorch_model.bin.index.json"
# What else a folder may hold in place of weights that can be read, and what to do about it.
_OTHER_FILES = {
    "*-of-*.safetensors": f"is a shard, so copy its {INDEX_FILE} too",
    "*.safetensors": f"must be named {SINGLE_FILE}, if it is the whole model",
    "*.gguf": "is GGUF, which is not supported",
    "*.distcp": "is a shard of a training run; merge them and save as safetensors",
    "*.pt*": "is a PyTorch pickle; save the model with transformers' save_pretrained",
}


def refuse_rival_weights(source: Source) -> None:
    """Nothing in the files says whether an adapter has been merged, or which model is newer."""
    if adapter := next(filter(source.has, _ADAPTER_FILES), None):
        raise UserError(
            f"{source.name} holds a PEFT adapter ({adapter}), which cannot be applied; merge it "
            f"into its base model and save that to a new folder. If it is merged already, "
            f"{_how_to_drop(source, 'the adapter_* files')}"
        )
    plain = filter(source.has, (INDEX_FILE, SINGLE_FILE))
    if (source.folder / MANIFEST_FILE).exists() and (other := next(plain, None)):
        raise _two_checkpoints(source, f"a converted one ({MANIFEST_FILE})", other)


def _two_checkpoints(source: Source, first: str, second: str) -> UserError:
    return UserError(
        f"{source.name} holds two checkpoints, {first} and {second}; "
        f"{_how_to_drop(source, 'the stale one')}"
    )


def _how_to_drop(source: Source, files: str) -> str:
    if source.snapshot is None:
        return f"move {files} away"
    return f"download it to a folder without {files} (hf download --local-dir --exclude)"


def tensor_files(source: Source) -> dict[str, str]:
    """Tensor name -> file. The index decides, so stray shards in the folder do not matter."""
    name = _entry_file(source)
    source.fetch([name])
    if name.endswith(".json"):
        return _read_index(source, name)
    return dict.fromkeys(read_header(source.folder / name), name)


def shard_files(source: Source) -> list[str]:
    """The files with tensors. Only an index is downloaded."""
    name = _entry_file(source)
    return sorted(set(tensor_files(source).values())) if name.endswith(".json") else [name]


def _entry_file(source: Source) -> str:
    """The index, or the one file that holds everything."""
    config = source.config()
    if "transformers_weights" in config:
        return _inside(config, "transformers_weights")
    has_index = source.has(INDEX_FILE)
    has_single = source.has(SINGLE_FILE)
    if not has_index and not has_single:
        raise UserError(f"{source.name} has no weights: {_why_no_weights(source)}")
    if has_index and has_single:
        source.fetch([INDEX_FILE])
        shards = set(_read_index(source, INDEX_FILE).values())
        if SINGLE_FILE in shards and len(shards) > 1:  # it is one of the shards
            return INDEX_FILE
        # Saving one file over a sharded checkpoint deletes the shards and leaves their index.
        if not any(map(source.has, sorted(shards - {SINGLE_FILE}))):
            return SINGLE_FILE
        raise _two_checkpoints(source, f"the shards of {INDEX_FILE}", SINGLE_FILE)
    return INDEX_FILE if has_index else SINGLE_FILE


def _read_index(source: Source, name: str) -> dict[str, str]:
    weight_map = Fields.read(source.folder / name).section("weight_map")
    files = {tensor: weight_map.string(tensor) for tensor in weight_map.values}
    for tensor in {shard: tensor for tensor, shard in files.items()}.values():
        _inside(weight_map, tensor)
    return files


def _inside(fields: Fields, key: str) -> str:
    """A file's name, which must not lead out of the checkpoint's folder."""
    name = fields.string(key)
    if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
        raise fields.error(key, f"points outside the checkpoint, to {name}")
    return name


def _why_no_weights(source: Source) -> str:
    if pickled := next(filter(source.has, _PICKLES), None):
        return f"{pickled} is PyTorch's pickle format; save the model again as safetensors"
    for pattern, advice in _OTHER_FILES.items():
        if found := sorted(source.folder.glob(pattern)):
            return f"{found[0].name} {advice}"
    if source.snapshot is not None and not source.snapshot.online:
        return "they are not in the cache, and the hub is offline"
    return f"neither {INDEX_FILE} nor {SINGLE_FILE}"
