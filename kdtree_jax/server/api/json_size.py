"""Refuses a body whose values would take far more memory and time than its bytes suggest."""

import json

import numpy as np

from kdtree_jax.server.errors import HttpError

MAX_VALUES = 1_000_000  # about four of Kimi's contexts as token ids
MAX_CONTAINERS = 200_000  # lists and objects


def require_few_values(data: bytes | bytearray) -> None:
    """It counts marks outside strings, since parsing is the cost to avoid."""
    if len(data) <= MAX_CONTAINERS:
        return
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    in_string = np.logical_xor.accumulate(codes == ord('"'))
    marks = codes[~in_string].tobytes()
    containers = marks.count(b"[") + marks.count(b"{")
    if containers > MAX_CONTAINERS:
        raise HttpError(413, f"the body has over {MAX_CONTAINERS:,} lists and objects; split it")
    if containers + marks.count(b",") > MAX_VALUES:
        raise HttpError(413, f"the body has over {MAX_VALUES:,} JSON values; split it")
