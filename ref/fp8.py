"""MLA's cache entries in FP8, by a search of all that e4m3 can hold."""

import numpy as np

_CODES = np.arange(127)  # 127 is NaN, and the sign is bit 7
_MAGNITUDES = np.where(_CODES < 8, _CODES, 8 + _CODES % 8) * 2.0 ** (
    np.maximum(_CODES // 8, 1) - 10
)
_SCALES = 2.0 ** np.arange(-15, 1)
_ROUNDS_TO_448 = 464  # halfway to the next code, were there one
_SCALE_BITS = np.arange(4)
_LARGEST_BFLOAT16 = 255 * 2.0**120


def pack(entries: np.ndarray, rank: int) -> np.ndarray:
    """entries [..., width], without NaN -> int16 rows [..., width - rank / 2]."""
    latent, rotary = np.split(entries.astype(np.float64), [rank], -1)
    too_small = abs(latent).max(-1, keepdims=True) > _ROUNDS_TO_448 * _SCALES[:-1]
    choice = too_small.sum(-1, keepdims=True)
    magnitudes = abs(latent) / _SCALES[choice]
    midpoints = (_MAGNITUDES[1:] + _MAGNITUDES[:-1]) / 2
    down, up = (np.searchsorted(midpoints, magnitudes, side) for side in ("left", "right"))
    codes = np.where(down % 2, up, down) + 128 * np.signbit(latent)  # ties go to the even code
    low, high = np.split(codes, 2, -1)

    bits = rotary.clip(-_LARGEST_BFLOAT16, _LARGEST_BFLOAT16).astype(np.float32).view(np.uint32)
    words = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.int64)
    words[..., _SCALE_BITS] = words[..., _SCALE_BITS] & ~1 | choice >> _SCALE_BITS & 1
    return np.concatenate([low + 256 * high, words], -1).astype(np.uint16).view(np.int16)


def unpack(rows: np.ndarray, rank: int) -> np.ndarray:
    """int16 rows [..., row] -> float64 entries [..., row + rank / 2]."""
    pairs, words = np.split(rows.view(np.uint16).astype(np.uint32), [rank // 2], -1)
    codes = np.concatenate([pairs % 256, pairs // 256], -1)
    values = np.append(_MAGNITUDES, np.nan)[codes % 128] * np.where(codes < 128, 1, -1)
    choice = ((words[..., _SCALE_BITS] & 1) << _SCALE_BITS).sum(-1, keepdims=True)
    return np.concatenate([values * _SCALES[choice], (words << 16).view(np.float32)], -1)
