"""The routed experts of a mixture-of-experts layer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.backends import Backend, ChosenBackend, choose_backend
from pallas_kernels.checks import Arguments
from pallas_kernels.experts import mosaic, xla
from pallas_kernels.experts.packing import GROUP, PER_WORD, Packed
from pallas_kernels.experts.xla import Matrices
from pallas_kernels.varying import varying_like


def routed_experts_backend(
    backend: Backend, dtype: DTypeLike, hidden: int, width: int, *, packed: bool
) -> ChosenBackend:
    unsupported = mosaic.why_unsupported(dtype, hidden, width, packed=packed)
    return choose_backend("routed_experts", backend, unsupported=unsupported)


def routed_experts(
    x: Float[Array, "T hidden"],
    expert_ids: Int[Array, "T k"],
    routing_weights: Float32[Array, "T k"],
    gate: Matrices,
    up: Matrices,
    down: Matrices,
    *,
    backend: Backend = "auto",
) -> Float32[Array, "T hidden"]:
    """Each token's weighted sum of `down(silu(gate(x)) * up(x))` over its chosen experts.

    Args:
        x: the tokens, bfloat16 or float32.
        expert_ids: distinct within a token. An id out of range, such as -1, adds nothing.
        routing_weights: one for each choice.
        gate, up: [experts, width, hidden], all three either `Packed` or of x's dtype.
        down: [experts, hidden, width].
        backend: "mosaic" (bfloat16 and `Packed`), "xla", or "auto" for Mosaic where it can run.
    """
    check = Arguments("routed_experts")
    x = check.array("x", x, "T hidden", jnp.bfloat16, jnp.float32)
    expert_ids = check.integers("expert_ids", expert_ids, "T k")
    routing_weights = check.array("routing_weights", routing_weights, "T k", jnp.float32)
    packed, hidden = isinstance(gate, Packed), x.shape[1]

    def checked(name: str, value: Any, rows: str, columns: int) -> Matrices:
        if not packed:
            return check.array(name, value, f"experts {rows} {columns}", x.dtype)
        if not isinstance(value, Packed) or columns % GROUP:
            raise TypeError(f"routed_experts: {name} must be Packed in groups of {GROUP}")
        words, groups = (f"experts {rows} {columns // size}" for size in (PER_WORD, GROUP))
        return Packed(
            check.array(f"{name}.words", value.words, words, jnp.int32),
            check.array(f"{name}.scales", value.scales, groups, jnp.floating),
        )

    gate, up = checked("gate", gate, "width", hidden), checked("up", up, "width", hidden)
    width = jax.tree.leaves(gate)[0].shape[1]
    inputs = x, expert_ids, routing_weights, gate, up, checked("down", down, "hidden", width)
    run: Callable[..., Array] = xla.routed_experts
    if routed_experts_backend(backend, x.dtype, hidden, width, packed=packed) == "mosaic":
        if {leaf.dtype.name for leaf in jax.tree.leaves(inputs[3:])} != {"int32", "bfloat16"}:
            raise TypeError("routed_experts: the mosaic back end needs bfloat16 scales")
        run = mosaic.routed_experts
    with jax.enable_x64(False):
        return varying_like(run(*inputs), *jax.tree.leaves(inputs))
