"""Real weights that nobody here made: SmolLM2-135M-Instruct in float32, against transformers."""

import os

import jax
import pytest

from kdtree_jax import LLM, SamplingParams, load_tokenizer
from kdtree_jax.benchmarks.pretrained import MODEL
from kdtree_jax.benchmarks.pretrained.prompts import PROMPTS
from kdtree_jax.loading.locate import locate
from kdtree_jax.loading.weight_files import tensor_files
from tests.support import oracles

CHATS = [[{"role": "user", "content": text}] for texts in PROMPTS.values() for text in texts]
COPYING = slice(len(PROMPTS["repeat or edit"]))
MAX_TOKENS = 32


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    transformers = oracles.require("transformers")
    # Only transformers' own download may excuse these tests, so that a fault in ours fails them.
    try:
        transformers.AutoConfig.from_pretrained(MODEL, cache_dir=tmp_path_factory.mktemp("probe"))
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"transformers cannot reach the hub: {error}")
    source = locate(MODEL)
    source.fetch(sorted(set(tensor_files(source).values())))
    return source.folder


@pytest.fixture(scope="module")
def llm(folder):
    """Its nine heads split over one or three devices, but not over eight."""
    shards = 3 if jax.device_count() >= 3 else 1
    sizes = {"tensor_parallel_size": shards, "max_model_len": 256, "max_num_seqs": len(CHATS)}
    return LLM(folder, tree_budget=7, dtype="float32", **sizes)


@pytest.fixture(scope="module")
def completions(folder, llm):
    prompts = list(map(load_tokenizer(folder).apply_chat_template, CHATS))
    return llm.generate(prompts, SamplingParams(max_tokens=MAX_TOKENS))


@pytest.fixture(scope="module")
def model(folder):
    torch, loader = oracles.require("torch"), oracles.require("transformers").AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def theirs(folder):
    return oracles.require("transformers").AutoTokenizer.from_pretrained(folder)


def their_prompt(tokenizer, chat):
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def test_chat_prompts_have_transformers_ids(folder, theirs):
    turns = [
        ("system", "Be brief."),
        ("user", " 你好 👩‍👩‍👧\n\n"),
        ("assistant", "1 < 23"),
        ("user", "?"),
    ]
    ours = load_tokenizer(folder)
    for chat in [*CHATS, [{"role": role, "content": text} for role, text in turns]]:
        assert ours.apply_chat_template(chat) == their_prompt(theirs, chat)


def test_tokens_are_transformers_greedy_ones(model, theirs, completions):
    """One teacher-forced pass shows it: each token is the best after the ones before it."""
    torch = oracles.require("torch")
    for chat, completion in zip(CHATS, completions, strict=True):
        ids = completion.token_ids
        inputs = torch.tensor([their_prompt(theirs, chat) + ids[:-1]])
        assert ids == model(inputs, logits_to_keep=len(ids)).logits[0].argmax(-1).tolist()
        assert theirs.eos_token_id not in ids[:-1]
        assert len(ids) == MAX_TOKENS or ids[-1] == theirs.eos_token_id
        assert completion.text == theirs.decode(ids, skip_special_tokens=True)


def test_ngram_accepts_two_tokens_a_round_when_copying(completions):
    copies = completions[COPYING]
    assert sum(len(c.token_ids) - 1 for c in copies) >= 2 * sum(c.stats.rounds for c in copies)


def test_scores_and_a_repetition_penalty_match_transformers(llm, model, theirs):
    prompt = [token for chat in CHATS for token in their_prompt(theirs, chat)][:150]
    oracles.assert_scores_and_penalty(llm, model, prompt)
