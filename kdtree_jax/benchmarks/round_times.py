"""One request's round and prefill in milliseconds, by stage. By default: Kimi K2.6 as rank 0 of 8,
on dummy weights and mocked collectives, so the times leave out communication."""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from kdtree_jax.benchmarks import pretrained_baseline, timing
from kdtree_jax.benchmarks.rank_zero import act_as_rank_zero, add_mock_flag
from kdtree_jax.benchmarks.round_inputs import count_experts, with_seeded_choices
from kdtree_jax.benchmarks.round_stages import bytes_read, microseconds_by_stage
from kdtree_jax.cli.command import note
from kdtree_jax.cli.model_flags import make_setup
from kdtree_jax.decode.prefill import GPU_PREFILL_CHUNK
from kdtree_jax.decode.sampling import SamplingParams
from kdtree_jax.decode.state import DecodeState, Rows, Status
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.decode.weights import Weights
from kdtree_jax.engine.programs import Pass, Programs
from kdtree_jax.engine.request import Request
from kdtree_jax.engine.sizes import GPU_BUDGETS, GPU_ROUNDS
from kdtree_jax.errors import require_int
from kdtree_jax.layers.cache import pages_for

_TIMED, _PROFILED = 8, 3  # dispatches
_TOKEN_IDS = 1000  # all on rank 0's slice of the embedding
_ROOM = 128  # for a dispatch's tokens


class _Job(NamedTuple):
    size: Pass
    sampled: bool = False

    @property
    def label(self) -> str:
        if isinstance(self.size, int):
            return "prefill"
        label = f"budget {self.size.budget}" if self.size.budget else "plain"
        return f"{label}, sampled" if self.sampled else label


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_mock_flag(parser)
    add("--budgets", type=int, nargs="+", default=GPU_BUDGETS)
    add("--sampled-budgets", type=int, nargs="+", default=[], help="at temperature 1, top-p 0.95")
    add("--context", type=int, default=4096, help="cached tokens in a round")
    add("--prefill", type=int, default=8192, help="the prompt's length, or 0 to leave prefill out")
    add("--transformers", action="store_true", help="time its plain step too, on one GPU")
    add("--verbose", action="store_true", help="list the longest kernels")
    kimi = {"model": "preset:kimi-k2.6", "draft_model": "preset:kimi-k2.6-dflash"}
    parser.set_defaults(**kimi, load_format="dummy", mock_devices=8, max_num_seqs=1)


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    context = require_int("--context", args.context, 1)
    prompt = require_int("--prefill", args.prefill, 0)
    act_as_rank_zero(args.mock_devices)
    timing.require_gpu()
    length = args.max_model_len or max(context, prompt) + _ROOM
    blueprint = make_setup(argparse.Namespace(**vars(args) | {"max_model_len": length})).blueprint
    models = blueprint.drafter, blueprint.target.config.vocab_size
    jobs = [
        _Job(TreeShape.fit(budget, args.draft_topk, *models), sampled)
        for sampled, budgets in ((False, args.budgets), (True, args.sampled_budgets))
        for budget in budgets
    ]
    jobs += [_Job(min(GPU_PREFILL_CHUNK, prompt))] if prompt else []

    bench = _Bench(with_seeded_choices(blueprint.load()), length, context, prompt)
    start = time.perf_counter()
    bench.compile(jobs)
    note(f"{len(jobs)} programs compiled side by side in {time.perf_counter() - start:.0f} s")
    note(str(ceilings := timing.Ceilings.measure()))
    for job in jobs:
        yield bench.measure(job, ceilings, verbose=args.verbose)
    if args.transformers:
        folder = blueprint.target_source.folder
        seconds = pretrained_baseline.decode_step_seconds(folder, context=context)
        yield {"pass": "transformers", "ms": 1e3 * seconds}


