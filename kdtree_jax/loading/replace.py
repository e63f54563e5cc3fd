"""Replaces a loaded model's arrays one at a time, so that no second model is ever held."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from kdtree_jax.layers.parameter import (
    Parameter,
    declare,
    named_parameters,
    sharding_of,
    with_values,
)
from kdtree_jax.layers.prepare import preparable_modules
from kdtree_jax.loading.float_experts import packed_names, quantize
from kdtree_jax.loading.new_weights import Part
from kdtree_jax.loading.transfer import put_shards


class Replacer:
    """Edits `arrays`, the model's by name. Shapes, dtypes and shardings stay as they are."""

    def __init__(self, declared: Any, arrays: dict[str, Array], mesh: Mesh) -> None:
        self._weights = named_parameters(declared)
        self._arrays = arrays
        self._mesh = mesh
        self._preparable = preparable_modules(declared)

    def replace(self, part: Part, value: Any) -> None:
        if (weight := self._weights.get(part.name)) is None:
            self._replace_float_expert(part, value)
            return
        if part.name not in self._arrays:
            self._replace_rearranged(part.name, self._placed(value, weight, weight.dtype))
            return
        old = self._arrays[part.name]
        if part.expert is None:
            new = _overwritten(old, self._placed(value, weight, old.dtype))
        else:
            matrix = declare(weight.shape[1:], old.dtype, weight.axes[1:])
            new = _with_expert(old, part.expert, self._placed(value, matrix, old.dtype))
        self._arrays[part.name] = new
        new.block_until_ready()

    def _replace_float_expert(self, part: Part, matrix: Any) -> None:
        """It is cast to the loaded scales' dtype, and each device quantises its own share."""
        words, scales = packed_names(part.name)
        dtype = self._arrays[scales].dtype
        declared = declare(matrix.shape, dtype, self._weights[scales].axes[1:])
        packed = quantize(self._placed(matrix, declared, dtype))
        self.replace(Part(words, part.expert), packed.words)
        self.replace(Part(scales, part.expert), packed.scales)

    def _placed(self, value: Any, weight: Parameter, dtype: Any) -> Array:
        """Always a copy, since the caller may go on to change or donate its own array."""
        sharding = sharding_of(weight, self._mesh)
        if isinstance(value, jax.Array) and value.devices() <= sharding.device_set:
            if weight.padding:
                value = jnp.pad(value, ((0, weight.padding), (0, 0)))
            if value.is_fully_addressable == sharding.is_fully_addressable:
                return jax.device_put(jnp.array(value, dtype, copy=True), sharding)
        with ThreadPoolExecutor(len(self._mesh.local_devices)) as pool:
            return put_shards(np.asarray(value), weight, dtype, self._mesh, pool, copy=True)

    def _replace_rearranged(self, name: str, new: Array) -> None:
        """For a weight that loading joined with others or cut up.

        That only moves values about. So preparing its module with ones in its place, and zeros in
        the other such weights, shows where its values went.
        """
        [prefix] = filter(name.startswith, self._preparable)
        module = self._preparable[prefix]

        def prepared(value: Array) -> dict[str, Array]:
            values = {}
            for inner, weight in named_parameters(module).items():
                given = value if prefix + inner == name else self._arrays.get(prefix + inner)
                place = sharding_of(weight, self._mesh)
                zeros = partial(jnp.zeros, weight.shape, weight.dtype, device=place)
                values[inner] = zeros() if given is None else given
            made = named_parameters(with_values(module, values).prepared(self._mesh))
            return {prefix + inner: made[inner][...] for inner in made.keys() - values.keys()}

        places = prepared(jnp.ones_like(new))
        values = prepared(new)
        for made in sorted(values):  # in one order on every host
            old = self._arrays[made]
            merged = jax.device_put(jnp.where(places[made] != 0, values[made], old), old.sharding)
            self._arrays[made] = _overwritten(old, merged).block_until_ready()


@partial(jax.jit, donate_argnums=0, keep_unused=True)
def _overwritten(old: Array, new: Array) -> Array:
    """`new` in `old`'s memory. Arrays that moved would cut a full card's free memory into bits."""
    return new


@partial(jax.jit, donate_argnums=0)
def _with_expert(stack: Array, expert: int, matrix: Array) -> Array:
    return stack.at[expert].set(matrix)
