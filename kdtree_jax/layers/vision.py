"""MoonViT, Kimi's vision tower, and the projector from its patches to the text model's embeddings.

Every device holds both whole and encodes the same image, so they need no collective. Attributes
have the checkpoint's names. The blocks' weights are stacked, so that a program holds one block.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32, Int32, UInt8

from kdtree_jax.images.sizing import MERGED
from kdtree_jax.layers.parameter import Parameter, Role, declare
from kdtree_jax.layers.patch_attention import QUERY_BLOCK, patch_attention, patch_attention_backend
from kdtree_jax.layers.patch_positions import Places
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.layers.vision_config import VisionConfig
from pallas_kernels.exact import rotate
from pallas_kernels.matmul import matmul

VISION_PREFIXES = "vision_tower.", "mm_projector."  # of these modules' tensors
_NORM_EPS = 1e-5

States = Float[Array, "patches width"]


def workspace_bytes(config: VisionConfig, dtype: str, tokens: int) -> int:
    """An estimate of XLA's temporary buffers, for an image of so many tokens."""
    # The stream, its norm, and q, k and v before and after RoPE; the MLP before and after GELU.
    values = 8 * config.width + 2 * config.mlp_width
    scores = 3 * config.heads * QUERY_BLOCK  # before, during and after the softmax
    return MERGED**2 * tokens * (values * jnp.dtype(dtype).itemsize + 4 * scores)


def _declare(shape: tuple[int, ...], dtype: str, role: Role, blocks: int = 0) -> Parameter:
    """With `blocks`, one for each of that many."""
    axes = (None,) * len(shape)
    if blocks:
        return declare((blocks, *shape), dtype, ("blocks", *axes), role)
    return declare(shape, dtype, axes, role)


class Affine(nnx.Module):
    def __init__(self, shape: tuple[int, ...], dtype: str, blocks: int = 0) -> None:
        """`shape` has the outputs first. Its other axes are the inputs."""
        self.weight = _declare(shape, dtype, "matrix", blocks)
        self.bias = _declare(shape[:1], dtype, "bias", blocks)

    def __call__(self, x: Float[Array, "N inputs"]) -> Float[Array, "N outputs"]:
        return matmul(x, self.weight[...].reshape(-1, x.shape[-1])) + self.bias[...][None]


class LayerNorm(nnx.Module):
    def __init__(self, width: int, eps: float, dtype: str, blocks: int = 0) -> None:
        self.weight = _declare((width,), dtype, "gain", blocks)
        self.bias = _declare((width,), dtype, "bias", blocks)
        self.eps = eps

    def __call__(self, x: States) -> States:
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(-1, keepdims=True)
        normed = centred * lax.rsqrt(jnp.mean(centred * centred, -1, keepdims=True) + self.eps)
        return (normed * self.weight[...][None] + self.bias[...][None]).astype(x.dtype)


class PositionTable(nnx.Module):
    def __init__(self, config: VisionConfig, dtype: str) -> None:
        self.weight = _declare((*config.position_table, config.width), dtype, "embedding")


class PatchEmbedding(nnx.Module):
    def __init__(self, config: VisionConfig, dtype: str) -> None:
        self.proj = Affine((config.width, 3, config.patch_size, config.patch_size), dtype)
        self.pos_emb = PositionTable(config, dtype)

    def __call__(self, pixels: UInt8[Array, "patches values"], places: Places) -> States:
        table = self.pos_emb.weight[...]
        centred = (pixels.astype(jnp.float32) / 255 - 0.5) * 2
        return self.proj(centred.astype(table.dtype)) + places.resample(table).astype(table.dtype)


class MLP(nnx.Module):
    def __init__(self, config: VisionConfig, dtype: str) -> None:
        self.fc0 = Affine((config.mlp_width, config.width), dtype, config.blocks)
        self.fc1 = Affine((config.width, config.mlp_width), dtype, config.blocks)

    def __call__(self, x: States) -> States:
        return self.fc1(_gelu(self.fc0(x), approximate=True))


class Blocks(nnx.Module):
    """All of them. A scan slices it to one, and calls that."""

    def __init__(self, config: VisionConfig, runtime: Runtime) -> None:
        self.config = config
        self.runtime = runtime
        width = config.width
        dtype = runtime.dtype
        self.norm0 = LayerNorm(width, _NORM_EPS, dtype, config.blocks)
        self.wqkv = Affine((3 * width, width), dtype, config.blocks)
        self.wo = Affine((width, width), dtype, config.blocks)
        self.norm1 = LayerNorm(width, _NORM_EPS, dtype, config.blocks)
        self.mlp = MLP(config, dtype)

    def __call__(
        self, x: States, turns: Float32[Array, "patches head_dim"], length: Int32[Array, ""]
    ) -> States:
        head_dim = self.config.head_dim
        qkv = self.wqkv(self.norm0(x)).reshape(len(x), 3, self.config.heads, head_dim)
        q, k, v = jnp.unstack(qkv, axis=1)
        q, k = (rotate(each[None], turns[None], interleaved=True)[0] for each in (q, k))
        backend = patch_attention_backend(self.runtime, head_dim)
        x += self.wo(patch_attention(q, k, v, length, backend).reshape(x.shape))
        return x + self.mlp(self.norm1(x))


class Encoder(nnx.Module):
    def __init__(self, config: VisionConfig, runtime: Runtime) -> None:
        self.blocks = Blocks(config, runtime)
        self.final_layernorm = LayerNorm(config.width, _NORM_EPS, runtime.dtype)

    def __call__(self, x: States, places: Places) -> States:
        turns = places.turns(self.blocks.config.head_dim)
        length = places.height * places.width
        x, _ = lax.scan(lambda x, block: (block(x, turns, length), None), x, self.blocks)
        return self.final_layernorm(x)


class VisionTower(nnx.Module):
    def __init__(self, config: VisionConfig, runtime: Runtime) -> None:
        self.patch_embed = PatchEmbedding(config, runtime.dtype)
        self.encoder = Encoder(config, runtime)

    def __call__(self, pixels: UInt8[Array, "tokens bytes"], grid: Int32[Array, "2"]) -> States:
        """`pixels` are `Sizing.cut`'s, and then any padding. `grid` counts rows and columns."""
        patches = pixels.reshape(MERGED**2 * len(pixels), -1)
        places = Places.of(grid, len(patches))
        return self.encoder(self.patch_embed(patches, places), places)


class Projector(nnx.Module):
    def __init__(self, config: VisionConfig, hidden: int, dtype: str) -> None:
        merged = MERGED**2 * config.width
        self.pre_norm = LayerNorm(config.width, config.projector_eps, dtype)
        first, second = (Affine((outputs, merged), dtype) for outputs in (merged, hidden))
        self.proj = nnx.Dict({"0": first, "2": second})  # the checkpoint counts the GELU as 1

    def __call__(self, x: States) -> Float[Array, "tokens hidden"]:
        merged = self.pre_norm(x).reshape(len(x) // MERGED**2, -1)
        return self.proj["2"](_gelu(self.proj["0"](merged), approximate=False))


def _gelu(x: Array, *, approximate: bool) -> Array:
    """In float32, since each of its steps would round again in bfloat16."""
    return jax.nn.gelu(x.astype(jnp.float32), approximate).astype(x.dtype)
