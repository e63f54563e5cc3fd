"""The optimisation loop that both stages use, over float32 copies of a model's weights."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float32, PRNGKeyArray

from kdtree_jax.errors import UserError
from kdtree_jax.layers.parameter import named_parameters, with_values
from kdtree_jax.loading.dummy import random_arrays
from kdtree_jax.loading.stored import NamedArrays
from kdtree_jax.sharding import make_mesh

Parameters = dict[str, Array]
# (parameters, data, key) -> the loss, and steps to add to parameters that have no gradient
Objective = Callable[[Parameters, Any, PRNGKeyArray], tuple[Float32[Array, ""], Parameters]]
_REPORTS = 20
# A slot counts only if all before it were right, so the loss weights fall off along the block.
SLOT_DECAY = 4.0


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int
    learning_rate: float
    seed: int


def initial_parameters(model: Any, seed: int) -> Parameters:
    parameters: Any = dict(initial_arrays(model, seed))
    return parameters


def initial_arrays(model: Any, seed: int) -> NamedArrays:
    """Random values for a float32 model. Each block starts by adding little to the stream."""
    outputs = ("o_proj.weight", "down_proj.weight")
    for name, array in random_arrays(model, make_mesh(1), seed):
        yield name, np.asarray(array) * (0.2 if name.endswith(outputs) else 1)


def as_model[M](model: M, parameters: Parameters) -> M:
    weights = named_parameters(model).items()
    return with_values(model, {name: parameters[name].astype(w.dtype) for name, w in weights})


def make_optimizer(parameters: Parameters, schedule: Schedule) -> Any:
    """AdamW, with a short warm-up and a cosine decay."""
    warmup = schedule.steps // 40
    rate = optax.warmup_cosine_decay_schedule(0, schedule.learning_rate, warmup, schedule.steps)
    decays = {name: value.ndim > 1 and "embed" not in name for name, value in parameters.items()}
    return optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95, weight_decay=0.1, mask=decays)
    )


def optimize(
    objective: Objective, parameters: Parameters, data: Any, schedule: Schedule, mesh: Mesh
) -> Parameters:
    optimizer = make_optimizer(parameters, schedule)
    # Flattening NNX modules on every step would take longer than the step.
    arrays, structure = jax.tree.flatten(data)

    replicated = NamedSharding(mesh, PartitionSpec())

    @partial(jax.jit, donate_argnums=0, out_shardings=replicated)
    def step(carry: tuple[Parameters, Any], arrays: list[Array], index: int) -> tuple[Any, Array]:
        parameters, state = carry
        key = jax.random.fold_in(jax.random.key(schedule.seed), index)
        data = jax.tree.unflatten(structure, arrays)
        (loss, nudges), gradients = jax.value_and_grad(objective, has_aux=True)(
            parameters, data, key
        )
        updates, state = optimizer.update(gradients, state, parameters)
        return (optax.apply_updates(parameters, updates | nudges), state), loss

    # Placed as `step` will return them, so that it compiles once.
    carry = jax.device_put((parameters, jax.jit(optimizer.init)(parameters)), replicated)
    start = time.perf_counter()
    losses = []
    for index in range(schedule.steps):
        carry, loss = step(carry, arrays, index)
        losses.append(loss)
        if index in (0, schedule.steps - 1) or len(losses) >= schedule.steps / _REPORTS:
            recent = jax.device_get(losses[-50:])
            losses = []
            mean = sum(recent) / len(recent)
            seconds = time.perf_counter() - start
            print(
                f"step {index + 1}: loss {mean:.3f}, {seconds:.1f} s", file=sys.stderr, flush=True
            )
            if not math.isfinite(mean):
                raise UserError("training diverged; lower --learning-rate")
    return carry[0]
