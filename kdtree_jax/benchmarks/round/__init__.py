"""A round and a prompt's prefill in milliseconds, by stage. By default: Kimi K2.6 as rank 0 of 8,
on dummy weights and mocked collectives, so the times leave out communication."""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax

from kdtree_jax.benchmarks.common import kimi_share, timing
from kdtree_jax.benchmarks.common.rank_zero import act_as_rank_zero
from kdtree_jax.benchmarks.common.shared_experts import plan_and_load
from kdtree_jax.benchmarks.common.stand_ins import count_experts, with_seeded_choices
from kdtree_jax.benchmarks.round import plot
from kdtree_jax.benchmarks.round.driver import Driver, Job, Seconds
from kdtree_jax.benchmarks.round.stages import bytes_read, microseconds_by_stage
from kdtree_jax.cli import hosts
from kdtree_jax.cli.command import note
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.errors import UserError, require_int
from kdtree_jax.runner.buckets import GPU_PREFILL_SIZES, LONG_PASS, Mode

_ROOM = 256  # for the tokens that the timed rounds add


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    kimi_share.add_flags(parser)
    hosts.add_host_flags(parser)
    add("--budgets", type=int, nargs="+", default=(0, 7, 15, 31))
    add("--sampled-budgets", type=int, nargs="+", default=[], help="at temperature 1, top-p 0.95")
    add("--untruncated-budgets", type=int, nargs="+", default=[], help="at temperature 1 alone")
    add(
        "--cut-to",
        type=int,
        metavar="BUDGET",
        help="also time each larger tree cut to this by price",
    )
    add("--batch-size", type=int, default=1, help="requests in a round")
    add("--context", type=int, default=4096, help="cached tokens of each")
    add("--prefill", type=int, default=8192, help="the prompt's length, or 0 to leave prefill out")
    add("--plot", type=Path, metavar="FILE", help="draw time and floor against the budget")
    add("--verbose", action="store_true", help="list the longest kernels")


def run(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    context = require_int("--context", args.context, 1)
    batch = require_int("--batch-size", args.batch_size, 1)
    prompt = require_int("--prefill", args.prefill, 0)
    if args.plot is not None:
        plot.check_can_draw(args.plot)
    if args.coordinator_address is not None and args.mock_devices > 1:
        raise UserError("several hosts have real collectives; add --mock-devices 1")
    hosts.join(args)
    act_as_rank_zero(args)
    length = args.max_model_len or max(context, prompt) + _ROOM
    args = argparse.Namespace(**vars(args) | {"max_model_len": length, "max_num_seqs": batch})
    config, weights = plan_and_load(args, check=timing.require_gpu)
    blueprint = config.blueprint
    models = blueprint.drafter, blueprint.target.config.vocab_size
    by_mode = {
        Mode.GREEDY: args.budgets,
        Mode.UNTRUNCATED: args.untruncated_budgets,
        Mode.SAMPLED: args.sampled_budgets,
    }
    jobs = [
        Job(TreeShape.fit(budget, args.draft_topk, *models), mode)
        for mode, budgets in by_mode.items()
        for budget in budgets
    ]
    if args.cut_to is not None:
        cut_to = require_int("--cut-to", args.cut_to, 1)
        jobs += [job._replace(cut_to=cut_to) for job in jobs if job.tokens > cut_to + 1]
    long_pass = config.plan.has_long_pass and prompt >= LONG_PASS
    jobs += [Job(LONG_PASS if long_pass else min(GPU_PREFILL_SIZES[-1], prompt))] if prompt else []

    driver = Driver(
        with_seeded_choices(weights),
        length,
        context,
        prompt,
        batch,
        long_pass=long_pass,
        fast_all_reduce=config.buckets.fast_all_reduce,
        capture_collectives=config.capture_collectives,
    )
    start = time.perf_counter()
    driver.compile(jobs)
    note(f"compiled in {time.perf_counter() - start:.0f} s")
    # All wall times come before the first profile.
    times = {job: driver.time(job) for job in jobs}
    note(str(ceilings := timing.Ceilings.measure()))
    by_budget = {}
    for job in jobs:
        yield (row := _profile(driver, job, times[job], ceilings, verbose=args.verbose))
        if job.is_a_round and job.mode == Mode.GREEDY and job.cut_to is None:
            by_budget[job.tokens - 1] = row
    if args.plot is not None:
        plot.draw(by_budget, f"{args.model} on an {jax.local_devices()[0].device_kind}", args.plot)


def _profile(
    driver: Driver, job: Job, seconds: Seconds, ceilings: timing.Ceilings, *, verbose: bool
) -> dict[str, Any]:
    work = partial(driver.run, job, driver.new_rows(job))
    for _ in range(2 * job.is_a_round):
        work()  # measuring the ceilings dropped the graphs, and two runs build them again
    kernels, host_events = timing.profile({job: work})[job]
    launches = sum(count for name, count in host_events.items() if "cuGraphLaunch" in name)
    graphs = launches // len(driver.weights.mesh.local_devices)
    experts = count_experts(driver.weights, job.tokens * (driver.batch if job.is_a_round else 1))
    moved = bytes_read(
        driver.weights,
        context=driver.batch * driver.context,
        experts=experts,
        drafts=job.uses_drafter,
    )
    if verbose:
        _list_longest(job.label, kernels)
    return {
        "pass": job.label,
        "ms": 1e3 * seconds.wall,
        "floor": ceilings.floor(moved) / 1e3 if job.is_a_round else None,
        "tokens/s": None if job.is_a_round else driver.prompt / seconds.wall,
        "experts read": experts,
        **{stage: us / 1e3 for stage, us in microseconds_by_stage(kernels, job.is_a_round).items()},
        "dispatch": None if seconds.dispatch is None else 1e3 * seconds.dispatch,
        "kernels": len(kernels),
        "graphs": graphs,
    }


def _list_longest(label: str, kernels: list[timing.Kernel]) -> None:
    durations = defaultdict(list)
    for kernel in kernels:
        durations[kernel.name].append(kernel.duration)
    for name, each in sorted(durations.items(), key=lambda item: -sum(item[1]))[:30]:
        note(f"{label}: {len(each):4} x {statistics.mean(each):7.1f} us  {name[:80]}")
