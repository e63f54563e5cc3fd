"""Reads the compiled 8-device round."""

import math
import re
from functools import partial

import jax
import numpy as np
import pytest

from kdtree_jax import SamplingParams, decode_round, generate_tokens
from kdtree_jax.decode.weights import Weights
from kdtree_jax.layers.parameter import named_parameters
from kdtree_jax.layers.prepare import prepare_weights
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.options import Options
from kdtree_jax.sharding import make_mesh
from ref import kimi
from tests.support import commands, probes, toy

BATCH, NODES, DEPTH, TOPK, SHARDS = 3, 16, 7, 15, 8
COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\("
)


def collectives(text):
    """Each kind's result sizes in elements, with combined collectives counted apart."""
    found = {}
    for result, kind in COLLECTIVE.findall(text):
        shapes = re.findall(r"\w\[([\d,]*)\]", result)
        sizes = [math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes]
        # One all-to-all has a result for each device.
        found.setdefault(kind, []).extend([sum(sizes)] if kind == "all-to-all" else sizes)
    return {kind: sorted(sizes) for kind, sizes in found.items()}


@pytest.mark.parametrize("options", [{}, {"context_parallel": True}])
def test_a_round_reuses_its_cache_and_moves_only_activations_and_candidates(
    options, load_on, toy_target, toy_drafter, prompts
):
    weights = load_on(SHARDS, toy_target, toy_drafter, **options)
    state = probes.start(weights, prompts)
    step = jax.jit(partial(decode_round, budget=NODES - 1), donate_argnums=1)
    compiled = step.lower(weights, state).compile()
    text, pages = compiled.as_text(), jax.tree.leaves(state.caches)
    assert "callback" not in text
    cache_bytes = sum(each.addressable_shards[0].data.nbytes for each in pages)
    assert compiled.memory_analysis().alias_size_in_bytes >= cache_bytes

    tree, block = (BATCH * tokens * toy.HIDDEN for tokens in (NODES, DEPTH + 1))
    target = [tree] * (1 + 2 * toy.TARGET["num_hidden_layers"])  # the embedding, two a layer
    drafter = [block] * (2 + 2 * toy.DRAFTER["num_hidden_layers"])  # and its context projection
    candidates = [BATCH * NODES, BATCH * DEPTH * (TOPK + 1)]
    expected = {
        "all-reduce": sorted(target + drafter),
        "all-gather": [SHARDS * 2 * count for count in candidates],  # a value and an id each
    }
    if options:
        layers, rank = toy.TARGET["num_hidden_layers"], toy.TARGET["kv_lora_rank"]
        queries = BATCH * NODES * toy.TARGET["num_attention_heads"]
        gathered = [queries * (rank + toy.TARGET["qk_rope_head_dim"])] * layers
        expected["all-gather"] = sorted(expected["all-gather"] + gathered)
        expected["all-to-all"] = [queries * (rank + 8)] * layers  # outputs and padded log-sums
    assert collectives(text) == expected


def test_heads_expert_width_and_vocabulary_are_split(load_on, toy_target, toy_drafter):
    weights = named_parameters(load_on(SHARDS, toy_target, toy_drafter))
    expected = {
        "target.embed_tokens.weight": (40, 64),
        "target.lm_head.weight": (40, 64),
        "target.layers.1.self_attn.q_b_proj.weight": (80, 24),
        "target.layers.1.mlp.experts.up_proj.weight_packed": (8, 32, 8),
        "target.layers.1.mlp.experts.down_proj.weight_packed": (8, 64, 4),
        "target.layers.1.mlp.experts.down_proj.weight_scale": (8, 64, 1),
        "drafter.layers.0.self_attn.q_proj.weight": (64, 64),
    }
    assert {
        name: weights[name][...].addressable_shards[3].data.shape for name in expected
    } == expected


def test_sixteen_devices_give_the_reference_tokens(tmp_path):
    config = toy.TARGET | {"num_attention_heads": 16, "moe_intermediate_size": 512}
    draft_config = toy.DRAFTER | {"num_attention_heads": 16, "num_key_value_heads": 8}
    tensors = toy.target_tensors(config)
    toy.write_checkpoint(tmp_path / "target", config, tensors)
    toy.write_checkpoint(tmp_path / "drafter", draft_config, toy.drafter_tensors(draft_config))
    result = commands.python(
        *("-m", "kdtree_jax.generate", "--prompt-ids", "1,2,3", "--max-tokens", 8),
        *("--model", tmp_path / "target", "--draft-model", tmp_path / "drafter"),
        *("--ignore-eos", "--tensor-parallel-size", 16, "--tree-budget", 7),
        devices=16,
        env={"JAX_PLATFORMS": "cpu"},
    )
    output = list(map(int, result.stdout.split(",")))
    logits = kimi.forward(config, tensors, np.array([1, 2, 3, *output]))[0]
    assert len(output) == 8 and output == logits[2:-1].argmax(-1).tolist()


@pytest.mark.parametrize("context_parallel", [False, True])
def test_full_size_kimi_lowers_for_eight_gpus_with_no_loop_in_a_round(
    context_parallel, pretend_hopper
):
    """XLA reads the condition of a loop or a branch on the host."""
    if jax.device_count() < SHARDS:
        pytest.skip(f"needs {SHARDS} devices")
    names = {"model": "preset:kimi-k2.6", "draft_model": "preset:kimi-k2.6-dflash"}
    split = {"tensor_parallel_size": SHARDS, "context_parallel": context_parallel}
    blueprint = Blueprint.read(Options(**names, **split, dtype="bfloat16"))
    empty = Weights(blueprint.target, blueprint.drafter, make_mesh(SHARDS), stop_token_ids=())
    weights = jax.eval_shape(partial(prepare_weights, mesh=empty.mesh), empty)
    arguments = weights, *toy.padded([[1] * 200]), SamplingParams(temperature=1, seed=0)
    traced = generate_tokens.trace(*arguments, max_tokens=8, budget=NODES - 1)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    kernels = "top_logits", "build_tree", "paged_attention", "route", "experts", "accept_tree"
    assert probes.missing_kernels(text, *kernels, "no_such_kernel") == ["no_such_kernel"]
    # One loop runs prefill's chunks, and the other the rounds.
    assert re.findall(r"stablehlo\.(while|case|if)\b", text) == ["while"] * 2
