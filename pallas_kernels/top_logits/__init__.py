"""Each row's largest logits and its logsumexp."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from pallas_kernels.backends import Backend, ChosenBackend, choose_backend
from pallas_kernels.checks import Arguments
from pallas_kernels.recording import recordable
from pallas_kernels.top_logits import mosaic, xla
from pallas_kernels.varying import varying_like


def top_logits_backend(backend: Backend) -> ChosenBackend:
    return choose_backend("top_logits", backend)


@recordable
def top_logits(
    logits: Float32[Array, "rows V"], *, topk: int, backend: Backend = "auto"
) -> tuple[Float32[Array, "rows K"], Int32[Array, "rows K"], Float32[Array, "rows"]]:
    """The `topk` largest values in descending order, their columns, and the logsumexp.

    Equal values come in the order of their columns. NaN counts as -inf, and -0.0 as 0.0.
    """
    check = Arguments("top_logits")
    logits = check.array("logits", logits, "rows V", jnp.float32)
    topk = check.static_int("topk", topk, 1, logits.shape[1])
    select = {"mosaic": mosaic.top_logits, "xla": xla.top_logits}[top_logits_backend(backend)]
    with jax.enable_x64(False):
        cleaned = jnp.where(jnp.isnan(logits), -jnp.inf, jnp.where(logits == 0, 0, logits))
        return varying_like(select(cleaned, topk), logits)
