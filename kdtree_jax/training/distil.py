"""Teaches a drafter the target's distribution after the tokens of some answers."""

import math
from collections.abc import Container, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float32, Int32

from kdtree_jax.decode.weights import Weights
from kdtree_jax.drafters import build_trained_drafter
from kdtree_jax.drafters.dflash import DFlash
from kdtree_jax.drafters.dflash_config import DFlashConfig
from kdtree_jax.layers.parameter import Parameter, named_parameters
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.loading.stored import HEAD, NamedArrays
from kdtree_jax.runner.compiler import GPU_COMPILER_OPTIONS
from kdtree_jax.sharding import MESH_AXIS, REPLICATED, partition_spec
from kdtree_jax.targets.protocol import Target
from kdtree_jax.training.batches import Batch, Chat, in_groups, pack
from kdtree_jax.training.blocks import block_states, tables_of
from kdtree_jax.training.optimize import SLOT_DECAY, Parameters, Schedule, as_model, make_optimizer
from kdtree_jax.training.teacher import States, Teacher

NEW_WEIGHTS_RATE = 6e-4
_FROZEN = HEAD, "d2t"  # a reduced vocabulary's head is a copy of the target's rows
_TOKENS_AN_ANCHOR = 4
# A group is the anchors whose logits and attention scores are in memory at once. Small groups
# leave a GPU idle, and the scores grow with the batch.
_GROUP_SIZES = 64, 256
_GROUP_TIMES_TOKENS = 2**20
# Without this, a GPU adds gradients in any order, and a resumed run would drift from a whole one.
_GPU_OPTIONS = GPU_COMPILER_OPTIONS | {"xla_gpu_deterministic_ops": True}


class Learner(NamedTuple):
    """All that a step changes."""

    parameters: Parameters
    optimizer: Any


class _Lesson(NamedTuple):
    """All that a step only reads."""

    frozen: Parameters
    target_arrays: list[Array]
    batch: Batch
    states: States
    anchors: Int32[Array, "groups group"]


_Context = tuple[Float32[Array, "1 T width"], ...]  # each layer's keys and values


class _Drafts(NamedTuple):
    """What a group of anchors gives, with the true token before each position."""

    drafter: DFlash
    stages: tuple[Float32[Array, "group D vocab"], ...]  # the drafter's logits
    places: Int32[Array, "group D"]  # of the token before each drafted position


