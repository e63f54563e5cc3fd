"""`train drafter --chats`, and `bench acceptance` on what it writes."""

import json
import re
import signal

import jax
import numpy as np
import pytest

from kdtree_jax import LLM, SamplingParams, bench, train
from kdtree_jax.benchmarks.acceptance import made_up, topics
from kdtree_jax.cli.chats import read_questions, with_answer
from kdtree_jax.config import EngineConfig
from kdtree_jax.drafters import read_drafter_config
from kdtree_jax.fields import Fields
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.options import Options
from kdtree_jax.training.batches import Chat, hold_out, pack
from kdtree_jax.training.blocks import block_states, tables_of
from kdtree_jax.training.distil import Distiller
from kdtree_jax.training.optimize import Schedule
from kdtree_jax.training.starting_point import StartingPoint
from kdtree_jax.training.teacher import Teacher
from tests.support import commands, conditioned, probes, toy

# The target counts through these tokens, so a token tells which comes next and nothing else does.
CYCLE = np.random.RandomState(0).permutation(24).tolist()
TARGET = toy.LLAMA | {"vocab_size": 33, "num_hidden_layers": 1, "tie_word_embeddings": False}
TARGET |= {"eos_token_id": None}
SHAPES = toy.DRAFTER | {"vocab_size": 33, "num_target_layers": 1, "head_dim": 8, "block_size": 4}
SHAPES |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
SHAPES |= {"dflash_config": {"mask_token_id": 32, "target_layer_ids": [0]}}
ENTRIES = [
    {"prompt_ids": CYCLE[: 1 + start], "max_tokens": 21, "temperature": 0} for start in range(8)
]
SHARDS = min(2, jax.device_count())  # two do not divide the vocabulary

# As `python -m`, but the process is killed in the step after its first save.
KILLED = """
import os, signal
from kdtree_jax import train
from kdtree_jax.training.distil import Distiller
step = Distiller.step
def fatal(self, chats, index):
    if index == 22:
        os.kill(os.getpid(), signal.SIGKILL)
    return step(self, chats, index)
Distiller.step = fatal
train.command.run(train.main)
"""


