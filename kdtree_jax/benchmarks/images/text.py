"""What the tower costs a request without images. Of its programs, only prefill's differ."""

from dataclasses import replace
from functools import partial

from kdtree_jax.benchmarks.common import direct
from kdtree_jax.benchmarks.images.rig import Results, Rig
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.engine.request import Request
from kdtree_jax.scheduler.plan import Tile


def prefill_pass(rig: Rig) -> Results:
    without = replace(rig.config, buckets=replace(rig.config.buckets, image_tokens=()))
    runners = {"with": rig.runner, "without": without.make_runner(rig.weights)}
    prompt = [index % 256 for index in range(rig.args.turn_tokens)]
    [sequence] = direct.seated(rig.runner, [Request(prompt, SamplingParams(max_tokens=1))])
    tiles = [Tile(sequence, page) for page in range(sequence.last_page + 1)]
    for runner in runners.values():
        runner.compile([runner.prefill_step(len(tiles))])
    for name, runner in runners.items():
        runner.rehearse()  # loading the other's program has dropped its graphs
        what = f"ms to prefill {len(prompt)} tokens, {name} the table of images"
        yield what, rig.median_ms(partial(runner.prefill, tiles))
