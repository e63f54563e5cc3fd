"""Our own checkpoint format: Orbax parts under a versioned manifest. See docs/formats.md."""

import json
import shutil
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

import numpy as np

from kdtree_jax.errors import UserError
from kdtree_jax.fields import Fields
from kdtree_jax.layers.parameter import named_parameters, stored_shape
from kdtree_jax.loading.atomic import new_folder
from kdtree_jax.loading.locate import DESCRIPTION_FILES, LICENSE_FILE, MANIFEST_FILE, Source
from kdtree_jax.loading.stored import HEAD, Loadable, NamedArrays, check_stored, with_own_head

FORMAT_VERSION = 1
# A part is written and read whole, so this bounds host memory. A larger array is a part alone.
PART_BYTES = 2**27


def is_orbax(source: Source) -> bool:
    return (source.folder / MANIFEST_FILE).exists()


def orbax_files(source: Source) -> Sequence[str]:
    """The weights' files, as a download asks for them."""
    manifest = Fields.read(source.folder / MANIFEST_FILE)
    if "files" in manifest or source.snapshot is None:
        return manifest.strings("files", ())
    # The first release did not record them.
    return [name for name in source.snapshot.list_files() if name.startswith("weights/")]


def save(output: Path, description: Path, arrays: NamedArrays, *, overwrite: bool = False) -> None:
    """Writes `arrays` with the config and tokenizer files of the folder `description`."""
    from kdtree_jax.loading.orbax_io import write_part

    with new_folder(output, overwrite=overwrite, marker=MANIFEST_FILE) as folder:
        for name in (*DESCRIPTION_FILES, LICENSE_FILE):
            if (description / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(description / name, folder / name)
        parts = {}
        for index, part in enumerate(_parts(arrays)):
            name = f"part-{index:05}"
            write_part(folder / "weights" / name, part)
            parts[name] = list(part)
        # Orbax names its files at random, and a download from the hub asks for them by name.
        paths = (path for path in (folder / "weights").rglob("*") if path.is_file())
        files = sorted(path.relative_to(folder).as_posix() for path in paths)
        manifest = {"format_version": FORMAT_VERSION, "parts": parts, "files": files}
        (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1) + "\n")


class OrbaxReader:
    """Arrays are stored whole, so a checkpoint restores on any number of devices."""

    def __init__(self, source: Source, model: Loadable) -> None:
        manifest = Fields.read(source.folder / MANIFEST_FILE)
        if (version := manifest.integer("format_version")) != FORMAT_VERSION:
            problem = f"is {version}, but this release reads {FORMAT_VERSION}; upgrade kdtree-jax"
            raise manifest.error("format_version", problem)
        parts = manifest.section("parts")
        self._parts = {source.folder / "weights" / p: parts.strings(p) for p in parts.values}
        stored = {name for names in self._parts.values() for name in names}
        self.model = with_own_head(model) if HEAD in stored else model
        self._weights = named_parameters(self.model)
        unused = set(filter(model.ignores_tensor, stored - self._weights.keys()))
        if odd := sorted((stored - unused) ^ set(self._weights)):
            problem = "has no place in" if odd[0] in stored else "is missing, but required by"
            raise UserError(f"{source.folder}: the weight {odd[0]} {problem} config.json")
        source.fetch(orbax_files(source))
        for path in self._parts:
            if not path.is_dir():
                raise UserError(f"{path} is missing; copy or convert the checkpoint again")

    def arrays(self, only: Container[str] | None = None) -> NamedArrays:
        from kdtree_jax.loading.orbax_io import read_part

        for path, names in self._parts.items():
            used = (name for name in names if name in self._weights)
            wanted = [name for name in used if only is None or name in only]
            part = read_part(path, names) if wanted else {}
            for name in wanted:
                array = part.pop(name)
                weight = self._weights[name]
                where = f"{name} in {path}"
                check_stored(where, array.shape, array.dtype, weight, stored_shape(weight))
                yield name, array


def _parts(arrays: NamedArrays) -> Iterator[dict[str, np.ndarray]]:
    part: dict[str, np.ndarray] = {}
    for name, array in arrays:
        part[name] = array
        if sum(held.nbytes for held in part.values()) >= PART_BYTES:
            yield part
            part.clear()  # the caller's reference must not keep the arrays alive
    if part:
        yield part
