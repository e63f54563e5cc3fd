"""The routed experts of a mixture-of-experts layer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.backends import Backend, ChosenBackend, choose_backend, current_card
from pallas_kernels.checks import Arguments
from pallas_kernels.exact import sum_terms
from pallas_kernels.experts import finish, mosaic, xla
from pallas_kernels.experts.packing import GROUP, PER_WORD, Packed
from pallas_kernels.experts.xla import Matrices
from pallas_kernels.project import project
from pallas_kernels.recording import recordable
from pallas_kernels.varying import varying_like


def routed_experts_backend(
    backend: Backend, dtype: DTypeLike, hidden: int, width: int, *, packed: bool
) -> ChosenBackend:
    unsupported = mosaic.why_unsupported(dtype, hidden, width, packed=packed)
    return choose_backend("routed_experts", backend, unsupported=unsupported)


@recordable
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
    inputs = _checked(check, x, expert_ids, routing_weights, gate, up, down)
    with jax.enable_x64(False):
        if _backend(backend, inputs) == "mosaic":
            terms = mosaic.terms(*inputs, card=current_card())
        else:
            terms = xla.expert_terms(*inputs)
        experts = len(jax.tree.leaves(gate)[0])
        total = sum_terms(terms, (inputs.expert_ids >= 0) & (inputs.expert_ids < experts))
        return varying_like(total, *jax.tree.leaves(inputs))


@recordable
def all_experts(
    x: Float[Array, "T hidden"],
    expert_ids: Int[Array, "T k"],
    routing_weights: Float32[Array, "T k"],
    gate: Matrices,
    up: Matrices,
    down: Matrices,
    shared_activations: Float[Array, "T shared"],
    shared_down: Float[Array, "hidden shared"],
    *,
    backend: Backend = "auto",
) -> Float[Array, "T hidden"]:
    """`routed_experts`, plus the shared expert's down projection.

    Here no id may be past the last expert. A negative one adds nothing. `backend` is the
    routed experts'. For few tokens, the shared expert's kernel also adds up their terms.
    """
    check = Arguments("all_experts")
    inputs = _checked(check, x, expert_ids, routing_weights, gate, up, down)
    shared = (
        check.array("shared_activations", shared_activations, "T shared", x.dtype),
        check.array("shared_down", shared_down, "hidden shared", x.dtype),
    )
    with jax.enable_x64(False):
        in_xla = _backend(backend, inputs) == "xla"
        if in_xla:
            terms = xla.expert_terms(*inputs).astype(x.dtype)
        elif finish.fits(len(x), inputs.down, shared_down):
            activations = mosaic.activations(*inputs[:-1])
            out = finish.finish(activations, inputs.expert_ids, inputs.down, *shared)
            return varying_like(out, *jax.tree.leaves(inputs), *shared)
        else:
            terms = mosaic.terms(*inputs, card=current_card())
        terms = varying_like(terms, *jax.tree.leaves(inputs))
        return project(*shared, terms, inputs.expert_ids, backend="xla" if in_xla else "auto")


class _Inputs(NamedTuple):
    x: Array
    expert_ids: Array
    routing_weights: Array
    gate: Any
    up: Any
    down: Any


def _backend(backend: Backend, inputs: _Inputs) -> ChosenBackend:
    sizes = inputs.x.shape[1], jax.tree.leaves(inputs.gate)[0].shape[1]
    packed = isinstance(inputs.gate, Packed)
    return routed_experts_backend(backend, inputs.x.dtype, *sizes, packed=packed)


def _checked(
    check: Arguments, x: Any, expert_ids: Any, routing_weights: Any, gate: Any, up: Any, down: Any
) -> _Inputs:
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
    down = checked("down", down, "hidden", width)
    return _Inputs(x, expert_ids, routing_weights, gate, up, down)
