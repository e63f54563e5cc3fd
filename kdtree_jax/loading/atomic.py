"""Writes a folder so that it appears whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from kdtree_jax.errors import UserError


def check_replaceable(output: Path, *, overwrite: bool, marker: str) -> None:
    """Even when told to overwrite, only a folder that holds the file `marker` is replaced."""
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    if not (output / marker).exists():
        raise UserError(f"{output} exists and is not a kdtree-jax checkpoint; choose a new folder")
    if not overwrite:
        raise UserError(f"{output} already holds a checkpoint; pass --overwrite to replace it")


@contextmanager
def new_folder(output: Path, *, overwrite: bool, marker: str) -> Iterator[Path]:
    """Yields an empty folder, which becomes `output` if the block finishes."""
    output = output.expanduser().resolve()
    check_replaceable(output, overwrite=overwrite, marker=marker)
    # The name is fixed, so that a rerun clears what a killed run left.
    staging = output.with_name(f".{output.name}.partial")
    staging.mkdir(parents=True, exist_ok=True)
    new, old = staging / "new", staging / "old"
    try:
        locked = filelock.FileLock(staging / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"another process is writing {output}") from None
    with locked:
        try:
            shutil.rmtree(new, ignore_errors=True)
            new.mkdir()
            yield new
            check_replaceable(output, overwrite=overwrite, marker=marker)
            if output.exists():
                shutil.rmtree(old, ignore_errors=True)
                output.rename(old)
            new.rename(output)
        finally:
            if old.exists() and not output.exists():
                old.rename(output)
            # NFS keeps a deleted file that is open, such as the lock, and then refuses the folder.
            shutil.rmtree(staging, ignore_errors=True)
