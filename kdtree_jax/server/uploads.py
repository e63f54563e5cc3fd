"""Reads request bodies, within limits of size, time and memory."""

import asyncio
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect

from kdtree_jax.server.api.base64_size import base64_bytes
from kdtree_jax.server.errors import HttpError, client_left
from kdtree_jax.server.open_request import OpenRequest

_UPLOAD_SECONDS = 60
_FULL_BODIES = 32  # that all unfinished uploads may add up to


class Uploads:
    """They hold no place in the queue, so stalled ones keep no whole request out."""

    def __init__(self, max_body_bytes: int, max_image_bytes: int = 0) -> None:
        """A body may have `max_image_bytes` of base64 more."""
        self.sizes: dict[OpenRequest, int] = {}  # so far, the oldest first
        self._total = 0
        self._max_body_bytes = max_body_bytes
        self._max_image_bytes = max_image_bytes
        self._largest = max_body_bytes + max_image_bytes

    async def read(self, request: OpenRequest, chunks: AsyncIterator[bytes]) -> bytearray:
        data = bytearray()
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for chunk in chunks:
                    data += chunk
                    if len(data) > self._largest:
                        raise self._too_large()
                    self._count(request, len(chunk))
        except TimeoutError:
            raise HttpError(408, f"the body did not arrive in {_UPLOAD_SECONDS} s") from None
        except ClientDisconnect:
            raise client_left() from None
        finally:
            self._forget(request)
        excess = len(data) - self._max_body_bytes
        if excess > 0 and excess > base64_bytes(data):
            raise self._too_large()
        return data

    def _too_large(self) -> HttpError:
        problem = f"the body is over {self._max_body_bytes:,} bytes (--max-body-bytes)"
        if self._max_image_bytes:
            problem += f" and {self._max_image_bytes:,} more for images (--max-image-bytes)"
        return HttpError(413, problem)

    def _count(self, request: OpenRequest, new_bytes: int) -> None:
        self.sizes[request] = self.sizes.get(request, 0) + new_bytes
        self._total += new_bytes
        while self._total > _FULL_BODIES * self._largest:
            oldest = next(iter(self.sizes))
            self._forget(oldest)
            oldest.end(HttpError(503, "too many uploads are under way; try again", "queue_full"))

    def _forget(self, request: OpenRequest) -> None:
        self._total -= self.sizes.pop(request, 0)
