"""Toy Llama and Qwen3 targets and their drafters, against transformers and dflash."""

from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file

from kdtree_jax import LLM, SamplingParams, convert
from kdtree_jax.layers.parameter import named_parameters
from tests.support import oracles, probes, toy

TOLERANCE = 1e-4
TOKENS = toy.prompt(150)
CONFIGS = {"qwen3": toy.QWEN3, "llama": toy.LLAMA}
BLOCK_SIZES = {"qwen3": 16, "llama": 10}
# As the published ones: full attention and plain RoPE.
DRAFTER = toy.DRAFTER | {
    "num_hidden_layers": 1,
    "head_dim": 16,
    "rope_scaling": None,
    "use_sliding_window": False,
    "layer_types": ["full_attention"],
    "num_target_layers": 2,
    "dflash_config": {"mask_token_id": toy.MASK, "target_layer_ids": [0]},
}


@pytest.fixture(scope="module")
def torch():
    return oracles.require("torch")


@pytest.fixture(scope="module")
def pair(torch, tmp_path_factory):
    """Their target and drafter for a model type, and the two folders."""

    @cache
    def pair(kind):
        folder, config = tmp_path_factory.mktemp(kind), DRAFTER | {"block_size": BLOCK_SIZES[kind]}
        target = oracles.transformers_dense(CONFIGS[kind], folder / "target")
        drafter, tensors = oracles.dflash_drafter(config)
        toy.write_checkpoint(folder / "drafter", config, tensors)
        return target, drafter, [folder / "target", folder / "drafter"]

    return pair


# Four devices split Llama's key-value heads, and eight must copy Qwen3's.
@pytest.mark.parametrize(("kind", "shards"), [("qwen3", 1), ("qwen3", 8), ("llama", 4)])
def test_target_logits_match_transformers(kind, shards, torch, pair, load_on):
    target, _, folders = pair(kind)
    ours = probes.target_logits(probes.as_on_a_gpu(load_on(shards, *folders)), TOKENS)
    expected = target(torch.tensor([TOKENS])).logits[0].numpy()
    np.testing.assert_allclose(ours, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("kind", CONFIGS)
def test_draft_logits_match_dflash(kind, pair, load_on):
    target, drafter, folders = pair(kind)
    anchor, ours = probes.draft_log_probs(load_on(1, *folders), TOKENS)
    assert len(ours) == BLOCK_SIZES[kind] - 1
    expected = oracles.draft_log_probs(target, drafter, TOKENS, anchor)
    np.testing.assert_allclose(ours, expected, atol=TOLERANCE, rtol=0)


def test_a_converted_model_gives_transformers_tokens_at_the_largest_budget(torch, pair, tmp_path):
    target, _, (source, drafter) = pair("qwen3")
    convert.main(["--hf-path", str(source), "--output", str(tmp_path / "converted")])
    sizes = {"tree_budget": 512, "tensor_parallel_size": 1, "max_num_seqs": 1}
    llm = LLM(tmp_path / "converted", drafter, dtype="float32", **sizes)
    [completion] = llm.generate([TOKENS[:10]], SamplingParams(max_tokens=40, ignore_eos=True))
    logits = target(torch.tensor([TOKENS[:10] + completion.token_ids])).logits[0, 9:-1]
    assert completion.token_ids == logits.argmax(-1).tolist()
    assert completion.stats.acceptance_length > 1  # so wide a tree holds some lucky guesses


def test_a_tied_model_loads_one_table_even_if_the_head_is_stored(pair, load_on, tmp_path):
    tensors = load_file(pair("llama")[2][0] / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    target = load_on(1, toy.write_checkpoint(tmp_path, toy.LLAMA, tensors)).target
    tables = [name for name, w in named_parameters(target).items() if w.shape[0] == toy.VOCAB]
    assert tables == ["embed_tokens.weight"]


def test_a_layer_has_four_matrices_on_a_gpu(pair, load_on):
    layer = probes.as_on_a_gpu(load_on(1, *pair("qwen3")[2])).target.layers[0]
    assert sum(weight.ndim == 2 for weight in named_parameters(layer).values()) == 4
