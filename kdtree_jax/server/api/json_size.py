"""Counts a body's values without parsing it. They can cost far more than its bytes suggest."""

import json

import numpy as np

from kdtree_jax.errors import UserError

MAX_VALUES = 1_000_000  # about four of Kimi's contexts as token ids
MAX_CONTAINERS = 100_000  # lists and objects


def count_values(data: bytes | bytearray) -> tuple[int, int]:
    """All the values, and the containers among them, by the marks outside strings."""
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    in_string = np.logical_xor.accumulate(codes == ord('"'))
    marks = codes[~in_string].tobytes()
    containers = marks.count(b"[") + marks.count(b"{")
    return containers + marks.count(b","), containers


def require_few_values(data: bytes | bytearray) -> None:
    codes = np.frombuffer(data, np.uint8)  # on megabytes of images, `data.count` is slower
    marks = sum(np.count_nonzero(codes == mark) for mark in b"[{,")
    if marks <= MAX_CONTAINERS:  # even with those inside strings
        return
    values, containers = count_values(data)
    if containers > MAX_CONTAINERS:
        raise UserError(f"the body has over {MAX_CONTAINERS:,} lists and objects; split it")
    if values > MAX_VALUES:
        raise UserError(f"the body has over {MAX_VALUES:,} JSON values; split it")
