"""DSpark and DFlash2 in loading and in the engine. test_draft_oracles.py checks their maths."""

import math
import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from kdtree_jax import SamplingParams, convert
from kdtree_jax.client.client import EngineClient
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.round import draft_tree
from kdtree_jax.decode.state import new_rows
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.decode.weights import Weights
from kdtree_jax.drafters.dflash import DFlash
from kdtree_jax.drafters.dspark import DSpark
from kdtree_jax.errors import UserError
from kdtree_jax.layers.prepare import prepare_weights
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.loading.huggingface import expected_tensors
from kdtree_jax.options import Options
from kdtree_jax.sharding import make_mesh
from tests.support import conditioned, probes, toy
from tests.support.conditioned import BACKBONE, DFLASH2, DSPARK

NESTED_DFLASH2 = DSPARK | {"speculators_model_type": "dflash2", "markov_rank": None}
FLAT_DSPARK = toy.DRAFTER | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 8}


@pytest.fixture
def read(toy_target, tmp_path):
    def read(config):
        folder = toy.write_config(tmp_path, config)
        return Blueprint.read(Options(model=toy_target, draft_model=folder)).drafter

    return read


def with_backbone(**changes):
    return DSPARK | {"transformer_layer_config": BACKBONE | changes}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (with_backbone(hidden_size=128), "hidden_size is 128, but the target has 64"),
        (with_backbone(vocab_size=640), "vocab_size is 640, but the target has 320"),
        (with_backbone(hidden_act="gelu"), "transformer_layer_config.hidden_act"),
        (DSPARK | {"aux_hidden_state_layer_ids": [1, 4]}, "reach 3, but the target has 3 layers"),
        (DSPARK | {"aux_hidden_state_layer_ids": [0, 1]}, "tap the embedding"),
        (DSPARK | {"aux_hidden_state_layer_ids": None}, "aux_hidden_state_layer_ids is missing"),
        (DSPARK | {"mask_token_id": 320}, "mask_token_id is 320, but the target has 320 ids"),
        (DSPARK | {"draft_vocab_size": 321}, "is 321, which is more than the vocab_size of 320"),
        (DSPARK | {"target_hidden_size": 128}, "target_hidden_size is 128, and only 64"),
        (DSPARK | {"markov_head_type": "gated"}, 'markov_head_type is "gated"'),
        (FLAT_DSPARK | {"markov_head_type": "rnn"}, 'markov_head_type is "rnn"'),
        (DSPARK | {"speculators_model_type": "eagle3"}, "is eagle3, which is not supported"),
        (DSPARK | {"speculators_model_type": "xpress"}, "is xpress, which is not supported"),
        (BACKBONE | {"architectures": ["LlamaForCausalLMEagle3"]}, "names LlamaForCausalLMEagle3"),
        (FLAT_DSPARK | {"architectures": ["Gemma4DSparkModel"]}, "names Gemma4DSparkModel"),
        (DFLASH2 | {"hidden_size": 128}, "hidden_size is 128, but the target has 64"),
        (DFLASH2 | {"vocab_size": 640}, "vocab_size is 640, but the target has 320"),
        (DFLASH2 | {"markov_rank": 8}, "DFlash2 drafter with a Markov head"),
        (NESTED_DFLASH2, "needs the whole vocabulary, but its draft_vocab_size is 100 of 320"),
        (NESTED_DFLASH2 | {"draft_vocab_size": 320, "conv_group_size": 7}, r"\(7\) must divide"),
    ],
)
def test_what_does_not_fit_or_is_not_implemented_is_refused_by_name(config, message, read):
    with pytest.raises(UserError, match=message):
        read(config)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("config", "kind", "predicts_next", "depth"),
    [
        (DSPARK, DSpark, True, 4),
        (DSPARK | {"sample_from_anchor": None}, DSpark, False, 3),
        (DSPARK | {"markov_rank": 0}, DFlash, True, 4),
        (FLAT_DSPARK, DSpark, True, 8),
        (FLAT_DSPARK | {"markov_rank": 0}, DFlash, True, 8),
        (toy.DRAFTER | {"markov_rank": 8}, DSpark, False, 7),
    ],
)
def test_each_format_has_its_own_rule_for_the_first_slot(config, kind, predicts_next, depth, read):
    drafter = read(config)
    assert (type(drafter), drafter.config.predicts_next, drafter.depth) == (
        kind,
        predicts_next,
        depth,
    )


