"""A router's choice of experts."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.backends import Backend, ChosenBackend, choose_backend
from pallas_kernels.checks import Arguments
from pallas_kernels.recording import recordable
from pallas_kernels.route import mosaic, xla
from pallas_kernels.varying import varying_like


def route_backend(backend: Backend) -> ChosenBackend:
    return choose_backend("route", backend)


@recordable
def route(
    logits: Float32[Array, "T experts"],
    bias: Float32[Array, "#T experts"],
    live: Bool[Array, "T"],
    *,
    topk: int,
    normalize: bool,
    scaling: float,
    backend: Backend = "auto",
) -> tuple[Int32[Array, "T k"], Float32[Array, "T k"]]:
    """Each token's `topk` experts by score plus bias, ties to the lowest id, and their weights.

    A score is the logit's sigmoid. A weight is the expert's score, over the chosen scores' sum if
    `normalize`, times `scaling`. A token that is not `live` gets the id -1 throughout.
    """
    check = Arguments("route")
    inputs = (
        check.array("logits", logits, "T experts", jnp.float32),
        check.array("bias", bias, "1 experts" if len(bias) == 1 else "T experts", jnp.float32),
        check.array("live", live, "T", jnp.bool_),
    )
    topk = check.static_int("topk", topk, 1, logits.shape[1])
    choose = {"mosaic": mosaic.route, "xla": xla.route}[route_backend(backend)]
    with jax.enable_x64(False):
        return varying_like(choose(*inputs, topk, normalize, scaling), *inputs)
