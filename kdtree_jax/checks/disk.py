"""The disk that the download and the compiled programs need."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from kdtree_jax.checks.finding import Finding, gigabytes
from kdtree_jax.errors import UserError
from kdtree_jax.layers.parameter import bytes_per_device
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.loading.locate import Source
from kdtree_jax.loading.transfer import open_checkpoint, weight_file_names
from kdtree_jax.runner.program_files import size_limit


def check_disk(blueprint: Blueprint) -> Iterator[Finding]:
    models: list[tuple[Source, Any]] = [(blueprint.target_source, blueprint.target)]
    if blueprint.draft_source is not None:
        models.append((blueprint.draft_source, blueprint.drafter))
    on_the_hub = []
    for source, model in [] if blueprint.dummy else models:
        if source.snapshot is not None:
            on_the_hub.append(source)
            continue
        try:
            open_checkpoint(source, model)
        except UserError as error:  # the machine may be checked before the weights are copied
            size = gigabytes(bytes_per_device(model, shards=1))
            yield Finding("note", "weights", f"{error}\nThey will take about {size}.")
        else:
            yield Finding("ok", "weights", f"{source.name} has them all")
    if on_the_hub:
        yield _download(on_the_hub)
    yield _program_cache()


def _download(sources: list[Source]) -> Finding:
    try:
        needed = sum(source.bytes_to_fetch(weight_file_names(source)) for source in sources)
    except UserError as error:
        return Finding("FAIL", "download", str(error))
    free = _free_bytes(sources[0].folder)
    cache = sources[0].folder.parents[2]  # above models--OWNER--NAME/snapshots/COMMIT
    detail = f"{gigabytes(needed)} to fetch, and {gigabytes(free)} free in {cache}"
    if needed > free:
        return Finding("FAIL", "download", detail, "set HF_HUB_CACHE to a folder on a larger disk")
    return Finding("ok", "download", detail)


def _program_cache() -> Finding:
    """Without it a start is only slower."""
    folder = jax.config.jax_compilation_cache_dir
    if not folder or not jax.config.jax_enable_compilation_cache:
        return Finding("note", "program cache", "it is off, so every start compiles")
    if "://" in folder:
        return Finding("ok", "program cache", f"in {folder}")
    most = 2 * size_limit()  # for our own files, and again for JAX's
    free = _free_bytes(Path(folder))
    detail = f"up to {gigabytes(most)}, and {gigabytes(free)} free in {folder}"
    if most > free:
        fix = "set JAX_COMPILATION_CACHE_DIR to a folder on a larger disk"
        return Finding("note", "program cache", detail, fix)
    return Finding("ok", "program cache", detail)


def _free_bytes(folder: Path) -> int:
    folder = folder.absolute()
    return shutil.disk_usage(next(filter(Path.exists, [folder, *folder.parents]))).free
