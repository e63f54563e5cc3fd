"""Rotary position embeddings, plain or stretched by YaRN's rule or Llama 3's."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from kdtree_jax.fields import Fields
from kdtree_jax.layers.rope_config import read_sections, scaling_kind
from pallas_kernels.exact import rotate


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    interleaved: bool  # pairs are (2i, 2i + 1) rather than (i, i + dim / 2)
    amplitude: float = 1.0  # of cos and sin
    mla_score_factor: float = 1.0  # YaRN's m^2, which only MLA puts into its softmax scale

    @classmethod
    def from_config(
        cls, config: Fields, dim: int, *, interleaved: bool, default_theta: float | None = None
    ) -> "Rope":
        """Reads `rope_scaling` with `rope_theta`, or transformers 5's `rope_parameters`."""
        scaling, theta = read_sections(config, default_theta)
        frequencies = float(theta) ** (-np.arange(0, dim, 2) / dim)
        type_key, kind = scaling_kind(scaling)
        if kind == "default":
            return cls(tuple(frequencies.tolist()), interleaved)
        if kind not in ("llama3", "yarn"):
            raise scaling.error(type_key, f'is "{kind}", and only llama3 and yarn are supported')

        context = _original_context(config, scaling)
        if kind == "yarn" and scaling.values.get("factor", 0) is None:  # null, but not absent
            factor = config.integer("max_position_embeddings") / context
        else:
            factor = scaling.number("factor")
        if kind == "llama3":
            ramp = _llama3_ramp(scaling, frequencies, context)
            return cls(tuple((frequencies * (1 - ramp + ramp / factor)).tolist()), interleaved)

        ramp = _yarn_ramp(scaling, theta, dim, context)
        mscale = scaling.number("mscale", 0, zero_ok=True)
        all_dim = scaling.number("mscale_all_dim", 0, zero_ok=True)

        def magnitude(strength: float) -> float:
            return 1 + 0.1 * strength * math.log(max(factor, 1))

        amplitude = magnitude(mscale) / magnitude(all_dim) if mscale and all_dim else magnitude(1)
        return cls(
            tuple((frequencies * (1 - ramp + ramp / factor)).tolist()),
            interleaved,
            amplitude=scaling.number("attention_factor", amplitude),
            mla_score_factor=magnitude(all_dim) ** 2,
        )

    def turns(self, positions: Int32[Array, "B Q"]) -> Float32[Array, "B Q dim"]:
        """Each pair's cosine, then each pair's sine. XLA computes them once for all layers."""
        # An elementwise product, because a GPU would run a matmul of the two in TF32.
        angles = positions[..., None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return jnp.concatenate([turn(angles) * self.amplitude for turn in (jnp.cos, jnp.sin)], -1)

    def rotate(
        self, x: Float[Array, "B Q heads dim"], positions: Int32[Array, "B Q"]
    ) -> Float[Array, "B Q heads dim"]:
        return rotate(x, self.turns(positions), interleaved=self.interleaved)


def _original_context(config: Fields, scaling: Fields) -> int:
    """The context before the stretch, from the same places and in the order of transformers."""
    key = "original_max_position_embeddings"
    if key in config:
        return config.integer(key)
    if key not in scaling and "max_position_embeddings" in config:
        return config.integer("max_position_embeddings")
    return scaling.integer(key)


def _yarn_ramp(scaling: Fields, theta: float, dim: int, context: int) -> np.ndarray:
    """[dim / 2]: 0 for the fast pairs that keep their frequency, up to 1 for the stretched ones."""

    def pair_that_turns(times: float) -> float:
        return dim * math.log(context / (2 * math.pi * times)) / (2 * math.log(theta))

    low = pair_that_turns(scaling.number("beta_fast", 32))
    high = pair_that_turns(scaling.number("beta_slow", 1))
    if scaling.boolean("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, dim - 1)
    return np.clip((np.arange(dim // 2) - low) / ((high - low) or 1e-3), 0, 1)


def _llama3_ramp(scaling: Fields, frequencies: np.ndarray, context: int) -> np.ndarray:
    """[dim / 2]: as YaRN's, but linear in the turns that a pair makes in the original context."""
    low = scaling.number("low_freq_factor")
    high = scaling.number("high_freq_factor")
    if high <= low:
        raise scaling.error("high_freq_factor", f"({high}) must exceed low_freq_factor ({low})")
    turns = context * frequencies / (2 * math.pi)
    return np.clip((high - turns) / (high - low), 0, 1)
