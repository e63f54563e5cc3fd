"""Keys that change a drafter's maths are honoured, or named in a warning."""

import numpy as np
import pytest

from kdtree_jax import SamplingParams, load
from kdtree_jax.inputs import InputProcessor
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.options import Options
from tests.support import probes, toy

WINDOW_KEYS = "use_sliding_window", "sliding_window", "layer_types"
BARE = {key: value for key, value in toy.DRAFTER.items() if key not in WINDOW_KEYS}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
FULL = {"layer_types": ["full_attention"] * 2}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def drafter_config(top, inner):
    return BARE | top | {"dflash_config": BARE["dflash_config"] | inner}


@pytest.fixture
def read(toy_target, tmp_path):
    def read(top, inner):
        toy.write_config(tmp_path, drafter_config(top, inner))
        return Blueprint.read(Options(model=toy_target, draft_model=tmp_path))

    return read


@pytest.mark.parametrize(
    ("top", "inner", "windows", "causal"),
    [
        ({}, {"causal": True}, [None, None], [True, True]),
        ({"is_causal": False}, {"causal": True}, [None, None], [False, False]),
        ({"sliding_window": 9}, {}, [None, None], [False, False]),
        (MIXED | {"sliding_window": 9}, {}, [9, None], [True, False]),
        (MIXED | {"sliding_window": 9}, {"causal": False}, [9, None], [False, False]),
        (MIXED, {"use_swa": True, "swa_window_size": 5}, [5, None], [True, False]),
        (MIXED | {"sliding_window": 9}, {"swa_window_size": 5}, [5, None], [True, False]),
        ({"sliding_window": 9}, {"use_swa": True}, [9, 9], [False, False]),
        (FULL, {"use_swa": True, "swa_window_size": 5, "causal": True}, [5, 5], [True, True]),
        (
            {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
            {},
            [None, 9],
            [False, True],
        ),
    ],
)
def test_every_spelling_of_a_window_is_read(top, inner, windows, causal, read):
    assert read(top, inner).drafter.config.layers == tuple(zip(windows, causal, strict=True))


@pytest.mark.parametrize(
    ("top", "inner", "message"),
    [
        ({"use_gemma_norm": True}, {}, 'without "use_gemma_norm": true'),
        ({"projector_type": "domino"}, {}, 'without "projector_type": "domino"'),
        ({}, {"projector_type": "domino"}, 'without "projector_type": "domino"'),
        ({}, {"attention_sink_bias": True}, "attention_sink_bias"),
        ({}, {"use_aux_hidden_state": False}, "use_aux_hidden_state"),
        ({}, {"next_years_key": 3}, 'without "next_years_key": 3'),
        (MIXED, {}, "neither sliding_window nor swa_window_size"),
    ],
)
def test_a_key_that_is_not_honoured_is_named(top, inner, message, read):
    with pytest.warns(UserWarning, match=message):
        read(top, inner)


def test_neutral_values_pass_in_silence(read):
    inner = {"projector_type": None, "shift_label": False, "conv_kernel_size": 0, "emb_dim": 0}
    top = {"use_gemma_norm": False, "is_neox_style": True, "markov_rank": 0}
    assert read(top, inner).drafter.config == read({}, {}).drafter.config


def test_a_mask_embedding_is_named(read, tmp_path):
    (tmp_path / "mask_embedding.pt").write_text("never unpickled")
    with pytest.warns(UserWarning, match=r"mask_embedding\.pt .* is not read"):
        read({}, {})


def test_a_context_past_the_drafters_limit_is_named(read):
    def request(blueprint, max_tokens, max_model_len=toy.CONTEXT):
        inputs = InputProcessor(blueprint, max_model_len)
        inputs.request(toy.prompt(90), SamplingParams(max_tokens=max_tokens))

    request(read({}, {}), 300)
    limited = read({"max_position_embeddings": 100}, {})
    request(limited, 10)
    request(limited, 300, max_model_len=100)
    with pytest.warns(UserWarning, match="max_position_embeddings of 100 tokens"):
        request(limited, 11)


def test_honoured_keys_give_the_drafts_of_equivalent_weights(weights, toy_target, tmp_path):
    """The toy drafter's weights, rewritten so that they need all four keys to mean the same."""
    half = toy.DRAFTER["head_dim"] // 2
    interleave = np.arange(2 * half).reshape(2, half).T.ravel()
    tensors = toy.drafter_tensors()
    for name, tensor in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight", "q_norm.weight", "k_norm.weight")):
            heads = tensor.reshape(-1, 2 * half, *tensor.shape[1:])
            tensors[name] = np.ascontiguousarray(heads[:, interleave].reshape(tensor.shape))
        elif name.endswith("v_proj.weight") or name == "norm.weight":
            tensors[name] = tensor * toy.BF16(4)
    top = toy.DRAFTER | {"is_neox_style": False, "logit_scale": 0.25}
    config = drafter_config(top, {"attention_value_scale": 0.25, "shift_label": True})
    toy.write_checkpoint(tmp_path, config, tensors)
    rewritten = load(toy_target, tmp_path, tensor_parallel_size=1, dtype="float32")

    _, expected = probes.draft_log_probs(weights, toy.prompt(20))
    _, shifted = probes.draft_log_probs(rewritten, toy.prompt(20))
    np.testing.assert_allclose(shifted[1:], expected[:-1], atol=1e-4, rtol=0)
