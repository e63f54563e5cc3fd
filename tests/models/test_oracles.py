"""Parity with code that we did not write: transformers, compressed-tensors and dflash."""

import json

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from kdtree_jax import LLM, SamplingParams, convert
from kdtree_jax.sharding import MESH_AXIS, make_mesh
from pallas_kernels.experts.packing import dequantize
from ref import kimi
from tests.support import commands, oracles, probes, toy

TOLERANCE = 1e-4
TOKENS = toy.prompt(150)
# transformers' last hidden state has had the final norm, so these taps avoid the last layer.
DRAFTER = toy.DRAFTER | {"dflash_config": {"mask_token_id": toy.MASK, "target_layer_ids": [1, 0]}}


@pytest.fixture(scope="module")
def torch():
    return oracles.require("torch")


@pytest.fixture(scope="module")
def kimi_like(torch, tmp_path_factory):
    model, tensors = oracles.transformers_target(toy.TARGET)
    return model, toy.write_like_kimi(tmp_path_factory.mktemp("kimi"), toy.TARGET, tensors)


@pytest.fixture(scope="module")
def greedy_output(torch, kimi_like):
    """transformers' own continuation of the first ten tokens."""
    ids = torch.tensor([TOKENS[:10]])
    for _ in range(20):
        ids = torch.cat([ids, kimi_like[0](ids).logits[:, -1:].argmax(-1)], 1)
    return ids[0, 10:].tolist()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"q_lora_rank": None, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3},
        {"model_type": "deepseek_v3", "quantization_config": None, "rope_scaling": None}
        | {"norm_topk_prob": False, "n_shared_experts": 2, "first_k_dense_replace": 2},
    ],
    ids=["kimi", "expert groups without q_lora_rank", "bfloat16 experts without yarn"],
)
def test_target_logits_match_transformers(changes, torch, load_on, tmp_path):
    config = toy.TARGET | changes
    model, tensors = oracles.transformers_target(config)
    expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    ours = probes.target_logits(load_on(1, toy.write_checkpoint(tmp_path, config, tensors)), TOKENS)
    np.testing.assert_allclose(ours, expected, atol=TOLERANCE, rtol=0)
    reference = kimi.forward(config, tensors, np.array(TOKENS))[0]
    np.testing.assert_allclose(reference, expected, atol=TOLERANCE, rtol=0)


def test_a_config_saved_by_transformers_gives_the_same_logits(kimi_like, load_on, tmp_path):
    model, folder = kimi_like
    saved = json.loads(model.config.to_json_string()) | {"quantization_config": toy.INT4}
    assert "rope_parameters" in saved and "rope_scaling" not in saved
    toy.write_checkpoint(tmp_path, saved, oracles.transformers_target(toy.TARGET)[1])
    logits = [probes.target_logits(load_on(1, each), TOKENS) for each in (folder, tmp_path)]
    np.testing.assert_array_equal(*logits)


WINDOW = {"sliding_window": 5}
SWITCHED = {"is_causal": False, "rope_scaling": DRAFTER["rope_scaling"] | {"attention_factor": 1.4}}


@pytest.mark.parametrize(
    ("theirs", "ours", "our_switches"),
    [
        ({}, {}, {}),
        (WINDOW | SWITCHED, WINDOW | SWITCHED, {}),
        (WINDOW | SWITCHED, WINDOW, {"draft_causal": False, "draft_rope_amplitude": 1.4}),
    ],
)
def test_draft_logits_match_dflash(theirs, ours, our_switches, kimi_like, load_on, tmp_path):
    target, folder = kimi_like
    drafter, tensors = oracles.dflash_drafter(DRAFTER | theirs)
    toy.write_checkpoint(tmp_path, DRAFTER | ours, tensors)
    weights = load_on(1, folder, tmp_path, **our_switches)
    anchor, log_probs = probes.draft_log_probs(weights, TOKENS)

    expected = oracles.draft_log_probs(target, drafter, TOKENS, anchor)
    np.testing.assert_allclose(log_probs, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("shards", [1, 8])
def test_int4_unpacking_matches_compressed_tensors(shards, torch):
    if shards > jax.device_count():
        pytest.skip(f"needs {shards} devices")
    levels = (np.arange(16)[:, None] + np.arange(256) * 3 + np.arange(256) // 32) % 16 - 8
    assert all(len(set(levels[:, place])) == 16 for place in range(8))
    scales = np.random.RandomState(0).uniform(0.5, 2, (16, 8)).astype(toy.BF16)
    by_columns = NamedSharding(make_mesh(shards), PartitionSpec(None, MESH_AXIS))
    unpack = jax.shard_map(
        lambda words, scales: dequantize(words, scales, "float32"),
        out_specs=by_columns.spec,
        in_specs=by_columns.spec,
        mesh=by_columns.mesh,
    )
    unpacked = jax.jit(unpack)(
        *jax.device_put((oracles.pack(torch.tensor(levels)), scales), by_columns)
    )
    np.testing.assert_array_equal(unpacked, levels * scales.astype(np.float32).repeat(32, 1))


@pytest.mark.parametrize(("shards", "converted"), [(1, False), (8, True)])
def test_tokens_scores_and_a_repetition_penalty_match_transformers(
    shards, converted, kimi_like, greedy_output, toy_drafter, tmp_path
):
    if shards > jax.device_count():
        pytest.skip(f"needs {shards} devices")
    folders = [kimi_like[1], toy_drafter]
    if converted:
        for source in folders:
            convert.main(["--hf-path", str(source), "--output", str(tmp_path / source.name)])
        folders = [tmp_path / source.name for source in folders]
    llm = LLM(*folders, tree_budget=7, tensor_parallel_size=shards, dtype="float32", max_num_seqs=1)
    [completion] = llm.generate([TOKENS[:10]], SamplingParams(max_tokens=20, ignore_eos=True))
    assert completion.token_ids == greedy_output
    assert completion.text is None  # the folder has no tokenizer
    oracles.assert_scores_and_penalty(llm, kimi_like[0], TOKENS)


def test_two_processes_of_four_devices_match_too(kimi_like, greedy_output, toy_drafter, tmp_path):
    convert.main(["--hf-path", str(toy_drafter), "--output", str(tmp_path / "drafter")])
    arguments = [
        *(
            "-m",
            "kdtree_jax.generate",
            "--model",
            kimi_like[1],
            "--draft-model",
            tmp_path / "drafter",
        ),
        *("--prompt-ids", ",".join(map(str, TOKENS[:10])), "--max-tokens", 20, "--ignore-eos"),
        *("--tensor-parallel-size", 8, "--num-processes", 2),
        *("--coordinator-address", f"127.0.0.1:{commands.free_port()}"),
    ]
    on_cpu = {"devices": 4, "env": {"JAX_PLATFORMS": "cpu"}}
    processes = [commands.start(*arguments, "--process-id", rank, **on_cpu) for rank in (0, 1)]
    try:
        first, second = map(commands.finish, processes)
    finally:
        processes[1].kill()
    assert first.returncode == second.returncode == 0, first.stderr + second.stderr
    assert first.stdout == ",".join(map(str, greedy_output)) + "\n"
    assert "20 tokens" in first.stderr
    assert second.stdout == "" and "tokens" not in second.stderr
