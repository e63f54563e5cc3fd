"""Kimi's vision tower and projector on one whole image, in the image's own order of patches."""

import math

import numpy as np

from ref.attention import masked_attention
from ref.layers import Config, Tensors, matrix, under

_EPS = 1e-5


def patches_of(pixels: np.ndarray, size: int) -> np.ndarray:
    """uint8 [height, width, 3] -> [rows, columns, 3, size, size], padded and from -1 to 1."""
    below, right = (-side % (2 * size) for side in pixels.shape[:2])
    padded = np.pad(pixels, ((0, below), (0, right), (0, 0))) / 127.5 - 1
    cut = padded.reshape(len(padded) // size, size, -1, size, 3)
    return cut.transpose(0, 2, 4, 1, 3)


def forward(config: Config, tensors: Tensors, patches: np.ndarray) -> np.ndarray:
    """`vision_config` and `patches_of`'s result -> embeddings [rows * columns / 4, hidden]."""
    rows, columns = patches.shape[:2]
    table = matrix(tensors, "vision_tower.patch_embed.pos_emb")
    down, across = _bicubic(rows, table.shape[0]), _bicubic(columns, table.shape[1])
    positions = np.einsum("ri,cj,ijw->rcw", down, across, table, optimize=True)
    x = _affine(patches.reshape(rows, columns, -1), tensors, "vision_tower.patch_embed.proj")
    x = (x + positions).reshape(rows * columns, -1)
    for index in range(config["vt_num_hidden_layers"]):
        block = under(tensors, f"vision_tower.encoder.blocks.{index}.")
        qkv = _affine(_layer_norm(x, block, "norm0", _EPS), block, "wqkv")
        x = x + _affine(_attention(qkv, config["vt_num_attention_heads"], columns), block, "wo")
        inner = _affine(_layer_norm(x, block, "norm1", _EPS), block, "mlp.fc0")
        x = x + _affine(_tanh_gelu(inner), block, "mlp.fc1")
    x = _layer_norm(x, tensors, "vision_tower.encoder.final_layernorm", _EPS)
    x = _layer_norm(x, tensors, "mm_projector.pre_norm", config["projector_ln_eps"])
    squares = x.reshape(rows // 2, 2, columns // 2, 2, -1).swapaxes(1, 2)
    inner = _affine(squares.reshape(rows * columns // 4, -1), tensors, "mm_projector.proj.0")
    exact_gelu = inner * (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
    return _affine(exact_gelu, tensors, "mm_projector.proj.2")


def _attention(qkv: np.ndarray, heads: int, columns: int) -> np.ndarray:
    count = len(qkv)
    q, k, v = qkv.reshape(count, 3, heads, -1).swapaxes(0, 1)
    quarter = q.shape[-1] // 4
    frequencies = 10_000 ** (-np.arange(quarter) / quarter)
    row, column = np.divmod(np.arange(count), columns)
    angles = np.stack([np.outer(column, frequencies), np.outer(row, frequencies)], -1)
    turn = np.exp(1j * angles.reshape(count, 1, -1))
    q, k = ((np.ascontiguousarray(x).view(np.complex128) * turn).view(np.float64) for x in (q, k))
    everywhere = np.ones((count, count), bool)
    return masked_attention(q, k, v, everywhere, q.shape[-1] ** -0.5).reshape(count, -1)


def _bicubic(outputs: int, inputs: int) -> np.ndarray:
    """The matrix [outputs, inputs] that resamples one axis, by Keys' kernel with a = -0.75."""
    weights = np.zeros((outputs, inputs))
    for index in range(outputs):
        centre = (index + 0.5) * inputs / outputs - 0.5
        for tap in range(math.floor(centre) - 1, math.floor(centre) + 3):
            d = abs(centre - tap)
            near, far = 1.25 * d**3 - 2.25 * d**2 + 1, -0.75 * d**3 + 3.75 * d**2 - 6 * d + 3
            weights[index, min(max(tap, 0), inputs - 1)] += near if d <= 1 else far
    return weights


def _affine(x: np.ndarray, tensors: Tensors, name: str) -> np.ndarray:
    weight = matrix(tensors, name)
    return x @ weight.reshape(len(weight), -1).T + tensors[f"{name}.bias"].astype(np.float64)


def _layer_norm(x: np.ndarray, tensors: Tensors, name: str, eps: float) -> np.ndarray:
    normed = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
    return normed * matrix(tensors, name) + tensors[f"{name}.bias"].astype(np.float64)


def _tanh_gelu(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
