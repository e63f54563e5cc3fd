"""Estimates how much of a body is inline images, without parsing it."""

import string

_STRIDE = 4096
_WINDOW = 128  # no prose or code has so many base64 letters in a row
_LETTERS = (string.ascii_letters + string.digits + "+/-_\\").encode()  # some JSON escapes a slash


def base64_bytes(data: bytes | bytearray) -> int:
    """It samples the body, which is quick enough for the event loop."""
    windows = (data[at : at + _WINDOW] for at in range(0, len(data) - _STRIDE, _STRIDE))
    return _STRIDE * sum(not window.translate(None, _LETTERS) for window in windows)
