"""Keeps compiled programs on disk, under a name that is known before anything is traced.

JAX's own cache is keyed by the lowered program, and lowering a round's Mosaic kernels takes
seconds. These files lie in that cache's folder, and are trusted as it is.
"""

import hashlib
import os
import pickle
import re
import tempfile
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.sharding import Mesh
from jax.stages import Compiled
from jax.tree_util import PyTreeDef
from jaxlib import xla_client

import pallas_kernels

_DEFAULT_LIMIT = 4 * 2**30
_NAME = re.compile("[0-9a-f]{64}")
_LIBRARIES = "jax", "jaxlib", "flax", "numpy"
_KNOWN_CODE = {"kdtree_jax", "pallas_kernels", "builtins", *_LIBRARIES}
_SETTINGS = "jax_enable_x64", "jax_default_matmul_precision", "jax_disable_most_optimizations"


def _source_digest() -> str:
    packages = Path(__file__).parents[1], Path(pallas_kernels.__file__).parent
    files = (file for package in packages for file in sorted(package.rglob("*.py")))
    texts = (file.read_bytes() for file in files if file.is_file())  # editors leave broken links
    return hashlib.sha256(b"\0".join(texts)).hexdigest()


_SOURCE = _source_digest()  # now, since the files may be edited while this process runs
_VERSIONS = [version(library) for library in _LIBRARIES]


def path_for(request: tuple[Any, ...], mesh: Mesh) -> Path | None:
    """`request`'s repr must hold all that the caller knows about the program.

    None if there is no local cache, or if a model has classes whose source is not in the name.
    """
    folder = jax.config.jax_compilation_cache_dir
    if not folder or "://" in folder or not jax.config.jax_enable_compilation_cache:
        return None
    trees = (part for part in request if isinstance(part, PyTreeDef))
    if any(package not in _KNOWN_CODE for tree in trees for package in _packages(tree)):
        return None
    devices = list(mesh.devices.flat)
    surroundings = (
        _SOURCE,
        _VERSIONS,
        [jax.config.values[setting] for setting in _SETTINGS],
        os.environ.get("XLA_FLAGS"),
        devices[0].client.platform_version,
        [(device.id, device.process_index, device.device_kind) for device in devices],
        # The links between the cards, and their division among hosts, decide the collectives.
        xla_client.get_topology_for_devices(devices).fingerprint(),
        jax.process_index(),
    )
    return (
        Path(folder)
        / "programs"
        / hashlib.sha256(repr((request, surroundings)).encode()).hexdigest()
    )


def size_limit() -> int:
    """In bytes, for these files and again for JAX's own. JAX's setting names another limit."""
    limit = jax.config.jax_compilation_cache_max_size
    return _DEFAULT_LIMIT if limit < 0 else limit


def load(path: Path, mesh: Mesh) -> Compiled:
    program, inputs, outputs = pickle.loads(zlib.decompress(path.read_bytes()))
    with suppress(OSError):  # the folder may be read-only
        os.utime(path)  # marks it as recently used
    devices = list(mesh.devices.flat)
    return serialize_executable.deserialize_and_load(
        program, inputs, outputs, devices[0].client, devices
    )


def write(path: Path, program: Compiled) -> None:
    try:
        contents = zlib.compress(pickle.dumps(serialize_executable.serialize(program)), level=1)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (Path(folder) / path.name).write_bytes(contents)
            (Path(folder) / path.name).replace(path)
        trim(path.parent)
    except (OSError, NotImplementedError) as error:  # the latter if JAX hoists constants
        warnings.warn(f"a compiled program is not kept ({error})", stacklevel=1)


def trim(folder: Path) -> None:
    """Deletes the least recently used programs past the limit. A killed writer's file counts."""
    files = []
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # another process may be trimming too
            if path.is_file() and _NAME.fullmatch(path.name):
                files.append((path.stat(), path))
    total = 0
    for status, path in sorted(files, key=lambda file: file[0].st_mtime, reverse=True):
        total += status.st_size
        if total > size_limit():
            path.unlink(missing_ok=True)


def _packages(tree: PyTreeDef) -> Iterator[str]:
    if (node := tree.node_data()) is not None:
        yield node[0].__module__.partition(".")[0]
    for child in tree.children():
        yield from _packages(child)
