"""Gets the bytes of an image that a user has named. Nothing is ever fetched from a network."""

import base64
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from kdtree_jax.errors import quote
from kdtree_jax.images.limits import ImageError, check_bytes

_DATA_URL = re.compile(r"\s*data:([^,]{0,200}),", re.IGNORECASE)
# How the base64 of a PNG, JPEG, WebP and GIF file starts.
_BARE_BASE64 = re.compile("iVBORw0KGgo|/9j/[2-7]|UklGR.{6}XRUJQ|R0lGOD[dl]h")
_BASE64_KIND = re.compile(r";\s*base64\s*$")
_ESCAPES = {f"%{ord(letter):02X}": letter for letter in "+/= \r\n"}
_FILE_URL = re.compile("file://(?:localhost)?(?=/)", re.IGNORECASE)
_ANY_URL = re.compile(r"\s*[a-z][a-z0-9+.-]{0,30}://", re.IGNORECASE)
_SEND_INLINE = "send the image itself, in base64 or as a data: URL"


class File(NamedTuple):
    key: bytes  # a hash of its bytes, or of their base64
    read: Callable[[], bytes]  # gives the bytes that `key` stands for, or raises


def find_file(source: Any, *, opens_paths: bool) -> File:
    """`source` is a data: URL, base64, a file's bytes, or a path."""
    if isinstance(source, bytes):
        check_bytes(len(source))
        return File(_hash(b"bytes", source), lambda: source)
    if not isinstance(source, str | os.PathLike | None):
        raise ImageError(f"is given as {type(source).__name__}, which is no file", _SEND_INLINE)
    if not source:
        raise ImageError("has no data", _SEND_INLINE)
    name = os.fsdecode(source)
    if header := _DATA_URL.match(name):
        _check_kind(header[1].lower())
        return _inline(name, header.end())
    if _BARE_BASE64.match(name):
        return _inline(name, 0)
    if local := _FILE_URL.match(name):
        name = unquote(name[local.end() :])
    elif _ANY_URL.match(name):
        raise ImageError("is given by a URL, and no URL is fetched", _SEND_INLINE)
    if not opens_paths:
        raise ImageError("is given by a path, and the server opens no path", _SEND_INLINE)
    return _on_disk(Path(os.path.expanduser(name)).absolute())  # noqa: PTH111


def _check_kind(kind: str) -> None:
    if kind.startswith("video/"):
        raise ImageError("is a video, and video is not supported", "send some frames as images")
    if not _BASE64_KIND.search(kind):
        raise ImageError("is not in base64", _SEND_INLINE)


def _inline(text: str, start: int) -> File:
    """The base64 begins at `start`."""
    if not text.isascii():
        raise ImageError("is not in base64", _SEND_INLINE)
    check_bytes((len(text) - start) * 3 // 4)

    def read() -> bytes:
        letters = text[start:]
        if "%" in letters:  # `unquote` would take gigabytes for a text that is all escapes
            for escape, letter in _ESCAPES.items():
                letters = letters.replace(escape, letter).replace(escape.lower(), letter)
        try:  # line breaks, the URL-safe letters and missing padding all pass
            return base64.b64decode(letters + "==", altchars=b"-_")
        except ValueError:
            raise ImageError("is damaged", "its base64 is cut short") from None

    return File(_hash(b"base64", text.encode()), read)


def _on_disk(path: Path) -> File:
    """It is read whenever it is needed, so that a batch holds none of its files in memory."""
    key = _hash(b"bytes", _read_path(path))

    def read() -> bytes:
        data = _read_path(path)
        if _hash(b"bytes", data) != key:
            raise ImageError("has changed since its request was made", "send that again")
        return data

    return File(key, read)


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