class Distiller:
    """The weights, in float32, and the optimiser are split over the target's devices."""

    def __init__(
        self,
        weights: Weights,
        config: DFlashConfig,
        initial: NamedArrays,
        added: Container[str],
        schedule: Schedule,
    ) -> None:
        """`added` are new weights on a trained drafter. `schedule.batch_size` is in tokens."""
        self._schedule = schedule
        self._empty = build_trained_drafter(config, Runtime(weights.target.runtime.dtype, 1, "xla"))
        self._teacher = Teacher(weights, config.tap_ids, schedule.batch_size)
        self._target_arrays, self._target_structure = jax.tree.flatten(weights.target)
        anchors = schedule.batch_size // _TOKENS_AN_ANCHOR
        group = min(
            anchors, int(np.clip(_GROUP_TIMES_TOKENS // schedule.batch_size, *_GROUP_SIZES))
        )
        self._anchors_shape = -(-anchors // group), group

        declared = named_parameters(self._empty)
        self._frozen: Parameters = {}
        parameters: Parameters = {}
        for name, value in initial:
            weight = declared[name]
            side, dtype = (self._frozen, weight.dtype) if name in _FROZEN else (parameters, "f4")
            whole = value.astype(dtype, copy=False)
            split = _split(weight, weights.mesh)
            side[name] = jax.make_array_from_callback(whole.shape, split, whole.__getitem__)
        boost = max(NEW_WEIGHTS_RATE / schedule.learning_rate, 1)
        self._optimizer = optax.chain(
            make_optimizer(parameters, schedule),
            optax.masked(optax.scale(boost), {name: name in added for name in parameters}),
        )
        # Each of the optimiser's moments is placed as its weight is.
        placed: Any = {name: value.sharding for name, value in parameters.items()}
        replicated = NamedSharding(weights.mesh, REPLICATED)
        moments = jax.tree.map_with_path(
            lambda path, _: placed.get(getattr(path[-1], "key", ""), replicated),
            jax.eval_shape(self._optimizer.init, parameters),
        )
        jit = partial(jax.jit, compiler_options=_GPU_OPTIONS if weights.on_gpu else None)
        self.learner = Learner(
            parameters, jit(self._optimizer.init, out_shardings=moments)(parameters)
        )
        results = Learner(placed, moments), replicated
        self._step = jit(self._learn, donate_argnums=0, out_shardings=results)
        self._chains = jit(self._count_right_drafts)

    def step(self, chats: Sequence[Chat], index: int) -> Float32[Array, ""]:
        """Returns the loss, without waiting for it."""
        batch = pack(chats, self._schedule.batch_size)
        rng = np.random.default_rng([self._schedule.seed, index, 1])
        anchors = rng.permutation(np.flatnonzero(batch.to_come))[: math.prod(self._anchors_shape)]
        self.learner, loss = self._step(
            self.learner, self._lesson(batch, self._teacher(batch), anchors)
        )
        return loss

    def acceptance(self, chats: Sequence[Chat]) -> float:
        """The tokens a round that its greedy chain would give on these answers."""
        tokens = rounds = 0
        most = math.prod(self._anchors_shape)
        for group in in_groups(chats, self._schedule.batch_size):
            batch = pack(group, self._schedule.batch_size)
            states = self._teacher(batch)
            places = np.flatnonzero(batch.to_come)
            right = np.zeros_like(batch.to_come)
            for first in range(0, len(places), most):
                anchors = places[first : first + most]
                counts = self._chains(self.learner.parameters, self._lesson(batch, states, anchors))
                right[anchors] = np.ravel(counts)[: len(anchors)]
            next_root = 0
            for place in places:
                if place >= next_root:
                    next_root = place + min(right[place] + 1, batch.to_come[place])
                    rounds += 1
            tokens += len(places)
        return tokens / rounds

    def arrays(self) -> NamedArrays:
        """The drafter, in the dtype that it was computed in."""
        values = self.learner.parameters | self._frozen
        for name, weight in named_parameters(self._empty).items():
            yield name, np.asarray(values[name]).astype(weight.dtype)

    def _lesson(self, batch: Batch, states: States, anchors: np.ndarray) -> _Lesson:
        # Nothing follows the batch's last token, so as an anchor it counts for nothing.
        padded: Any = np.full(self._anchors_shape, len(batch.tokens) - 1, np.int32)
        padded.flat[: len(anchors)] = anchors
        return _Lesson(self._frozen, self._target_arrays, batch, states, padded)

    def _learn(self, learner: Learner, lesson: _Lesson) -> tuple[Learner, Float32[Array, ""]]:
        """The groups take turns, and their gradients add up in float32."""
        parameters = learner.parameters
        context, from_context = jax.vjp(partial(self._context, lesson=lesson), parameters)
        depths = jnp.arange(self._empty.depth)
        weights = self._in_answer(lesson, lesson.anchors) * jnp.exp(-depths / SLOT_DECAY)

        def add_group(sums: Any, group: tuple[Array, Array]) -> tuple[Any, Array]:
            loss_and_gradients = jax.value_and_grad(self._cross_entropy, argnums=(0, 1))
            loss, gradients = loss_and_gradients(parameters, context, lesson, *group)
            return optax.tree.add(sums, gradients), loss

        zeros = optax.tree.zeros_like((parameters, context))
        groups = lesson.anchors, weights / weights.sum()
        (gradients, context_gradients), losses = lax.scan(add_group, zeros, groups)
        gradients = optax.tree.add(gradients, *from_context(context_gradients))
        updates, moments = self._optimizer.update(gradients, learner.optimizer, parameters)
        return Learner(optax.apply_updates(parameters, updates), moments), losses.sum()

    def _cross_entropy(
        self,
        parameters: Parameters,
        context: _Context,
        lesson: _Lesson,
        anchors: Int32[Array, "group"],
        weights: Float32[Array, "group D"],
    ) -> Float32[Array, ""]:
        drafter, stages, places = self._draft(parameters, context, lesson, anchors)
        wanted = jax.nn.softmax(self._tables(lesson).logits(lesson.states.final[places]))
        if drafter.config.has_own_head:
            wanted = wanted[..., drafter.target_ids(jnp.arange(drafter.config.draft_vocab_size))]
        total = jnp.float32(0)
        for logits in stages:
            log_probs = jnp.where(logits == -jnp.inf, 0, jax.nn.log_softmax(logits))
            total -= (weights * (wanted * log_probs).sum(-1)).sum()
        return total

    def _count_right_drafts(
        self, parameters: Parameters, lesson: _Lesson
    ) -> Int32[Array, "groups group"]:
        context = self._context(parameters, lesson)

        def count(anchors: Int32[Array, "group"]) -> Int32[Array, "group"]:
            drafter, stages, places = self._draft(parameters, context, lesson, anchors)
            drafts = drafter.target_ids(stages[-1].argmax(-1))
            following = jnp.take(lesson.batch.tokens, places + 1, mode="clip")
            return jnp.cumprod(self._in_answer(lesson, anchors) & (drafts == following), -1).sum(-1)

        return lax.map(count, lesson.anchors)

    def _context(self, parameters: Parameters, lesson: _Lesson) -> _Context:
        drafter = as_model(self._empty, parameters | lesson.frozen)
        taps = [tap[None] for tap in lesson.states.taps]
        entries = drafter.context_kv(taps, jnp.asarray(lesson.batch.positions)[None])
        return tuple(each.astype(jnp.float32) for each in entries)

    def _draft(
        self,
        parameters: Parameters,
        context: _Context,
        lesson: _Lesson,
        anchors: Int32[Array, "group"],
    ) -> _Drafts:
        drafter = as_model(self._empty, parameters | lesson.frozen)
        target = self._tables(lesson)
        tokens, positions, _ = map(jnp.asarray, lesson.batch)
        row = tokens[None], positions[None], context, anchors[None]
        states = block_states(drafter, target, *row)[0]
        places = jnp.minimum(anchors[:, None] + jnp.arange(drafter.depth), len(tokens) - 1)
        return _Drafts(drafter, drafter.logits_after(target, states, tokens[places]), places)

    def _in_answer(
        self, lesson: _Lesson, anchors: Int32[Array, "*shape"]
    ) -> Bool[Array, "*shape D"]:
        """Whether each drafted position is still in its answer."""
        return jnp.arange(self._empty.depth) < jnp.asarray(lesson.batch.to_come)[anchors][..., None]

    def _tables(self, lesson: _Lesson) -> Target:
        return tables_of(jax.tree.unflatten(self._target_structure, lesson.target_arrays))


def _split(weight: Parameter, mesh: Mesh) -> NamedSharding:
    """As when it drafts. A matrix that would be whole then is split too, where its shape allows."""
    declared = [axis for axis, name in enumerate(partition_spec(weight.axes)) if name]
    for axis in (*declared, *range(weight.ndim)) if weight.ndim > 1 else ():
        if weight.shape[axis] % mesh.size == 0:
            return NamedSharding(mesh, PartitionSpec(*[None] * axis, MESH_AXIS))
    return NamedSharding(mesh, REPLICATED)