def write_lines(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    toy.write_checkpoint(folder / "target", TARGET, toy.chain_tensors(TARGET, [*CYCLE, CYCLE[0]]))
    toy.write_config(folder / "shapes", SHAPES)
    write_lines(folder / "chats.jsonl", ENTRIES)
    return folder


def flags(folder, output):
    return (
        *("drafter", "--model", folder / "target", "--chats", folder / "chats.jsonl"),
        *("--output", output, "--config", folder / "shapes", "--markov-rank", 16),
        *("--steps", 40, "--save-every", 20, "--learning-rate", 1e-2, "--batch-tokens", 256),
        *("--tensor-parallel-size", SHARDS, "--dtype", "float32", "--max-num-seqs", 1),
    )


def acceptances(out):
    return [float(each) for each in re.findall(r"gives (\S+) tokens a round", out)]


def test_training_learns_resumes_after_a_kill_and_gives_a_drafter_that_loads(folder, run, tmp_path):
    status, out, err = run(*flags(folder, tmp_path / "whole"), main=train.main)
    assert status == 0, err
    first, _, last = acceptances(out)
    assert first < 1.3 and last == 4 and "training: 7 chats, with 147 tokens" in err

    output = tmp_path / "resumed"
    killed = commands.finish(
        commands.start("-c", KILLED, *flags(folder, output), devices=jax.device_count())
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    halfway = conditioned.stored_arrays(output)
    for changes, message in (
        ((), "holds an unfinished training; pass --resume"),
        (("--resume", "--seed", 1), "differs in --seed: it had 0, and this has 1"),
    ):
        status, _, err = run(*flags(folder, output), *changes, main=train.main)
        assert status == 2 and message in err
    status, out, err = run(*flags(folder, output), "--resume", main=train.main)
    assert status == 0 and out.startswith("step 20:") and "Answering" not in err
    whole, resumed = map(conditioned.stored_arrays, (tmp_path / "whole", output))
    np.testing.assert_equal(resumed, whole)
    assert not any(np.array_equal(halfway[name], whole[name]) for name in whole)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "whole"]

    options = {"tensor_parallel_size": 1, "dtype": "float32", "max_num_seqs": 1}
    with LLM(folder / "target", output, tree_budget=3, draft_topk=1, **options) as llm:

        def rounds():
            [completion] = llm.generate([CYCLE[:3]], SamplingParams(max_tokens=21))
            assert completion.token_ids == CYCLE[3:]
            return completion.stats.rounds

        assert rounds() == 5
        llm.update_weights(draft={name: np.zeros_like(array) for name, array in whole.items()})
        assert rounds() > 15
        llm.update_weights(draft=tmp_path / "whole")
        assert rounds() == 5

    status, out, err = run(
        *("acceptance", "--model", folder / "target", "--draft-model", output, "--json"),
        *(
            "--prompts-file",
            folder / "chats.jsonl",
            "--budgets",
            "chain",
            0,
            "--temperatures",
            0,
            9,
        ),
        *("--tensor-parallel-size", 1, "--dtype", "float32", "--max-num-seqs", 1),
        main=bench.main,
    )
    assert status == 0, err
    table = {
        (row["budget"], row["temperature"]): row["tokens a round"]
        for row in json.loads(out)["rows"]
    }
    assert (table["chain", 0], table[0, 0], table[0, 9]) == (4, 1, 1)
    assert 1 < table["chain", 9] < 4


@pytest.mark.parametrize(
    ("entries", "changes", "message"),
    [
        ([*ENTRIES[:2], {"prompt_ids": [33]}], (), "line 3: each token id of the prompt"),
        ([ENTRIES[0], {"prompt_ids": [1], "top_p": 2}], (), "line 2: top_p"),
        ([ENTRIES[0], {"messages": [{"content": "Hi"}]}], (), "line 2: .*role"),
        ([ENTRIES[0], {"prompt_ids": [1] * 256}], (), "line 2: .* too long for --batch-tokens 256"),
        ([ENTRIES[0], ENTRIES[0]], (), "needs two different prompts"),
        (ENTRIES, ("--rollouts", 5), "--rollouts is for Python files"),
        (ENTRIES, ("--init", "demo"), "--init has a config of its own"),
        (ENTRIES, ("--config", "preset:demo-dflash"), "hidden_size is 128, but the target has 64"),
        (ENTRIES, ("--save-every", 0), "--save-every must be"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(
    entries, changes, message, folder, run, tmp_path, monkeypatch
):
    monkeypatch.setattr(Blueprint, "load", lambda *_: pytest.fail("it loaded"))
    chats = write_lines(tmp_path / "bad.jsonl", entries)
    status, _, err = run(
        *flags(folder, tmp_path / "out"), "--chats", chats, *changes, main=train.main
    )
    assert status == 2 and re.search(message, err), err
    assert list(tmp_path.iterdir()) == [chats]


def test_the_flags_for_chats_need_chats(run, tmp_path):
    status, _, err = run("drafter", "--output", tmp_path, "--init", "demo", main=train.main)
    assert status == 2 and "--init needs --chats" in err


def test_all_answers_to_a_prompt_are_on_one_side():
    chats = [Chat(np.int32([prompt, 5, answer]), 1) for prompt in range(60) for answer in (1, 2)]
    training, held_out = hold_out([*chats, Chat(np.int32([99, 5]), 1)])
    assert (len(training), len(held_out)) == (114, 6)
    assert {chat.tokens[0] for chat in training}.isdisjoint(chat.tokens[0] for chat in held_out)


@pytest.mark.parametrize("kind", ["dspark", "dflash2"])
def test_training_scores_a_packed_chat_as_decoding_does(kind, load_on, toy_target, tmp_path):
    """The chat is the second of its batch, and twice as long as the drafter's window."""
    weights = load_on(1, toy_target, conditioned.write(kind, tmp_path))
    prompt = toy.prompt(150)
    anchor, proposal = probes.proposals(weights, prompt, 1)
    row, chain, expected = 0, [anchor], []
    while row >= 0:
        chain.append(proposal.token_ids[row, 0])
        expected.append(proposal.log_probs[row, 0])
        row = proposal.child_rows[row, 0]

    batch = pack([Chat(np.int32(toy.prompt(50, 1)), 9), Chat(np.int32(prompt + chain), 150)], 256)
    taps = Teacher(weights.without_drafter(), weights.tap_ids, 256)(batch).taps

    @jax.jit
    def log_probs(weights):
        drafter, target = weights.drafter, tables_of(weights.target)
        tokens, positions = batch.tokens[None], batch.positions[None]
        context = drafter.context_kv([tap[None] for tap in taps], positions)
        states = block_states(drafter, target, tokens, positions, context, np.int32([[64 + 150]]))
        stages = drafter.logits_after(target, states[0, 0], np.int32(chain[:-1]))
        return jax.nn.log_softmax(stages[-1]).max(-1)

    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(log_probs(weights), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["dflash", "dspark", "dflash2"])
def test_fine_tuning_starts_from_the_drafter_and_is_split_over_the_devices(
    kind, load_on, toy_target, toy_drafter, tmp_path
):
    source = toy_drafter if kind == "dflash" else conditioned.write(kind, tmp_path)
    tensors = getattr(conditioned, f"{kind}_tensors", toy.drafter_tensors)()
    weights = load_on(SHARDS, toy_target).without_drafter()
    rank = 16 if kind == "dflash" else None
    start = StartingPoint.choose(weights.target.config, init=source, shapes=None, markov_rank=rank)
    assert read_drafter_config(Fields(start.values, "config.json")) == start.config
    schedule = Schedule(steps=3, batch_size=128, learning_rate=1e-4, seed=0)
    distiller = Distiller(weights, start.config, start.arrays(0), start.added, schedule)
    for array in jax.tree.leaves(distiller.learner):
        assert array.ndim < 2 or array.addressable_shards[0].data.size * SHARDS == array.size

    before = dict(distiller.arrays())
    for name in before.keys() - start.added:
        np.testing.assert_array_equal(before[name], np.float32(tensors[name]), name)
    chats = [Chat(np.int32(toy.prompt(60)), 20)]
    assert distiller.step(chats, 1) > distiller.step(chats, 1)
    moved = {name: abs(array - before[name]).max() for name, array in distiller.arrays()}
    frozen = {"lm_head.weight", "d2t"} if kind == "dspark" else set()
    assert {name for name in moved if not moved[name]} == frozen
    if kind == "dflash":  # the new head adds nothing at first, and learns faster than the rest
        output = "markov_head.markov_w2.weight"
        assert output in start.added and not before[output].any()
        assert moved[output] > 3 * moved["fc.weight"]


@pytest.mark.parametrize("model", ["demo", "preset:kimi-k2.6", "preset:qwen3-8b"])
def test_a_new_drafter_fits_its_target_on_as_many_devices(model):
    target = Blueprint.read(Options(model), with_drafter=False).target.config
    config = StartingPoint.choose(target, init=None, shapes=None, markov_rank=None).config
    config.check_fits(target)
    devices = np.gcd.reduce(list(target.split_sizes().values()))
    assert config.markov_rank == 256 and all(
        size % devices == 0 for size in config.split_sizes().values()
    )


CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
HISTORY = [
    {"role": "user", "content": "Look."},
    {"role": "assistant", "reasoning": "Earlier.", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "A bird."},
]


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        ({"content": "A bird."}, r"</think>A bird\."),
        ({"reasoning_content": "So.", "content": "A bird."}, r"So\.</think>A bird\."),
        (
            {"reasoning": "Again.", "tool_calls": [CALL]},
            r'Again\.</think><.*"at": 1}.*<\|im_end\|>',
        ),
    ],
)
def test_a_given_answer_follows_the_prompt_that_kimi_was_served(answer, text, kimi_files, tmp_path):
    """Its template drops earlier reasoning once a turn has a final answer."""
    messages = [*HISTORY, {"role": "assistant", **answer}]
    path = write_lines(tmp_path / "chats.jsonl", [{"messages": messages, "tools": TOOLS}])
    [question] = read_questions(path, SamplingParams(), seed=0)
    options = Options(
        kimi_files, tree_budget=0, tensor_parallel_size=8, max_model_len=999, dtype="bfloat16"
    )
    config = EngineConfig.make(options, memory=DeviceMemory.named("h200"))
    args = train.make_parser().parse_args(["drafter", "--output", "."])
    prompt = question.entry.request(args, config).prompt_ids
    tokens, start = with_answer(question, prompt, args, config)
    decode = config.blueprint.tokenizer.decode
    assert tokens[:start] == prompt and "Earlier." in decode(prompt)
    assert re.fullmatch(text, decode(tokens[start:]))


def test_the_benchmark_times_a_step_on_dummy_weights(folder, run):
    models = "--model", folder / "target", "--draft-model", folder / "shapes"
    sizes = "--mock-devices", 1, "--tensor-parallel-size", 1, "--batch-tokens", 128
    status, out, err = run("training", "--json", *models, *sizes, main=bench.main)
    assert status == 0, err
    [row] = json.loads(out)["rows"]
    assert row["tokens"] == 128 and row["step s"] > 0
    assert ("planned GB" in row) == (jax.default_backend() == "gpu")
    status, _, err = run("training", *models[:3], "ngram", *sizes, main=bench.main)
    assert status == 2 and "needs a --draft-model that has weights" in err


def test_the_recipes_prompts_read_as_batch_files_and_hold_their_subjects_out(tmp_path):
    made_up.write_files(tmp_path)
    text = {path.stem: path.read_text().lower() for path in tmp_path.iterdir()}
    assert not [
        topic for topic in topics.OTHER if re.search(rf"\b{topic.lower()}\b", text["general"])
    ]
    names = re.compile(r"table (\w+) has the columns id, (\w+) and (\w+)")
    trained, held_out = (
        set(np.ravel(names.findall(text[n]))) for n in ("narrow", "narrow-held-out")
    )
    assert len(held_out) == 15 and trained.isdisjoint(held_out)
    assert len(read_questions(tmp_path / "other.jsonl", SamplingParams(), seed=0)) == 128
