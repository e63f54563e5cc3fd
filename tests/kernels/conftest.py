import jax
import jax.numpy as jnp
import pytest
from jax._src.pallas.mosaic_gpu.core import WGMMAAbstractAccumulatorRef
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import backends
from pallas_kernels.attention import latent, merge, mergeable
from pallas_kernels.fp8 import tiles
from tests.support import fp8_tiles, lanes


def _mma(total, left, right):
    return total + left.astype(jnp.float32) @ right.astype(jnp.float32)


def _wgmma(accumulator, left, right):
    accumulator[...] = _mma(accumulator[...], left[...], right[...])


def _run_state_as_scoped(body):
    def run(states):
        def scoped(*accumulators):
            for accumulator, state in zip(accumulators, states, strict=True):
                accumulator[...] = state
            body(accumulators)
            return [accumulator[...] for accumulator in accumulators]

        return pl.run_scoped(scoped, *(plgpu.ACC(state.shape, state.dtype) for state in states))

    return run


@pytest.fixture(params=["xla", "mosaic"])
def backend(request, monkeypatch):
    """Runs a test on each back end. Mosaic is compiled on a GPU and interpreted elsewhere."""
    if request.param == "xla" or backends.gpu_generation():
        yield request.param
        return
    request.getfixturevalue("pretend_hopper")
    # The interpreter has no rule for mma, for wgmma from registers, for run_state or for a store
    # to an accumulator. It keeps accumulators in ordinary buffers, which these stand-ins use.
    monkeypatch.delattr(WGMMAAbstractAccumulatorRef, "_setitem")
    monkeypatch.setattr(plgpu.ACC, "init", lambda value: value)
    monkeypatch.setattr(pl, "run_state", _run_state_as_scoped)
    monkeypatch.setattr(plgpu, "mma", _mma)
    monkeypatch.setattr(plgpu, "wgmma", _wgmma)
    monkeypatch.setattr(tiles, "start_rotary_keys", fp8_tiles.start_rotary_keys)
    monkeypatch.setattr(tiles, "widen", fp8_tiles.widen)
    # Attention's first kernel is interpreted, and the one after it has inline PTX.
    monkeypatch.setattr(merge, "merge", lanes.emulated()(merge.merge))
    monkeypatch.setattr(latent, "unabsorb", lanes.emulated()(latent.unabsorb))
    monkeypatch.setattr(mergeable, "unabsorb_parts", lanes.emulated()(mergeable.unabsorb_parts))
    with plgpu.force_gpu_interpret_mode():
        yield request.param


@pytest.fixture
def lanes_backend(backend):
    """Like `backend`, for a kernel that Pallas cannot interpret because it has inline PTX."""
    if backend == "mosaic" and jax.default_backend() == "cpu":
        with lanes.emulated():
            yield backend
    else:
        yield backend


@pytest.fixture
def without_wgmma(monkeypatch):
    """Makes the kernels take the paths of an RTX PRO 6000, which Hopper can run too."""
    return lambda: monkeypatch.setattr(backends, "gpu_generation", lambda: 12)


@pytest.fixture
def skip_if_interpreted(backend):
    def skip(reason):
        if backend == "mosaic" and jax.default_backend() == "cpu":
            pytest.skip(reason)

    return skip
