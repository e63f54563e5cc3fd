"""Finds a checkpoint: the demo, a shape preset, a folder or a Hugging Face repository."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kdtree_jax.errors import UserError
from kdtree_jax.fields import Fields
from kdtree_jax.images.sizing import PREPROCESSOR_FILE
from kdtree_jax.layers.int4 import refuse_other_schemes
from kdtree_jax.options import DEMO, ModelName
from kdtree_jax.text import Tokenizer, read_tokenizer
from kdtree_jax.text.files import NO_TOKENIZER, TOKENIZER_FILES

if TYPE_CHECKING:
    from kdtree_jax.loading.hub import Snapshot

CONFIG_FILE = "config.json"
ADAPTER_FILE = "adapter_config.json"
LICENSE_FILE = "LICENSE"
MANIFEST_FILE = "kdtree_jax.json"
# Everything that describes a model besides its weights. None of it is code.
DESCRIPTION_FILES = CONFIG_FILE, "generation_config.json", PREPROCESSOR_FILE, *TOKENIZER_FILES

_PACKAGE = Path(__file__).parents[1]
_MODELOPT_FILE = "hf_quant_config.json"  # where NVIDIA's exports name their number format
_PRESET_PREFIX = "preset:"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    folder: Path
    snapshot: "Snapshot | None" = None  # of a hub id

    @property
    def name(self) -> str:
        return str(self.folder) if self.snapshot is None else self.snapshot.repo_id

    @property
    def is_preset(self) -> bool:
        return self.folder.parent == _PACKAGE / "presets"

    def config(self) -> Fields:
        modelopt = Fields.read(self.folder / _MODELOPT_FILE, optional=True)
        if "quantization" in modelopt:
            refuse_other_schemes(modelopt.section("quantization"))
        if not (self.folder / CONFIG_FILE).exists():
            raise UserError(f"{self.name} has no {CONFIG_FILE}{self._why_no_config()}")
        return Fields.read(self.folder / CONFIG_FILE)

    def has(self, name: str) -> bool:
        """Whether the checkpoint has this file, downloaded or not."""
        return (self.folder / name).exists() if self.snapshot is None else self.snapshot.has(name)

    def fetch(self, names: Sequence[str]) -> None:
        """Downloads files that the checkpoint must have, at the commit first seen."""
        if self.snapshot is not None:
            self.snapshot.fetch(names)

    def bytes_to_fetch(self, names: Sequence[str]) -> int:
        return 0 if self.snapshot is None else self.snapshot.bytes_to_fetch(names)

    def _why_no_config(self) -> str:
        if self.has(ADAPTER_FILE):
            return "; it is a PEFT adapter, so merge it into its base model and save that"
        # A trainer's output folder, or a repository's folder in the Hugging Face cache.
        for pattern in (f"*/{CONFIG_FILE}", f"snapshots/*/{CONFIG_FILE}"):
            if inner := sorted(self.folder.glob(pattern)):
                return f"; name a folder that has one, such as {inner[-1].parent}"
        if any(self.folder.glob("*.gguf")):
            return "; it holds GGUF, which is not supported"
        return ""


def locate(name: ModelName, demo_part: str = "target", *, revision: str | None = None) -> Source:
    """Downloads no weights."""
    if not isinstance(name, str | os.PathLike) or name == "":
        raise UserError(f"a model must be named by a string or a path, got {name!r}")
    if revision is not None and not (isinstance(revision, str) and revision):
        raise UserError(f"a revision must name a branch, a tag or a commit, got {revision!r}")
    if (folder := _local_folder(name, demo_part)) is not None:
        if revision is not None:
            problem = f"{name} is not a hub id, so its revision ({revision}) has no effect"
            warnings.warn(problem, stacklevel=1)
        return Source(folder)
    if not isinstance(name, str) or not _HUB_ID.fullmatch(name):
        raise UserError(f"{name} is not a folder, a hub id such as owner/name, or {DEMO}")

    from kdtree_jax.loading.hub import Snapshot

    snapshot = Snapshot.open(name, revision)
    snapshot.fetch_if_present([*DESCRIPTION_FILES, LICENSE_FILE, MANIFEST_FILE, _MODELOPT_FILE])
    return Source(snapshot.folder, snapshot)


def load_tokenizer(path_or_hub_id: ModelName, *, revision: str | None = None) -> Tokenizer:
    """A model's tokenizer, with `encode`, `decode` and `apply_chat_template`."""
    if (tokenizer := read_tokenizer(locate(path_or_hub_id, revision=revision).folder)) is None:
        raise UserError(f"{path_or_hub_id} {NO_TOKENIZER}")
    return tokenizer


def _local_folder(name: ModelName, demo_part: str) -> Path | None:
    if name == DEMO:
        # A wheel has the demo inside the package, and a checkout has it beside the package.
        root = _PACKAGE if (_PACKAGE / "checkpoints").is_dir() else _PACKAGE.parent
        return root / "checkpoints" / demo_part
    if isinstance(name, str) and name.startswith(_PRESET_PREFIX):
        presets = {_PRESET_PREFIX + path.name: path for path in (_PACKAGE / "presets").iterdir()}
        if name not in presets:
            raise UserError(f"there is no {name}; the presets are {', '.join(sorted(presets))}")
        return presets[name]
    # pathlib's own would raise for a user who does not exist.
    if (path := Path(os.path.expanduser(name))).is_dir():  # noqa: PTH111
        return path.resolve()
    if path.exists():
        raise UserError(f"{name} is a file; name the folder that holds config.json")
    return None
