"""After an update, the engine is one that was loaded with the new weights."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from kdtree_jax import LLM
from kdtree_jax.errors import UserError
from kdtree_jax.loading.blueprint import Blueprint
from tests.support import engines, oracles, probes, toy
from tests.support.new_weights import (
    HEAD,
    NEW,
    NORM,
    OLD,
    FailingMidway,
    arrays_of,
    assert_same_weights,
)
from tests.support.requests import PLAIN, PROMPTS, TWENTY

UP = "model.layers.1.mlp.experts.0.up_proj"
SOME = [
    HEAD,
    "model.layers.1.self_attn.q_a_proj.weight",
    "model.layers.1.self_attn.kv_b_proj.weight",
    "model.layers.0.mlp.up_proj.weight",
    "model.layers.2.mlp.gate.weight",
    "model.layers.2.mlp.experts.3.down_proj.weight_packed",
]


@pytest.fixture(scope="module")
def new_folder(tmp_path_factory):
    return toy.write_like_kimi(tmp_path_factory.mktemp("new"), toy.TARGET, NEW)


@pytest.fixture
def fresh(toy_target):
    with LLM(toy_target, **PLAIN) as llm:
        yield llm


def addresses_of(llm):
    shards = (shard for array in arrays_of(llm).values() for shard in array.addressable_shards)
    return [shard.data.unsafe_buffer_pointer() for shard in shards]


def test_a_folder_gives_a_new_engines_outputs_with_no_hit_and_no_compile(
    fresh, new_folder, outputs
):
    assert fresh.generate([PROMPTS[2]], TWENTY)[0].token_ids == outputs[2]
    old_head = weakref.ref(arrays_of(fresh)["target.lm_head.weight"])
    fresh.update_weights(new_folder)
    [updated] = fresh.generate([PROMPTS[2]], TWENTY)
    [expected] = LLM(new_folder, **PLAIN).generate([PROMPTS[2]], TWENTY)
    assert updated.token_ids == expected.token_ids != outputs[2]
    assert (updated.stats.cached_tokens, updated.stats.compile_seconds) == (0, 0)
    assert old_head() is None


@pytest.mark.parametrize(("shards", "dtype"), [(1, "float32"), (8, "bfloat16")])
def test_some_arrays_reach_their_places_in_a_gpus_layout(
    shards, dtype, toy_target, toy_drafter, tmp_path, monkeypatch
):
    if shards > jax.device_count():
        pytest.skip(f"needs {shards} devices")
    load = Blueprint.load
    monkeypatch.setattr(Blueprint, "load", lambda blueprint: probes.as_on_a_gpu(load(blueprint)))
    options = {"tensor_parallel_size": shards, "dtype": dtype, "max_num_seqs": 1}
    drafter = toy.drafter_tensors()
    names = "fc.weight", "layers.0.self_attn.k_proj.weight", "layers.1.mlp.up_proj.weight"
    new_draft = {name: drafter[name][::-1].copy() for name in names}
    target = toy.write_like_kimi(tmp_path / "t", toy.TARGET, OLD | {n: NEW[n] for n in SOME})
    draft = toy.write_checkpoint(tmp_path / "d", toy.DRAFTER, drafter | new_draft)

    llm = LLM(toy_target, toy_drafter, **options)
    given = {name: (jnp.array, np.array)[i % 2](NEW[name]) for i, name in enumerate(SOME)}
    llm.update_weights(given, draft=new_draft)
    for array in given.values():  # a trainer goes on with its own arrays
        array.delete() if isinstance(array, jax.Array) else array.fill(0)
    assert_same_weights(llm, LLM(target, draft, **options))
    llm.update_weights(toy_target, draft=toy_drafter)
    assert_same_weights(llm, LLM(toy_target, toy_drafter, **options))
    # A CPU copies an array that numpy has seen, as all have just now. After that, none may move.
    llm.update_weights(target, draft=draft)
    before = addresses_of(llm)
    llm.update_weights(toy_target, draft=toy_drafter)
    assert addresses_of(llm) == before


@pytest.mark.parametrize("config", [toy.TARGET | {"quantization_config": None}, toy.LLAMA])
def test_a_trainers_state_dict_loads_with_its_fused_experts_and_tied_head(config, tmp_path):
    if config is toy.LLAMA:
        model = oracles.transformers_dense(config, tmp_path / "saved")
        tensors = load_file(tmp_path / "saved" / "model.safetensors")
    else:
        model, tensors = oracles.transformers_target(config)
    zeros = {name: np.zeros_like(array) for name, array in tensors.items()}
    llm = LLM(toy.write_checkpoint(tmp_path / "zeros", config, zeros), **PLAIN)
    llm.update_weights(model.state_dict())
    assert_same_weights(llm, LLM(toy.write_checkpoint(tmp_path / "real", config, tensors), **PLAIN))
    if config is toy.LLAMA:
        with pytest.raises(UserError, match="tied to the embedding"):
            llm.update_weights({HEAD: np.ones((toy.VOCAB, toy.HIDDEN))})


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"model.nrom.weight": OLD[NORM]}, "no weight 'model.nrom.weight'"),
        ({NORM: OLD[NORM][1:]}, r"has shape \[63\]"),
        ({NORM: np.ones(64, np.int32)}, "has dtype int32"),
        ({NORM: [1.0] * 64}, "must be an array, got list"),
        ({f"{UP}.weight": OLD[NORM]}, r"has shape \[64\], but config.json implies \[256, 64\]"),
        (
            {f"{UP}.weight": np.zeros((256, 64)), f"{UP}.weight_scale": OLD[f"{UP}.weight_scale"]},
            "give either the float weight or those two",
        ),
    ],
)
def test_a_mistake_is_found_before_anything_is_replaced(bad, message, llm, outputs):
    with pytest.raises(UserError, match=message):
        llm.update_weights({HEAD: NEW[HEAD]} | bad)
    assert llm.generate([PROMPTS[0]], TWENTY)[0].token_ids == outputs[0]


@pytest.mark.parametrize(
    "name", ["model.layers.2.mlp.gate.weight", "model.layers.1.mlp.experts.3.up_proj.weight_scale"]
)
def test_values_that_a_new_load_would_keep_are_never_rounded(
    name, toy_target, tmp_path, monkeypatch
):
    load = Blueprint.load
    monkeypatch.setattr(Blueprint, "load", lambda blueprint: probes.as_on_a_gpu(load(blueprint)))
    llm = LLM(toy_target, **PLAIN | {"dtype": "bfloat16", "kernel_backend": "xla"})
    # All of a stack's experts share a dtype.
    wide = {n: a.astype(np.float32) if a.dtype == toy.BF16 else a for n, a in NEW.items()}
    finer = wide | {name: wide[name] * np.float32(1 + 2**-12)}
    head = np.array(arrays_of(llm)[f"target.{HEAD}"])
    for source in finer, toy.write_like_kimi(tmp_path, toy.TARGET, finer):
        with pytest.raises(UserError, match="has values that bfloat16 cannot hold"):
            llm.update_weights(source)
        np.testing.assert_array_equal(arrays_of(llm)[f"target.{HEAD}"], head)
    llm.update_weights({name: wide[name]})


def test_other_mistakes_are_named(llm, tmp_path):
    toy.write_like_kimi(tmp_path, toy.TARGET | {"rope_theta": 100.0}, NEW)
    with pytest.raises(UserError, match="config differs from the loaded model's in attention"):
        llm.update_weights(tmp_path)
    with pytest.raises(UserError, match="no drafter with weights"):
        llm.update_weights(draft={"fc.weight": OLD[NORM]})
    with pytest.raises(UserError, match="needs new weights"):
        llm.update_weights()


def test_after_a_failure_midway_requests_are_refused_until_all_is_replaced(fresh, outputs):
    with pytest.raises(OSError, match="the disk is gone"):
        fresh.update_weights(FailingMidway())
    with pytest.raises(RuntimeError, match="failed midway"):
        fresh.generate([PROMPTS[0]], TWENTY)
    with pytest.raises(RuntimeError, match="such as the target's lm_head"):
        fresh.update_weights({NORM: OLD[NORM]})
    fresh.update_weights({HEAD: OLD[HEAD]})
    assert fresh.generate([PROMPTS[0]], TWENTY)[0].token_ids == outputs[0]


def test_it_waits_for_running_requests_and_later_ones_wait_for_it(fresh, new_folder, llm):
    long = replace(TWENTY, max_tokens=100)
    inbox = fresh._client.engine.inbox
    with ThreadPoolExecutor(3) as pool:
        with engines.held_after(3) as held:
            before = pool.submit(fresh.generate, [PROMPTS[0]], long)
            assert held.wait(60)
            with engines.arrival(inbox):
                update = pool.submit(fresh.update_weights, new_folder)
            with engines.arrival(inbox):
                after = pool.submit(fresh.generate, [PROMPTS[0]], long)
        update.result()
        assert before.result()[0].token_ids == llm.generate([PROMPTS[0]], long)[0].token_ids
        assert after.result()[0].token_ids == fresh.generate([PROMPTS[0]], long)[0].token_ids
        assert after.result()[0].token_ids != before.result()[0].token_ids
