"""Gets images' pixels as prefill reaches them, and has the tower encode them."""

import base64
import zlib
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Int32

from kdtree_jax.errors import message_of
from kdtree_jax.images.prompt_image import PromptImage
from kdtree_jax.images.sizing import Patches
from kdtree_jax.runner.model_runner import ModelRunner
from kdtree_jax.scheduler.plan import Tile
from kdtree_jax.scheduler.sequence import Sequence

_THREADS = 8
# A pass takes no page with a new image once it has this many. Even the smallest image costs a run
# of the tower, so a pass of hundreds would pause every stream for seconds.
_IMAGES_A_PASS = 16
_BRIEF_WAIT_SECONDS = 0.002  # long enough for pixels that are already decoded
_IDLE_WAIT_SECONDS = 0.05


class ImageFeed:
    """A file may have to be decoded again. That takes a thread, and only its own prompt waits.

    Only process 0 has pixels. It sends the other hosts those of each image that is encoded.
    """

    def __init__(self, runner: ModelRunner, decide: Callable[..., Any]) -> None:
        self._runner = runner
        self._decide = decide
        self._threads = ThreadPoolExecutor(_THREADS, "kdtree-image")
        self._loads: dict[tuple[Sequence, str], Future[Patches]] = {}  # by the image's digest
        self._failures: dict[Sequence, Exception] = {}
        self._planned: set[tuple[Sequence, str]] = set()  # for the tower, in this step

    def is_ready(self, tile: Tile) -> bool:
        """Whether the page can be computed now. If not, what it lacks is on its way."""
        if not tile.sequence.images or not (missing := self._runner.image_rows.missing(tile)):
            return True
        keys = {(tile.sequence, image.digest) for image in missing}
        if keys <= self._planned:
            return True
        if len(self._planned) >= _IMAGES_A_PASS:
            return False
        is_loaded, problem = self._decide(partial(self._load, tile.sequence, missing))
        if problem is not None:
            self._failures[tile.sequence] = RuntimeError(f"an image of the prompt {problem}")
        elif is_loaded:
            self._planned |= keys
        return keys <= self._planned

    def encode(self, tiles: list[Tile]) -> Int32[np.ndarray, "tiles 64"] | None:
        """Sends the tower's steps for a pass. Returns each token's row, or None without images."""
        if not any(sequence.images for sequence, _ in tiles):
            return None
        encodes, table = self._runner.image_rows.plan(tiles)
        for sequence, image, rows in encodes:
            patches = self._decide(
                partial(self._loaded, sequence, image), to_json=_to_json, from_json=_from_json
            )
            self._runner.encode(patches, (image.rows, image.columns), rows)
        return table

    def end_step(self, *, idle: bool) -> dict[Sequence, Exception]:
        """Drops the pixels that no prompt waits for. Returns the sequences that must fail."""
        self._planned.clear()
        for key in [key for key in self._loads if not _is_awaited(*key)]:
            self._loads.pop(key).cancel()
        if idle and (running := [load for load in self._loads.values() if not load.done()]):
            wait(running, _IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        failures, self._failures = self._failures, {}
        return {each: error for each, error in failures.items() if each.slot is not None}

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _load(self, sequence: Sequence, images: list[PromptImage]) -> list[Any]:
        """Whether all have been loaded, and what went wrong, as JSON."""
        new = {each.digest: each for each in images if (sequence, each.digest) not in self._loads}
        for digest, image in new.items():
            assert image.load is not None
            self._loads[sequence, digest] = self._threads.submit(image.load)
        loads = [self._loads[sequence, image.digest] for image in images]
        done, running = wait(loads, _BRIEF_WAIT_SECONDS if new else 0)
        errors = (message_of(e) for load in done if (e := load.exception()))
        return [not running, next(errors, None)]

    def _loaded(self, sequence: Sequence, image: PromptImage) -> Patches:
        return self._loads[sequence, image.digest].result()


def _is_awaited(sequence: Sequence, digest: str) -> bool:
    """Whether the image lies in the next page of a prompt that is being prefilled."""
    if sequence.slot is None or sequence.decoding:
        return False
    return any(image.digest == digest for image in sequence.page_images(len(sequence.pages)))


def _to_json(patches: Patches) -> list[Any]:
    """The hosts' store is slow, and a screenshot shrinks many times."""
    return [len(patches), base64.b64encode(zlib.compress(patches.tobytes(), level=1)).decode()]


def _from_json(record: list[Any]) -> Patches:
    tokens, text = record
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(tokens, -1)
