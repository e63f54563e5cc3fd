"""Gets the bytes of an image that a user has named. Nothing is ever fetched from a network."""

import base64
import hashlib
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from kdtree_jax.errors import quote
from kdtree_jax.images.limits import ImageError, check_bytes

_DATA_URL = re.compile(r"\s*data:([^,]{0,200}),", re.IGNORECASE)
_FILE_URL = re.compile("file://(?:localhost)?(?=/)", re.IGNORECASE)
_ANY_URL = re.compile(r"\s*[a-z][a-z0-9+.-]{0,30}://", re.IGNORECASE)
_SEND_INLINE = "send the image itself, in base64 or as a data: URL"


class File(NamedTuple):
    key: bytes  # a hash of its bytes, or of their base64
    read: Callable[[], bytes]


def find_file(source: Any, *, opens_paths: bool) -> File:
    """`source` is a data: URL, a file's bytes, or a path."""
    if isinstance(source, bytes):
        check_bytes(len(source))
        return File(_hash(b"bytes", source), lambda: source)
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ImageError("has no data", _SEND_INLINE)
    name = os.fsdecode(source)
    if header := _DATA_URL.match(name):
        return _inline(name, header)
    if local := _FILE_URL.match(name):
        name = unquote(name[local.end() :])
    elif _ANY_URL.match(name):
        raise ImageError("is given by a URL, and no URL is fetched", _SEND_INLINE)
    if not opens_paths:
        raise ImageError("is given by a path, and the server opens no path", _SEND_INLINE)
    # It is read again if it is needed again, so that a batch holds none of its files in memory.
    read = partial(_read_path, Path(os.path.expanduser(name)).absolute())  # noqa: PTH111
    return File(_hash(b"bytes", read()), read)


def _inline(url: str, header: re.Match[str]) -> File:
    kind = header[1].lower()
    if kind.startswith("video/"):
        raise ImageError("is a video, and video is not supported", "send some frames as images")
    if not kind.endswith(";base64") or not url.isascii():
        raise ImageError("is not in base64", _SEND_INLINE)
    check_bytes((len(url) - header.end()) * 3 // 4)

    def read() -> bytes:
        try:  # line breaks, the URL-safe letters and missing padding all pass
            return base64.b64decode(url[header.end() :] + "==", altchars=b"-_")
        except ValueError:
            raise ImageError("is damaged", "its base64 is cut short") from None

    return File(_hash(b"base64", url.encode()), read)


def _read_path(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():  # a pipe or a device may never end
            raise ImageError("cannot be opened", f"{quote(str(path))} is not a file")
        check_bytes(path.stat().st_size)
        return path.read_bytes()
    except ImageError:
        raise
    except (OSError, ValueError) as error:  # the latter for a NUL in its name
        reason = getattr(error, "strerror", error)
        raise ImageError("cannot be opened", f"{quote(str(path))}: {reason}") from None


def _hash(kind: bytes, data: bytes) -> bytes:
    return kind + hashlib.sha256(data).digest()
