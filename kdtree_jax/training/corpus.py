"""Python source files as training data, with a fixed held-out share."""

import importlib.util
import sysconfig
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kdtree_jax.errors import UserError
from kdtree_jax.text import Tokenizer

DEFAULT_SOURCES = ("stdlib", "numpy", "scipy")
_HELD_OUT_ONE_IN = 40
# Tests and huge generated tables are repetitive, and vendored code has licences of its own.
_SKIPPED_FOLDERS = {"test", "tests", "testing", "idle_test", "_vendor", "vendored", "externals"}
_SKIPPED_FOLDERS |= {"site-packages", "dist-packages", "encodings", "pydoc_data"}
_FILE_BYTES = range(200, 400_000)


class Corpus(NamedTuple):
    train: list[str]
    held_out: list[str]

    @classmethod
    def read(cls, sources: Sequence[str]) -> "Corpus":
        """A source is "stdlib", an installed package or a folder.

        A file's path inside its source decides its side, so the split is the same everywhere.
        """
        corpus = cls([], [])
        seen = set()
        for source in sources:
            for name, text in _files(_folder(source)):
                if text not in seen:
                    seen.add(text)
                    held_out = zlib.crc32(name.encode()) % _HELD_OUT_ONE_IN == 0
                    (corpus.held_out if held_out else corpus.train).append(text)
        if not (corpus.train and corpus.held_out):
            raise UserError(f"{', '.join(sources)}: too few Python files to hold some out")
        return corpus


def token_stream(texts: Sequence[str], tokenizer: Tokenizer, at_least: int) -> np.ndarray:
    """[N] int32: the files one after another, each followed by the end token."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    with ThreadPoolExecutor() as pool:
        files = pool.map(lambda text: np.array(tokenizer.encode(text) + end, np.int32), texts)
        stream = np.concatenate(list(files))
    if len(stream) < at_least:
        raise UserError(f"the data gives {len(stream)} tokens where {at_least} are needed")
    return stream


def _folder(source: str) -> Path:
    if source == "stdlib":
        return Path(sysconfig.get_path("stdlib"))
    spec = importlib.util.find_spec(source) if source.isidentifier() else None
    if spec is not None and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    if not Path(source).is_dir():
        raise UserError(f"the data source {source} is not stdlib, an installed package or a folder")
    return Path(source)


def _files(folder: Path) -> Iterator[tuple[str, str]]:
    for path in sorted(folder.rglob("*.py")):
        name = path.relative_to(folder)
        # _sysconfigdata describes the machine that built Python.
        wanted = _SKIPPED_FOLDERS.isdisjoint(name.parts) and "_sysconfigdata" not in path.name
        if wanted and path.is_file() and path.stat().st_size in _FILE_BYTES:
            yield name.as_posix(), path.read_text("utf-8-sig", errors="replace")
