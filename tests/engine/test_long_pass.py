"""The long pass leaves absorbed attention out, which only a GPU's kernels allow."""

from itertools import batched

import numpy as np
import pytest

from kdtree_jax import SamplingParams
from kdtree_jax.benchmarks.common import direct
from kdtree_jax.benchmarks.peer import models
from kdtree_jax.config import EngineConfig
from kdtree_jax.engine.request import Request
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.options import Options
from kdtree_jax.scheduler.plan import Tile

PAGES = 100


@pytest.mark.gpu
def test_it_caches_what_short_passes_do(tmp_path):
    """At Kimi's widths. The second layer's entries follow from the first's attention."""
    target, _ = models.write(tmp_path, layers=2)
    sizes = {"max_model_len": 8192, "max_cache_tokens": 20_000, "tensor_parallel_size": 1}
    options = Options(target, load_format="dummy", tree_budget=0, **sizes)
    config = EngineConfig.make(options, memory=DeviceMemory.named("h200"))
    runner = config.make_runner(config.blueprint.load())
    runner.compile(map(runner.prefill_step, (2, PAGES)))
    assert {step.tiles for step in runner.programs.compiled} == {2, 128}

    # Long runs of one token keep the mean of the context's values from vanishing.
    prompt = np.repeat(np.arange(10, 10 + PAGES // 4), 4 * 64).tolist()[:-9]
    prompts = prompt, prompt, [9] * 3200 + prompt[3200:]
    sequences = direct.seated(
        runner, [Request(ids, SamplingParams(max_tokens=1)) for ids in prompts]
    )
    for sequence, size in zip(sequences, (2, PAGES, PAGES), strict=True):
        for tiles in batched((Tile(sequence, page) for page in range(PAGES)), size):
            runner.prefill(list(tiles))
    cache = np.float32(runner.state.target_cache[1])
    short, long, other = (cache[each.pages[PAGES // 2 :]] for each in sequences)
    error, effect_of_context = (np.linalg.norm(each - short) for each in (long, other))
    assert error < effect_of_context / 10
