"""Finds a checkpoint: the demo, a shape preset, a folder or a Hugging Face repository."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kdtree_jax.errors import UserError
from kdtree_jax.fields import Fields
from kdtree_jax.layers.int4 import refuse_other_schemes
from kdtree_jax.text import Tokenizer, read_tokenizer
from kdtree_jax.text.files import NO_TOKENIZER, TOKENIZER_FILES

ModelName = str | os.PathLike[str]

DEMO = "demo"
MANIFEST_FILE = "kdtree_jax.json"
# Everything that describes a model besides its weights. None of it is code.
DESCRIPTION_FILES = "config.json", "generation_config.json", *TOKENIZER_FILES

_PACKAGE = Path(__file__).parents[1]
_MODELOPT_FILE = "hf_quant_config.json"  # where NVIDIA's exports name their number format
_PRESET_PREFIX = "preset:"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_OPEN_ALTERNATIVES = {"z-lab/kimi-k2.6-dflash": "z-lab/Kimi-K2.5-DFlash"}


@dataclass(frozen=True)
class Source:
    folder: Path
    repo_id: str | None = None

    @property
    def is_preset(self) -> bool:
        return self.folder.parent == _PACKAGE / "presets"

    def config(self) -> Fields:
        modelopt = Fields.read(self.folder / _MODELOPT_FILE, optional=True)
        if "quantization" in modelopt:
            refuse_other_schemes(modelopt.section("quantization"))
        return Fields.read(self.folder / "config.json")

    def fetch(self, files: Sequence[str]) -> None:
        """Downloads those of `files` that the repository has, at the revision first seen."""
        missing = [name for name in files if not (self.folder / name).exists()]
        if self.repo_id is not None and missing:
            _download(self.repo_id, missing, revision=self.folder.name)


def locate(name: ModelName, demo_part: str = "target") -> Source:
    """Downloads no weights."""
    if not isinstance(name, str | os.PathLike) or name == "":
        raise UserError(f"a model must be named by a string or a path, got {name!r}")
    if name == DEMO:
        # A wheel has the demo inside the package, and a checkout has it beside the package.
        root = _PACKAGE if (_PACKAGE / "checkpoints").is_dir() else _PACKAGE.parent
        return Source(root / "checkpoints" / demo_part)
    if isinstance(name, str) and name.startswith(_PRESET_PREFIX):
        presets = {_PRESET_PREFIX + path.name: path for path in (_PACKAGE / "presets").iterdir()}
        if name not in presets:
            raise UserError(f"there is no {name}; the presets are {', '.join(sorted(presets))}")
        return Source(presets[name])
    if (path := Path(name).expanduser()).is_dir():
        return Source(path.resolve())
    if path.exists():
        raise UserError(f"{name} is a file; name the folder that holds config.json")
    if not isinstance(name, str) or not _HUB_ID.fullmatch(name):
        raise UserError(f"{name} is not a folder, a hub id such as owner/name, or {DEMO}")
    return Source(
        _download(name, [*DESCRIPTION_FILES, MANIFEST_FILE, _MODELOPT_FILE]), repo_id=name
    )


def load_tokenizer(path_or_hub_id: ModelName) -> Tokenizer:
    """A model's tokenizer, with `encode`, `decode` and `apply_chat_template`."""
    if (tokenizer := read_tokenizer(locate(path_or_hub_id).folder)) is None:
        raise UserError(f"{path_or_hub_id} {NO_TOKENIZER}")
    return tokenizer


def _download(repo_id: str, files: Sequence[str], revision: str | None = None) -> Path:
    import huggingface_hub  # slow to import, and local models do not need it
    from huggingface_hub import errors

    try:
        folder = huggingface_hub.snapshot_download(
            repo_id, revision=revision, allow_patterns=list(files)
        )
        return Path(folder)
    except errors.GatedRepoError:
        problem = "is gated; request access on huggingface.co and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        problem = "is not a folder, and the hub has no such repository that you may read"
    except (OSError, errors.HFValidationError) as error:
        reason = (str(error) or type(error).__name__).splitlines()[0]
        problem = f"is not a folder, and could not be downloaded ({reason})"
    if alternative := _OPEN_ALTERNATIVES.get(repo_id.lower()):
        problem += f"; {alternative} is open, and also drafts for Kimi K2.6"
    raise UserError(f"{repo_id} {problem}")