class _Bench:
    def __init__(self, weights: Weights, length: int, context: int, prompt: int) -> None:
        self.weights, self.length, self.context, self.prompt = weights, length, context, prompt
        # Attention on zeros would run faster than on real rows.
        self.caches = jax.tree.map(
            lambda pages: _noise(pages.shape, pages.dtype, pages.sharding),
            weights.allocate_caches(pages_for(length)),
        )
        make = partial(Programs, max_model_len=length, rounds=GPU_ROUNDS, with_trees=True)
        self.drafting = make(weights, self.caches)
        self.plain = make(weights.without_drafter(), self.caches._replace(drafter=()))

    def compile(self, jobs: list[_Job]) -> None:
        for size, sampled in jobs:
            sizes: Any = ([size], []) if isinstance(size, int) else ([], [size])
            self._programs(size).prepare(1, *sizes, sampled=sampled)
        self.drafting.finish_compiling()
        self.plain.finish_compiling()

    def measure(self, job: _Job, ceilings: timing.Ceilings, *, verbose: bool) -> dict[str, Any]:
        size, label = job.size, job.label
        if isinstance(size, int):
            tokens, rounds, timed, profiled = size, None, 2, 1
        else:
            tokens, rounds, timed, profiled = size.budget + 1, GPU_ROUNDS, _TIMED, _PROFILED
        result = jax.device_get(self._run(job, self._rows(job, 2)))
        if result and not ((result.tree.actual == tokens) & (result.counts > 0)).all():
            raise RuntimeError(f"{label}: a tree was not full, or the request stopped")

        rows, start = self._rows(job, timed), time.perf_counter()
        self._run(job, rows)
        seconds = (time.perf_counter() - start) / timed / (rounds or 1)
        work = partial(self._run, job, self._rows(job, profiled))
        window = timing.profile({label: work})[label]
        kernels, calls = window.typical_call(profiled), window.calls(profiled)
        gaps = [b[0].start - a[-1].start - a[-1].duration for a, b in pairwise(calls)]
        graphs = sum(n for name, n in window.host_events.items() if "cuGraphLaunch" in name)
        experts, drafts = count_experts(self.weights, tokens), self._programs(size) is self.drafting
        moved = bytes_read(self.weights, context=self.context, experts=experts, drafts=drafts)
        if verbose:
            _list_longest(label, kernels)
        return {
            "pass": label,
            "ms": 1e3 * seconds,
            "floor": ceilings.floor(moved) / 1e3 if rounds else None,
            "tokens/s": None if rounds else self.prompt / seconds,
            "experts read": experts,
            **{stage: us / 1e3 for stage, us in microseconds_by_stage(kernels, rounds).items()},
            "host gap": statistics.median(gaps) / 1e3 / rounds if rounds else None,
            "kernels": len(kernels) // (rounds or 1),
            "graphs": graphs // profiled // (rounds or 1),
        }

    def _programs(self, size: Pass) -> Programs:
        return self.drafting if isinstance(size, int) or size.budget else self.plain

    def _rows(self, job: _Job, count: int) -> list[Rows]:
        """Copies of one request, so that every dispatch starts from the same context."""
        programs, prefill = self._programs(job.size), isinstance(job.size, int)
        length, pages = self.prompt if prefill else self.context, pages_for(self.length)
        ids = np.random.default_rng(0).integers(0, _TOKEN_IDS, length).tolist()
        params = SamplingParams(temperature=float(job.sampled), top_p=0.95, ignore_eos=True)
        request = Request(ids, params, pages, pages=list(range(pages)))
        row = programs.new_rows([request])
        if not prefill:
            running = {"lengths": self.context, "output_lengths": 1, "status": Status.RUNNING}
            changes: Any = {name: np.full(1, value, np.int32) for name, value in running.items()}
            row = row._replace(**changes)
        copies = [programs.insert(programs.new_rows([None]), 0, row) for _ in range(count)]
        return jax.block_until_ready(copies)

    def _run(self, job: _Job, rows: list[Rows]) -> Any:
        """Runs a dispatch of rounds, or a whole prompt, for each of `rows`."""
        size, sampled = job
        programs, spare, result = self._programs(size), self.caches.drafter, None
        caches = self.caches._replace(drafter=()) if programs is self.plain else self.caches
        for row in rows:
            state = DecodeState(caches, row)
            for _ in range(0, self.prompt, size) if isinstance(size, int) else [0]:
                state, _, result = programs.run(state, size, sampled=sampled)
            caches = state.caches
        self.caches = jax.block_until_ready(caches._replace(drafter=caches.drafter or spare))
        return result


@partial(jax.jit, static_argnums=(0, 1, 2))
def _noise(shape: tuple[int, ...], dtype: Any, sharding: Any) -> jax.Array:
    noise = jax.random.normal(jax.random.key(0), shape, dtype)
    return jax.lax.with_sharding_constraint(noise, sharding)


def _list_longest(label: str, kernels: list[timing.Kernel]) -> None:
    durations = defaultdict(list)
    for kernel in kernels:
        durations[kernel.name].append(kernel.duration)
    for name, each in sorted(durations.items(), key=lambda item: -sum(item[1]))[:30]:
        note(f"{label}: {len(each):4} x {statistics.mean(each):7.1f} us  {name[:80]}")
