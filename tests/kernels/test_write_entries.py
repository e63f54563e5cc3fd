import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.write_entries import write_entries
from tests.support import bundles


def arguments(bundle, dtype):
    cache, entries = (jnp.asarray(bundle[name], dtype) for name in ("cache", "entries"))
    return list(cache), entries, bundle["sources"], bundle["pages"], bundle["rows"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", bundles.names("write"))
def test_bundle(name, dtype, lanes_backend):
    bundle = bundles.read(name)
    inputs = arguments(bundle, dtype)
    written = write_entries(*inputs, backend=lanes_backend)
    np.testing.assert_array_equal(np.float16(written), bundle["out"], strict=True)
    np.testing.assert_array_equal(np.float16(inputs[0]), bundle["cache"])  # it was not donated


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(("layers", "width", "kernels"), [(5, 576, 1), (1, 576, 0), (5, 572, 0)])
def test_it_is_one_kernel_where_that_fits(layers, width, kernels, x64, pretend_hopper):
    bundle = bundles.read("write_latent")
    bundle |= {name: bundle[name][:layers, ..., :width] for name in ("cache", "entries")}
    with jax.enable_x64(x64):
        traced = jax.jit(lambda: write_entries(*arguments(bundle, "bfloat16"))).trace()
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("call @mosaic_gpu") == kernels


@pytest.mark.gpu
def test_many_tokens_are_written_in_place_past_two_to_the_31_values():
    pages, tokens = 2**31 // (64 * 576) + 2, 2**16 + 64
    cache = [jnp.zeros((pages, 64, 576), jnp.bfloat16) for _ in range(2)]
    entries = jax.random.normal(jax.random.key(0), (2, tokens, 576), jnp.bfloat16)
    addresses = [layer.unsafe_buffer_pointer() for layer in cache]
    sources = np.arange(tokens)
    places = np.divmod(pages * 64 - tokens + sources, 64)
    written = jax.jit(write_entries, donate_argnums=0)(cache, entries, sources, *places)
    assert [layer.unsafe_buffer_pointer() for layer in written] == addresses
    for layer, new in zip(written, entries, strict=True):
        np.testing.assert_array_equal(layer[-tokens // 64 :].reshape(new.shape), new)
        assert not layer[:2].any()
