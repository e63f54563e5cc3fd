"""RoPE's settings in each place where transformers looks for them, against transformers."""

import copy

import numpy as np
import pytest

from kdtree_jax.errors import UserError
from kdtree_jax.fields import Fields
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.options import Options
from kdtree_jax.targets import read_target_config
from tests.support import oracles, toy

BASE = {key: value for key, value in toy.QWEN3.items() if not key.startswith("rope_")}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
THETA = {"rope_theta": 5000.0}
PLAIN = {"rope_type": "default"} | THETA

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def rope(settings):
    return read_target_config(Fields(BASE | settings, "config.json")).attention.rope


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": YARN | THETA, "rope_scaling": {}},
        {"rope_parameters": YARN | THETA, "rope_scaling": None, "rope_theta": 77.0},
        {"rope_parameters": {}, "rope_scaling": YARN} | THETA,
        {"rope_parameters": PLAIN, "rope_scaling": YARN} | THETA,
        {"rope_parameters": YARN | THETA, "rope_scaling": YARN | {"type": "yarn"} | THETA},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}} | THETA,
        {"rope_scaling": YARN | {"factor": None}} | THETA,
        {"rope_scaling": YARN | {"truncate": False}} | THETA,
        {"rope_scaling": YARN, "original_max_position_embeddings": 30} | THETA,
    ],
)
def test_rope_is_read_as_transformers_reads_it(settings):
    config = oracles.require("transformers").AutoConfig.for_model(**copy.deepcopy(BASE | settings))
    theirs = oracles.require("transformers.models.qwen3.modeling_qwen3").Qwen3RotaryEmbedding(
        config
    )
    ours = rope(settings)
    np.testing.assert_allclose(ours.frequencies, theirs.inv_freq.numpy(), rtol=1e-5)
    assert ours.amplitude == pytest.approx(theirs.attention_scaling)


def test_scaling_added_by_hand_keeps_the_models_theta():
    with pytest.warns(UserWarning, match="which transformers would drop"):
        ours = rope({"rope_parameters": PLAIN, "rope_scaling": YARN})
    assert ours == rope({"rope_parameters": YARN | THETA})


def test_settings_for_each_type_of_layer_are_read():
    nested = {"rope_parameters": {"full_attention": YARN | THETA}}
    assert rope(nested) == rope({"rope_parameters": YARN | THETA})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_parameters": YARN, "rope_scaling": YARN | {"factor": 2}}, "disagree on the scal"),
        ({"rope_parameters": YARN, "rope_scaling": {"type": "default"}}, "disagree on the scal"),
        ({"rope_parameters": PLAIN, "rope_scaling": YARN, "rope_theta": 7}, "disagree on rope_th"),
        ({"rope_parameters": {"full_attention": YARN, "sliding_attention": PLAIN}}, "differs"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}, "rope_scaling": YARN}, "partial"),
    ],
)
def test_a_contradiction_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        rope(settings)


@pytest.mark.filterwarnings("default")
def test_kimis_real_config_reads_the_same_after_transformers_saves_it(kimi_files, tmp_path):
    oracles.require("transformers").Kimi_K25Config.from_pretrained(kimi_files).save_pretrained(
        tmp_path
    )
    saved, real = (Blueprint.read(Options(model=m)) for m in (tmp_path, kimi_files))
    assert saved.target.config == real.target.config
