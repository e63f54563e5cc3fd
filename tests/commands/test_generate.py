import json
import os
import re
from contextlib import redirect_stdout
from pathlib import Path

import jax
import numpy as np
import pytest

from kdtree_jax import LLM, SamplingParams
from kdtree_jax.cli.results import print_stream
from kdtree_jax.cli.show_tree import draw_round
from kdtree_jax.client.call import Call
from kdtree_jax.client.client import EngineClient
from kdtree_jax.client.completion import Completion, Stats
from kdtree_jax.decode.round import RoundResult
from pallas_kernels import backends
from ref.tree import build_tree
from tests.support import commands, draws
from tests.support.commands import SMALL


@pytest.fixture
def prompt_of(run, toy_target, monkeypatch):
    """The ids that the engine would be handed. None is made."""

    def stop(_, requests):
        raise SystemExit(next(iter(requests)).prompt_ids)

    monkeypatch.setattr(EngineClient, "__init__", lambda *_: None)
    for method in "stream", "results":
        monkeypatch.setattr(EngineClient, method, stop)
    return lambda *arguments, **stdin: run("--model", toy_target, *arguments, **stdin)[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", ""], "the prompt is empty"),
        (["-p", "-"], "the prompt is empty"),
        (["--prompt-ids", ""], "the prompt is empty"),
        (["--prompt-ids", "1,99999"], "from 0 to 2047, got 99999"),
        (["--prompt-ids=-1"], "from 0 to 2047, got -1"),
        (["--prompt-ids", "1,,x"], "--prompt-ids"),
        (["-p", "x, " * 700], "no room for output in the context"),
        (["--tree-budget", "-1"], "tree_budget must be an integer from 0 to 512, got -1"),
        (["--tree-budget", "513"], "from 0 to 512, got 513"),
        (["--kernel-backend", "mosaic"], "no NVIDIA GPU; use auto or xla"),
        (["--max-tokens", "0"], "max_tokens"),
        (["--temperature", "nan"], "temperature must be a number from 0"),
        (["--top-p", "1.5"], "top_p must be a number from 0 to 1"),
        (["--system-prompt", "x"], "needs a chat template"),
        (["--model", "preset:demo"], "give a prompt"),
        (["--draft-model", "preset:kimi-k2.6-dflash"], "7168, but the target has 128"),
        (["--tensor-parallel-size", "3"], "allows 1, 2, 4, 8"),
        (["--model", "preset:kimi-k2.6", "--prompt-ids", "1"], "the model does not fit"),
        (["--dry-run", "--device-memory", "big"], "such as 96GiB"),
        (["--process-id", "0"], "go together"),
        (["--resume"], "--resume needs --output"),
        (["--chat"], "no chat template"),
        (["-p", "caf\udce9"], "the prompt is not valid Unicode at character 3"),
        (["--max-token", "5"], "unrecognized arguments"),
    ],
)
def test_a_mistake_gets_one_line_and_status_two(arguments, message, run, monkeypatch):
    monkeypatch.setattr(backends, "gpu_generation", lambda: None)
    status, out, err = run(*arguments)
    assert (status, out) == (2, "")
    assert re.fullmatch(f"error: .*{re.escape(message)}.*\n", err)


def test_the_command_applies_the_chat_template(prompt_of):
    user, reply = [302, *b"user", 310, *b"Hi", 301], [303, *b"assistant", 310, 312]
    assert prompt_of("-p", "Hi") == user + reply
    system = [306, *b"system", 310, *b"S", 301]
    assert prompt_of("-p", "Hi", "--system-prompt", "S", "--no-thinking") == [
        *system,
        *user,
        *reply,
        313,
    ]
    assert prompt_of("--prompt-ids", "[1, 2 3]") == [1, 2, 3]


@pytest.mark.parametrize(
    ("option", "mark"),
    [
        ({"continue_final_message": True, "add_generation_prompt": False}, {}),
        ({}, {"partial": True}),
    ],
)
def test_a_batch_entry_and_llm_continue_a_turn(
    option, mark, prompt_of, toy_target, tmp_path, monkeypatch
):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Go", **mark}]
    (tmp_path / "in.json").write_text(json.dumps({"messages": messages, **option}))
    ids = prompt_of("--prompts-file", tmp_path / "in.json")
    assert ids[-2:] == [*b"Go"]
    monkeypatch.setattr(EngineClient, "gather", lambda self, requests, _: self.results(requests))
    llm = LLM(toy_target)
    for chat in llm.chat, llm.stream_chat:
        with pytest.raises(SystemExit) as submitted:
            chat(messages, continue_final_message=bool(option))
        assert submitted.value.code == ids


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_stdin_stays_text(encoding, prompt_of):
    text = " é<think>\r\n"
    ids = prompt_of("-p", "-", "--ignore-chat-template", stdin=text.encode(encoding))
    assert ids == list(text.encode())


