"""One layer with random weights, and the float32 result to hold its kernels to."""

import jax.numpy as jnp
import numpy as np

from kdtree_jax.layers.parameter import named_parameters, with_values
from kdtree_jax.layers.prepare import prepare_weights
from kdtree_jax.layers.stream import Stream
from kdtree_jax.loading.dummy import with_random_weights
from kdtree_jax.sharding import make_mesh
from tests.support import bundles


def with_weights(layer):
    return with_random_weights(layer, make_mesh(1))


def prepared(layer):
    return prepare_weights(layer, make_mesh(1))


def with_weights_of(layer, declared):
    """`declared` with `layer`'s values, each in its own dtype."""
    values = named_parameters(layer)
    weights = named_parameters(declared).items()
    return with_values(declared, {name: values[name][...].astype(w.dtype) for name, w in weights})


def random_stream(tokens, hidden, dtype):
    return Stream(*jnp.asarray(np.random.RandomState(0).randn(2, tokens, hidden), dtype))


def widened(stream):
    return Stream(stream.total().astype(jnp.float32))


def error_of_addition(before, after, expected):
    """The error in what a layer added, since the stream itself would hide it."""
    start = np.float64(before.total())
    added, expected = (np.float64(x) + np.float64(y) - start for x, y in (after, expected))
    return bundles.relative_error(added, expected)


def lowered_for_a_gpu(function, *arguments):
    return function.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
