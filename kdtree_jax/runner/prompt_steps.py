"""The steps that take a prompt from its first page to its first token."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from kdtree_jax.decode.choose import choose_tokens
from kdtree_jax.decode.commit import emit
from kdtree_jax.decode.packed_prefill import Tiles, prefill_tiles
from kdtree_jax.decode.round import Nodes, nodes_to_verify
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.score import score_tiles
from kdtree_jax.decode.setting_checks import MAX_BIASES
from kdtree_jax.decode.state import LogitEdits, Rows, Status, edits_of, sampler_of
from kdtree_jax.decode.weights import Caches, Weights
from kdtree_jax.layers import context_parallel
from kdtree_jax.layers.cache import NO_PAGE, Pages, Prompts
from kdtree_jax.layers.sampler import Choice, Sampler
from kdtree_jax.runner.buckets import LONG_PASS, Mode, RoundSize
from kdtree_jax.runner.masks import Masks
from kdtree_jax.runner.report import Report, make_report, pack_scores
from kdtree_jax.runner.round_steps import Seats
from kdtree_jax.runner.step import Limits, Needs, State, Step, host_array, scatter, with_settings
from kdtree_jax.scheduler.image_rows import NO_ROW
from kdtree_jax.scheduler.plan import Start, Tile
from kdtree_jax.scheduler.sequence import Sequence
from pallas_kernels.attention.geometry import PAGE_SIZE
from pallas_kernels.trees import PAD


@dataclass(frozen=True)
class PrefillStep(Step):
    """Computes and caches some pages, of any prompts. The long pass takes those of one."""

    tiles: int
    needs = Needs.LAYERS
    reads: ClassVar[tuple[str, ...]] = ("image_table",)
    writes: ClassVar[tuple[str, ...]] = "target_cache", "drafter_cache", "prefilled"

    def inputs(
        self, limits: Limits, tiles: list[Tile], image_rows: Int32[Any, "_ 64"] | None = None
    ) -> Tiles:
        token_ids: Any = np.full((self.tiles, PAGE_SIZE), PAD, np.int32)
        starts: Any = np.zeros(self.tiles, np.int32)
        for index, (sequence, page) in enumerate(tiles):
            tokens = sequence.page_tokens(page)
            token_ids[index, : len(tokens)] = tokens
            starts[index] = page * PAGE_SIZE
        sequences = [tile.sequence for tile in tiles]
        prompts = Prompts.ONE if self.tiles * PAGE_SIZE == LONG_PASS else Prompts.ANY
        assert prompts == Prompts.ANY or len(set(sequences)) <= 1
        rows: Any = np.full_like(token_ids, NO_ROW) if limits.takes_images else None
        if image_rows is not None:
            rows[: len(tiles)] = image_rows
        return Tiles(token_ids, starts, limits.page_table(sequences, self.tiles), rows, prompts)

    def idle_inputs(self, limits: Limits) -> tuple[Any, ...]:
        return (self.inputs(limits, []),)

    def __call__(self, weights: Weights, state: State, inputs: Any) -> tuple[State, Array]:
        """Its report only gives the host something to wait for."""
        return self._run(weights, state, *inputs)

    def _run(
        self, weights: Weights, state: State, tiles: Tiles, nodes: Nodes | None = None
    ) -> tuple[State, Array]:
        caches, out = prefill_tiles(weights, state.caches, tiles, state.image_table, nodes)
        prefilled = state.prefilled.at[: self.tiles].set(out.hidden)
        verified = out.verified or state.verified
        state = state.with_caches(caches)._replace(prefilled=prefilled, verified=verified)
        return state, tiles.starts


@dataclass(frozen=True)
class MixedStep(PrefillStep):
    """A prefill pass that is also a round's verify stage.

    With empty seats it only prefills, so one program serves both uses of its size.
    """

    size: RoundSize
    reads = *PrefillStep.reads, "slots", "tree"
    writes = *PrefillStep.writes, "verified"

    def idle_inputs(self, limits: Limits) -> tuple[Any, ...]:
        return self.inputs(limits, []), Seats.of(limits, [], self.size.rows)

    def __call__(
        self, weights: Weights, state: State, inputs: tuple[Tiles, Seats]
    ) -> tuple[State, Array]:
        tiles, seats = inputs
        nodes = nodes_to_verify(self.size.tree, seats.rows(state), state.tree)
        return self._run(weights, state, tiles, nodes)


@dataclass(frozen=True)
class ScoreStep(Step):
    """Gives the log-probabilities of the prompt tokens that the last prefill pass predicts."""

    tiles: int
    needs = Needs.HEAD
    reads = ("prefilled",)

    def inputs(self, tiles: list[Tile]) -> Int32[Any, "tiles 64"]:
        next_ids = np.zeros((self.tiles, PAGE_SIZE), np.int32)
        for index, (sequence, page) in enumerate(tiles):
            tokens = sequence.tokens_to_score(page)
            next_ids[index, : len(tokens)] = tokens
        return next_ids

    def idle_inputs(self, limits: Limits) -> tuple[Any]:
        return (self.inputs([]),)

    def __call__(
        self, weights: Weights, state: State, inputs: tuple[Int32[Array, "tiles 64"]]
    ) -> tuple[State, Int32[Array, "tiles 64 1+2*K"]]:
        hidden = state.prefilled[: self.tiles]
        scores = weights.read_sharded(
            lambda weights, _, arrays: score_tiles(weights.target, *arrays),
            state.caches,
            (hidden, *inputs),
        )
        return state, pack_scores(scores)


class PageCopy(NamedTuple):
    source: Int32[Array, ""]
    destination: Int32[Array, ""]


@dataclass(frozen=True)
class CopyStep(Step):
    """Gives a prompt its own copy of a last page that an equal prompt has computed."""

    needs = Needs.DRAFTER
    writes = "target_cache", "drafter_cache"

    def inputs(self, source: int, destination: int) -> PageCopy:
        return PageCopy(host_array(source), host_array(destination))

    def idle_inputs(self, limits: Limits) -> tuple[PageCopy]:
        return (self.inputs(0, NO_PAGE),)

    def __call__(
        self, weights: Weights, state: State, inputs: tuple[PageCopy]
    ) -> tuple[State, None]:
        caches, _ = weights.run_sharded(_copy_page, state.caches, *inputs)
        return state.with_caches(caches), None


def _copy_page(weights: Weights, caches: Caches, copy: PageCopy) -> tuple[Caches, None]:
    def on_each_device(pages: Pages) -> Pages:
        return pages.at[copy.destination].set(pages[copy.source], mode="drop")

    runtime = weights.target.runtime
    if not runtime.splits_cache:
        return jax.tree.map(on_each_device, caches), None
    target = context_parallel.copy_page(caches.target, *copy, runtime)
    return Caches(target, jax.tree.map(on_each_device, caches.drafter)), None


class NewRow(NamedTuple):
    slot: Int32[Array, "1"]
    tile: Int32[Array, "1"]  # of the last prefill pass, with the row's last token
    row: Rows
    settings: tuple[Sampler, LogitEdits]

    @classmethod
    def of(cls, limits: Limits, start: Start) -> "NewRow":
        sequence = start.sequence
        params = sequence.params
        tokens: Any = np.zeros((1, limits.max_model_len), np.int32)
        tokens[0, : len(sequence.token_ids)] = sequence.token_ids
        stops: Any = np.zeros((1, limits.vocab_size), bool)
        stops[0, list(params.stop_token_ids)] = True
        if not params.ignore_eos:
            stops[0, [each for each in limits.stop_token_ids if each < limits.vocab_size]] = True
        row = Rows(
            tokens=tokens,
            lengths=host_array([len(sequence.token_ids)]),
            prompt_lengths=host_array([sequence.prompt_length]),
            output_lengths=host_array([sequence.output_length]),
            output_limits=host_array([sequence.max_length - sequence.prompt_length]),
            stops=stops,
            page_table=host_array([[]]),
            status=host_array([Status.PREFILL]),
            skips_draft=host_array([False], bool),
        )
        edits = edits_of(params, limits.stop_token_ids, MAX_BIASES, np)
        if sequence.matcher is not None:  # then its masks enforce `min_tokens`
            edits = edits._replace(min_tokens=host_array(0))
        settings = jax.tree.map(lambda array: array[None], (sampler_of(params, np), edits))
        slot = limits.slots if sequence.slot is None else sequence.slot
        return cls(host_array([slot]), host_array([start.tile]), row, settings)

    @classmethod
    def idle(cls, limits: Limits) -> "NewRow":
        return cls.of(limits, Start(Sequence.of(0, 0, [0], SamplingParams(), context=2), tile=0))


@dataclass(frozen=True)
class StartStep(Step):
    """Chooses the token after a finished prefill, and puts the row in its slot."""

    mode: Mode
    needs = Needs.HEAD
    reads = ("prefilled",)
    writes = "slots", "settings"

    def idle_inputs(self, limits: Limits) -> tuple[NewRow, Masks]:
        return NewRow.idle(limits), Masks.allow_all(1, 1, limits.vocab_size)

    def __call__(
        self, weights: Weights, state: State, inputs: tuple[NewRow, Masks]
    ) -> tuple[State, Report]:
        def choose(weights: Weights, _: Caches, arrays: tuple[Array, Rows, Array]) -> Choice:
            hidden, row, barred = arrays
            return choose_tokens(weights.target, hidden, row.lengths[:, None], row, None, barred)

        new, masks = inputs
        last = state.prefilled[new.tile, (new.row.lengths - 1) % PAGE_SIZE][:, None]
        arrays = last, with_settings(new.row, new.settings, self.mode), masks.barred
        choice = weights.read_sharded(choose, state.caches, arrays)
        row, counts = emit(new.row, choice, offered=jnp.ones(1, jnp.int32))
        slots, settings = scatter((state.slots, state.settings), new.slot, (row, new.settings))
        report = make_report(row.status, counts, choice, path=jnp.zeros((1, 1), jnp.int32))
        return state._replace(slots=slots, settings=settings), report