def test_json_has_the_whole_completion(run, toy_target):
    params = SamplingParams(temperature=2, top_p=0.9, top_k=40, min_p=0.01, seed=3)
    flags = "--temperature 2 --top-p 0.9 --top-k 40 --min-p 0.01 --seed 3 --logprobs --json"
    status, out, _ = run("--model", toy_target, "--prompt-ids", "1,2", *flags.split(), *SMALL)
    completion = json.loads(out)
    assert status == 0
    assert list(completion) == [
        *("format_version", "text", "token_ids", "finish_reason", "logprobs", "reasoning", "stats")
    ]
    draws.assert_sampled([1, 2], completion["token_ids"], params, completion["logprobs"])
    assert (completion["stats"]["rounds"], completion["stats"]["acceptance_length"]) == (2, 1.0)
    assert completion["stats"]["kernel_backend"]["verify_attention"] == "xla"


@pytest.mark.parametrize(
    ("plain_rounds", "auto", "reason"),
    [
        (3, True, "; 3 rounds were plain, as --tree-budget auto was timing them or found them"),
        (4, False, "; all rounds were plain, as --tree-budget is 0"),
        (0, True, "tokens/s; prompt"),
    ],
)
def test_the_statistics_say_when_and_why_rounds_were_plain(plain_rounds, auto, reason, capsys):
    stats = Stats(4, 1.0, 9.0, 9.0, 0.0, {}, plain_rounds=plain_rounds)
    print_stream([Completion("", [1] * 5, "length", None, None, stats)], auto=auto)
    assert reason in capsys.readouterr().err


def test_a_tree_is_drawn_with_its_accepted_path():
    log_probs, ids = np.log(np.float32([[[0.6, 0.4], [0.9, 0.1]]])), np.array([[[1, 2], [3, 4]]])
    tree = build_tree(log_probs, ids, np.array([9]), budget=4)
    tree = type(tree)(*(field[0] for field in tree))
    result = RoundResult(np.array([2, 3, 7]), np.array(3), np.array([0, 3, 4]), tree)
    assert draw_round(5, result, str).splitlines() == [
        "round 5: emitted 2 3 7",
        "* 9",
        "  ├── 1 0.60",
        "  │   └── 3 0.54",
        "  └─* 2 0.40",
        "      └─* 3 0.36",
    ]


def test_a_chat_session_keeps_its_history(run, toy_target, monkeypatch):
    prompts, submit = [], Call.submit
    monkeypatch.setattr(
        Call, "submit", lambda self, r: submit(self, r) or prompts.append(r[0].prompt_ids)
    )
    typed = b"Hi\n\n" + b"x" * 500 + b"\nAnd?\r\n"
    status, out, err = run("--model", toy_target, "--chat", "--no-thinking", *SMALL, stdin=typed)
    assert status == 0 and err.count("error: the conversation has") == 1
    reply = bytes(prompts[1][len(prompts[0]) : prompts[1].index(301, len(prompts[0]))]).decode()
    assert reply and out.startswith(f"{reply}\n")
    assert prompts[1][: len(prompts[0])] == prompts[0]
    assert bytes(prompts[1][-18:-14]) == b"And?"


def test_a_closed_pipe_ends_cleanly(toy_target):
    arguments = "-m", "kdtree_jax.generate", "--model", toy_target, "--prompt-ids", "1,2", *SMALL
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        # As many devices as here, so that it finds the programs that other tests compiled.
        piped = commands.finish(commands.start(*arguments, stdout=pipe, devices=jax.device_count()))
    assert piped.returncode == 141
    assert "Traceback" not in piped.stderr


def test_a_full_disk_is_named_once(run):
    # Closing the file would raise again if the command had left its output waiting.
    with Path("/dev/full").open("w") as full, redirect_stdout(full):
        status, _, err = run("--dry-run")
    assert (status, err) == (1, "error: [Errno 28] No space left on device\n")
