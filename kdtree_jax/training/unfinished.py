"""The folder from which a killed training resumes. See docs/formats.md."""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kdtree_jax.errors import UserError
from kdtree_jax.fields import Fields
from kdtree_jax.layers.parameter import name_of
from kdtree_jax.loading import orbax
from kdtree_jax.loading.locate import CONFIG_FILE, LICENSE_FILE, MANIFEST_FILE, Source
from kdtree_jax.loading.stored import NamedArrays

FORMAT_VERSION = 1


class Unfinished:
    """It lies beside the output, so that publishing a drafter never publishes the chats."""

    def __init__(self, output: Path) -> None:
        self.folder = output.with_name(f"{output.name}.training")
        self.answers = self.folder / "answers.jsonl"
        self._state = self.folder / "state"

    @property
    def has_state(self) -> bool:
        return (self._state / MANIFEST_FILE).exists()

    @property
    def has_work(self) -> bool:
        return self.has_state or (self.answers.exists() and self.answers.stat().st_size > 0)

    def require_same(self, job: dict[str, Any]) -> None:
        """`job` has whatever decides the result, under names that a user would know."""
        if not self.has_state:
            return
        record = Fields.read(self._state / CONFIG_FILE)
        record.only("format_version", FORMAT_VERSION)
        earlier = record.section("job").values
        for name in (name for name in job if earlier.get(name) != job[name]):
            raise UserError(
                f"{self.folder} is from a training that differs in {name}: it had "
                f"{earlier.get(name)}, and this has {job[name]}; repeat that command, or delete "
                f"{self._state} to start again"
            )

    def save(self, job: dict[str, Any], step: int, state: Any) -> None:
        leaves = jax.tree.leaves_with_path(state)
        arrays = ((name_of(path), np.atleast_1d(value)) for path, value in leaves)
        record = {"format_version": FORMAT_VERSION, "step": step, "job": job}
        save_checkpoint(self._state, record, arrays)

    def restore[State](self, state: State) -> tuple[int, State]:
        """The steps that were done, and their result in place of `state`, which is freed."""
        if not self.has_state:
            return 0, state
        from kdtree_jax.loading.orbax_io import read_part

        leaves, structure = jax.tree.flatten_with_path(state)
        values = {name_of(path): value for path, value in leaves}
        parts = Fields.read(self._state / MANIFEST_FILE).section("parts")
        if {name for part in parts.values for name in parts.strings(part)} != values.keys():
            raise UserError(f"{self._state} holds another optimiser; delete it to start again")
        for part in parts.values:
            for name, array in read_part(
                self._state / "weights" / part, parts.strings(part)
            ).items():
                old = values[name]
                values[name] = jax.device_put(array.reshape(old.shape), old.sharding)
                old.delete()
        step = Fields.read(self._state / CONFIG_FILE).integer("step")
        return step, jax.tree.unflatten(structure, values.values())

    def remove(self) -> None:
        shutil.rmtree(self._state, ignore_errors=True)
        self.answers.unlink()
        with suppress(OSError):  # whatever else someone put there stays
            self.folder.rmdir()


def save_checkpoint(
    output: Path, config: dict[str, Any], arrays: NamedArrays, made_from: Source | None = None
) -> None:
    """Replaces `output` at once. It keeps the licence of what it was `made_from`."""
    with tempfile.TemporaryDirectory() as scratch:
        description = Path(scratch)
        (description / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
        if made_from is not None and (made_from.folder / LICENSE_FILE).exists():
            shutil.copyfile(made_from.folder / LICENSE_FILE, description / LICENSE_FILE)
        orbax.save(output, description, arrays, overwrite=True)
