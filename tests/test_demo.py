"""The trained checkpoints. They are also the stored samples of Orbax format version 1."""

import json
from contextlib import nullcontext
from dataclasses import replace

import pytest

from kdtree_jax import LLM, SamplingParams, bench, load_tokenizer
from kdtree_jax.benchmarks.decode import held_out_prompts, repeated_share
from kdtree_jax.runner import buckets
from tests.support import commands, engines, ties

PARAMS = SamplingParams(max_tokens=96, ignore_eos=True)
# bfloat16 keeps 8 bits, so each of the demo's 24 residual sums rounds by up to 0.4%. Its top
# logits are of size 10 to 20. Swapping one expert can move them by 6, so that is checked apart.


def test_the_checkpoints_are_small():
    files = [path for path in (commands.ROOT / "checkpoints").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) <= 16_000_000


def test_the_tree_gives_the_plain_text_in_fewer_rounds_than_the_chain(capsys):
    sizes = ["--num-prompts", "6", "--max-tokens", "32", "--data", "stdlib"]
    bench.main(["decode", "--json", "--dtype", "float32", "--tensor-parallel-size", "1", *sizes])
    plain, chain, tree = json.loads(capsys.readouterr().out)["rows"]
    assert chain["equal to plain"] == tree["equal to plain"] == 6
    assert plain["acceptance"] == 1 < chain["acceptance"] < tree["acceptance"]
    assert tree["acceptance"] >= 2


def test_repeats_are_counted_within_an_output():
    assert repeated_share([list(range(20)), list(range(20))]) == 0
    assert repeated_share([[1, 2] * 8 + [1]]) == 8 / 10


def test_tipping_one_router_explains_a_token_that_two_gpu_ranks_chose(load_on):
    """Without this, only a GPU would notice if tipping stopped working."""
    ids = [
        40, 48, 44, 552, 115, 550, 265, 1388, 285, 259, 513, 282, 269, 495, 1244, 70, 73, 88, 69,
        83, 274, 409, 115, 1006, 550, 265, 1388, 448, 269, 600, 78, 65, 66, 1657, 95, 85, 1354, 82,
        1444, 73, 1159, 274, 753, 276, 258, 340, 525, 1829, 1586, 115, 658, 326, 427, 101, 1311,
        637, 99, 1798, 483, 1163, 258, 402, 1054, 101, 1311, 289,
    ]  # fmt: skip
    exact = load_on(1, "demo")
    assert ties.shortfalls(exact, ids)[-1] > ties.BF16_MARGIN
    assert ties.shortfalls(exact, ids, layer=4, position=64)[-1] < ties.BF16_MARGIN


@pytest.mark.gpu
@pytest.mark.parametrize(("budget", "mixed"), [(0, False), (15, False), (0, True), (7, True)])
def test_bfloat16_on_the_mosaic_kernels_stays_within_rounding(budget, mixed, load_on, monkeypatch):
    encode = load_tokenizer("demo").encode
    prompts = [encode(text)[-160:] for text in held_out_prompts(["stdlib"], 8)]
    each = PARAMS
    if mixed:  # requests end one by one, so the next one's prompt meets running streams
        monkeypatch.setattr(buckets, "GPU_PREFILL_SIZES", (256,))
        each = [replace(PARAMS, max_tokens=5 + 13 * index) for index in range(len(prompts))]
    with engines.mixing() if mixed else nullcontext(), engines.counted_riders() as riders:
        completions = LLM(tree_budget=budget, max_num_seqs=4 if mixed else 32).generate(
            prompts, each
        )
    assert any(riders) == mixed
    backends = completions[0].stats.kernel_backend
    assert set(backends) >= {"build_tree", "verify_attention", "accept_tree"}
    assert set(backends.values()) == {"mosaic"}

    outputs = [completion.token_ids for completion in completions]
    ties.assert_within_rounding(load_on(1, "demo"), prompts, outputs)
