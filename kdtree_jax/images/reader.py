"""Checks a prompt's images, and remembers them, since an agent sends them all again each turn."""

import hashlib
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from cachetools import LRUCache
from PIL import Image

from kdtree_jax.errors import PromptTooLongError
from kdtree_jax.images import decoding, limits
from kdtree_jax.images.limits import ImageError
from kdtree_jax.images.prompt_image import PromptImage
from kdtree_jax.images.sizing import Patches, Sizing
from kdtree_jax.images.sources import File, find_file

_KNOWN_FILES = 2**16
_KEPT_PATCH_BYTES = 2**29  # they wait here between a request's check and its prefill
_DECODES_AT_ONCE = 4  # the largest image takes about a gigabyte while it is decoded

Outcome = PromptImage | ImageError


class _Measured(NamedTuple):
    """An image of which at most the header has been read."""

    size: tuple[int, int]
    finish: Callable[[], Outcome]


class _Known(NamedTuple):
    """What came of decoding a file."""

    size: tuple[int, int]
    outcome: Outcome


class ImageReader:
    """Any number of threads may use it at once."""

    def __init__(self, sizing: Sizing) -> None:
        self.sizing = sizing
        self._known = LRUCache[Hashable, _Known](_KNOWN_FILES)
        self._patches = LRUCache[Hashable, Patches](_KEPT_PATCH_BYTES, lambda each: each.nbytes)
        self._lock = threading.Lock()
        self._decoding = threading.Semaphore(_DECODES_AT_ONCE)

    def read(
        self,
        sources: Sequence[Any],
        *,
        scope: Hashable = None,
        opens_paths: bool = True,
        context: float = math.inf,
    ) -> list[Outcome]:
        """Limits on the whole prompt are raised, before anything is decoded.

        Args:
            sources: Pillow images, data: URLs, base64, files' bytes or paths.
            scope: an image is remembered only within one scope, since a quick answer would tell
                one user what another has sent.
            context: the most tokens that the images may take.
        """
        if len(sources) > limits.MAX_IMAGES:
            raise _too_many(f"{len(sources):,} images, and the limit is {limits.MAX_IMAGES:,}")
        measured = [_or_error(self._measure, each, scope, opens_paths) for each in sources]
        sizes = [each.size for each in measured if isinstance(each, _Measured)]
        if (tokens := sum(math.prod(self.sizing.grid(*size)) for size in sizes)) > context:
            room = f"the context of {context} (max_model_len)"
            raise _too_many(f"images of {tokens:,} tokens, which is more than {room}")
        if (pixels := sum(map(math.prod, sizes))) > limits.MAX_PROMPT_PIXELS:
            limit = f"the limit is {limits.MAX_PROMPT_PIXELS:,}"
            raise _too_many(f"images of {pixels:,} pixels, and {limit}")
        return [_or_error(e.finish) if isinstance(e, _Measured) else e for e in measured]

    def _measure(self, source: Any, scope: Hashable, opens_paths: bool) -> _Measured:
        if isinstance(source, Image.Image):
            limits.check_size(*source.size)
            return _Measured(source.size, partial(self._copy, source, scope))
        file = find_file(source, opens_paths=opens_paths)
        with self._lock:
            known = self._known.get((scope, file.key))
        size = decoding.open_file(file.read()).size if known is None else known.size
        return _Measured(size, partial(self._check, file, scope))

    def _copy(self, source: Image.Image, scope: Hashable) -> PromptImage:
        """Its owner may change it or close it, so the request keeps its patches."""
        image, patches = self._decode(source, scope)
        return replace(image, load=lambda: patches)

    def _check(self, file: File, scope: Hashable) -> Outcome:
        """Only decoding shows damage, so a new file is decoded now."""
        with self._lock:
            known = self._known.get((scope, file.key))
        if known is None:
            opened = decoding.open_file(file.read())
            known = _Known(opened.size, _or_error(lambda: self._decode(opened, scope)[0]))
            with self._lock:
                self._known[scope, file.key] = known
        if isinstance(image := known.outcome, ImageError):
            return image
        return replace(image, load=partial(self._load, file, scope, image.digest))

    def _load(self, file: File, scope: Hashable, digest: str) -> Patches:
        with self._lock:
            patches = self._patches.get((scope, digest))
        if patches is None:
            _, patches = self._decode(decoding.open_file(file.read()), scope)
        return patches

    def _decode(self, source: Image.Image, scope: Hashable) -> tuple[PromptImage, Patches]:
        """Prompts that show the same pixels get one array of patches between them."""
        with self._decoding:
            shown = decoding.as_on_screen(source)
            patches = self.sizing.cut(shown)
        grid = self.sizing.grid(*shown.size)
        digest = hashlib.sha256(repr(grid).encode() + patches.tobytes()).hexdigest()
        with self._lock:
            patches = self._patches.setdefault((scope, digest), patches)
        return PromptImage(digest, *grid), patches


def _or_error[T](function: Callable[..., T], *arguments: Any) -> T | ImageError:
    try:
        return function(*arguments)
    except ImageError as error:
        # Its traceback would keep the file's pixels alive.
        error.__context__ = None
        return error.with_traceback(None)


def _too_many(what: str) -> PromptTooLongError:
    return PromptTooLongError(f"the prompt has {what}; leave some out")
