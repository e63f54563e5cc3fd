"""Turns on JAX's persistent cache of compiled programs for the commands, and repairs it."""

import os
import re
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import jax
from jax._src.compilation_cache import decompress_executable

from kdtree_jax.runner.program_files import size_limit

_READ_FAILURE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def turn_on() -> None:
    """A user's own folder, or refusal, stands."""
    # Python hides a repeated warning, and `remove_damaged` must see each one.
    warnings.filterwarnings("always", _READ_FAILURE.pattern)
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kdtree-jax"
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:  # the latter if there is no home folder
        problem = f"compiled programs are not kept ({error}); set JAX_COMPILATION_CACHE_DIR"
        warnings.warn(problem, stacklevel=1)
    else:
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", size_limit())


def remove_damaged(warning: str) -> list[Path]:
    """If `warning` is JAX's about an unreadable entry, deletes that function's damaged entries.

    JAX writes an entry in place, so a kill or a full disk can cut it short, and it never
    overwrites one. It warns before it compiles, so the new program takes the freed name.
    """
    if not (failure := _READ_FAILURE.match(warning)):
        return []
    removed = []
    for path in Path(jax.config.jax_compilation_cache_dir).glob(f"{failure[1]}-*-cache"):
        with suppress(OSError):  # the folder may be read-only, or another process was first
            if not _decompresses(path.read_bytes()):
                path.unlink()
                removed.append(path)
    return removed


def _decompresses(contents: bytes) -> bool:
    try:
        return bool(decompress_executable(contents))
    except Exception:  # the type depends on which compression library JAX found
        return False
