"""Finds full pages by their tokens and all the tokens before them."""

import hashlib
from array import array
from collections.abc import Sequence

from kdtree_jax.images.prompt_image import PromptImage


def first_hash(salt: str | None) -> bytes:
    """What a sequence's chain of hashes starts from."""
    return hashlib.sha256(ascii(salt).encode()).digest()


def next_hash(previous: bytes, token_ids: list[int], images: Sequence[PromptImage] = ()) -> bytes:
    """A cryptographic hash, since a collision would give one user another's context.

    `images` are those that the tokens overlap. Their ids are the same for any image of one size.
    """
    page_hash = hashlib.sha256(previous + array("i", token_ids).tobytes()).digest()
    for image in images:
        page_hash = hashlib.sha256(
            f"{image.digest} at {image.start} ".encode() + page_hash
        ).digest()
    return page_hash


class PrefixCache:
    """A page number stands for the target's page and the drafter's, so one entry serves both."""

    def __init__(self) -> None:
        self._pages: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._hashes

    def find(self, page_hash: bytes) -> int | None:
        return self._pages.get(page_hash)

    def hash_of(self, page: int) -> bytes:
        return self._hashes[page]

    def add(self, page_hash: bytes, page: int) -> None:
        """Of two pages with the same contents, the first stays."""
        if page_hash not in self._pages:
            self._pages[page_hash] = page
            self._hashes[page] = page_hash

    def remove(self, page: int) -> None:
        del self._pages[self._hashes.pop(page)]