@pytest.mark.parametrize("kind", ["dspark", "dflash2"])
def test_a_converted_drafter_has_the_same_weights(kind, tmp_path):
    source = conditioned.write(kind, tmp_path / "source")
    convert.main(["--hf-path", str(source), "--output", str(tmp_path / "converted")])
    tensors = getattr(conditioned, f"{kind}_tensors")()
    for name, array in conditioned.stored_arrays(tmp_path / "converted").items():
        np.testing.assert_array_equal(array, tensors[name], name, strict=True)


@pytest.mark.filterwarnings("ignore:the acceptance length is stuck")
@pytest.mark.parametrize("kind", ["dspark", "dflash2"])
def test_the_engine_gives_plain_tokens_and_a_hit_drafts_as_a_cold_run(kind, toy_target, tmp_path):
    folder = conditioned.write(kind, tmp_path)
    sizes = {"tensor_parallel_size": 1, "max_num_seqs": 1, "dtype": "float32"}
    config = EngineConfig.make(Options(toy_target, folder, tree_budget=7, **sizes))
    trees = []
    client = EngineClient(config, lambda _, result: trees.append(result.tree))

    def run(prompt, max_tokens):
        trees.clear()
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        [completion] = client.complete([config.inputs.request(prompt, params)])
        toy.assert_greedy(prompt, completion.token_ids)
        return completion, jax.tree.map(lambda *each: np.stack(each), *trees)

    def update(weights):
        client.weight_updates.apply(client.weight_updates.open(None, weights, None)).result()

    # Weights that are damaged cost only speed, and that gets a warning.
    tensors = getattr(conditioned, f"{kind}_tensors")()
    [table] = (name for name in tensors if "_w1" in name or "predecessor" in name)
    update({table: np.full_like(tensors[table], np.nan)})
    with pytest.warns(UserWarning, match="stuck at 1.0"):
        run(toy.prompt(20), 18)
    tensors[table][::2] = np.nan
    if kind == "dspark":
        tensors["d2t"][::3] += toy.VOCAB
    update(tensors)
    _, damaged = run(toy.prompt(20), 18)
    assert damaged.actual.min() == 1 and damaged.node_token_ids.max() < toy.VOCAB

    update(folder)
    prompt = toy.prompt(100, seed=5)
    prompt += run(prompt, 40)[0].token_ids
    warm, warm_trees = run(prompt, 10)
    client.engine.reset_prefix_cache()
    cold, cold_trees = run(prompt, 10)
    assert (warm.stats.cached_tokens, cold.stats.cached_tokens) == (128, 0)
    assert warm.stats.rounds == cold.stats.rounds and (cold_trees.actual == 8).all()
    np.testing.assert_array_equal(warm_trees.node_token_ids, cold_trees.node_token_ids)
    np.testing.assert_allclose(warm_trees.logw, cold_trees.logw, atol=1e-4, rtol=0)
    client.close()


def test_kimis_preset_has_the_published_size_and_drafts_on_its_kernels(pretend_hopper):
    if jax.device_count() < 8:
        pytest.skip("needs 8 devices")
    names = {"model": "preset:kimi-k2.6", "draft_model": "preset:kimi-k2.6-dspark"}
    blueprint = Blueprint.read(Options(**names, tensor_parallel_size=8, dtype="bfloat16"))
    tensors = expected_tensors(blueprint.drafter).values()
    # The release also has an embedding, `t2d` and the confidence head's two tensors.
    size = 2 * 163840 * 7168 + sum(math.prod(each.shape) * each.dtype.itemsize for each in tensors)
    assert (len(tensors) + 4, round(size / 1e9, 1)) == (44, 6.3)

    def draft(weights, ids):
        table, one = ids[:, :4], ids[:, 0]
        rows = new_rows(ids, one, one, np.zeros((1, 163840), bool), table)
        shape = TreeShape.fit(7, None, weights.drafter, 163840)
        return weights.read_sharded(partial(draft_tree, shape), weights.allocate_caches(4), rows)

    empty = Weights(blueprint.target, blueprint.drafter, make_mesh(8), stop_token_ids=())
    drafter = jax.eval_shape(partial(prepare_weights, mesh=empty.mesh), empty.drafter)
    traced = jax.jit(draft).trace(replace(empty, drafter=drafter), np.ones((1, 256), np.int32))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert probes.missing_kernels(text, "top_logits", "build_tree", "paged_attention") == []
    assert not re.findall(r"stablehlo\.(while|case|if)\b", text)  # XLA would ask the host
