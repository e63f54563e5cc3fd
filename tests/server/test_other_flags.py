"""vLLM's and SGLang's command lines."""

import json
import os
import re
import shlex

import pytest

from kdtree_jax import serve
from kdtree_jax.cli.other_flags import RULES
from kdtree_jax.config import EngineConfig
from kdtree_jax.errors import UserError
from kdtree_jax.options import Options
from kdtree_jax.server.app import POSTS
from kdtree_jax.server.model import ServedModel
from tests.support.replicas import MOONSHOT

TURNS = [{"role": "user", "content": "Hi"}]


def parse(line):
    return serve.make_parser().parse_args(shlex.split(line))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (MOONSHOT.format(model="a/b", devices=8), "--model a/b --tensor-parallel-size 8"),
        ("--max-model-len 256k", "--max-model-len 256000"),
        (
            "--max_model_len=256K --max-cache-tokens 1.5m",
            "--max-model-len 262144 --max-cache-tokens 1500000",
        ),
        ("--max-model-len -1 -pp 1 --block-size 64 --max-num-batched-tokens 8k -dcp 1", ""),
        ("--decode-context-parallel-size 8", "--context-parallel"),
        ("--kv-cache-dtype fp8_e4m3", "--kv-cache-dtype fp8"),
        ("--kv-cache-dtype bfloat16", ""),
        ("--load-format fastsafetensors --dtype float", "--dtype float32"),
        (
            """--speculative-config '{"model": "c/d", "num_speculative_tokens": 8}'""",
            "--draft-model c/d --tree-budget 8",
        ),
        (
            "--tree-budget auto -sc.method ngram -sc.num_speculative_tokens=3",
            "--draft-model ngram",
        ),
        ("-sc.method dspark -sc.model c/d", "--draft-model c/d"),
        ("--api-key k --trust-remote-code a/b", "--model a/b --api-key k"),
    ],
)
def test_vllms_flags_are_read_as_ours(theirs, ours):
    translated, plain = (vars(parse(line)) for line in (theirs, ours))
    differing = {name for name in plain if plain[name] != translated[name]}
    assert differing <= {"translation", "translated", "named_model"}


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (
            "--model-path a --tp 8",
            "--model-path .* use --model. --tp .* use --tensor-parallel-size",
        ),
        ("--mem-fraction-static 0.9", "use --gpu-memory-utilization"),
        ("--enable-expert-parallel", "has no counterpart: every expert"),
        ("--compilation_config.pass_config.fuse_allreduce_rms true", "has no counterpart"),
        ("--kt-cpuinfer 96", "--kt-cpuinfer is not a flag here, and has no counterpart"),
        ("--max-num-seq 2", "did you mean --max-num-seqs"),
        ("--kv-cache-dtype fp8_e5m2", "use fp8, which is e4m3"),
        ("--block-size 16", "can only be 64"),
        ("--scheduling-policy fcfs", "equal share"),
        ("-dp 2", "behind a router"),
        ("--max-num-batched-tokens 512", "no counterpart below 2048"),
        ("--max-model-len 1.5", "whole number"),
        ("--max-model-len long", "must be a size"),
        ("-tp --port 1", "-tp needs a value"),
        ("--trust-remote-code=no", "takes no value"),
        (
            """-sc '{"method": "eagle3", "model": "e"}'""",
            "use --draft-model z-lab/Kimi-K2.6-DFlash",
        ),
        ("""-sc '{"method": "ngram", "prompt_lookup_max": 4}'""", "counterpart for prompt_lookup"),
        ("""-sc '{"method": "dflash"}'""", "model is missing"),
        ("-sc dflash", "not valid JSON"),
        ("a/b --model c/d", "named twice"),
        ("--hf-token=hf_abc", "^--hf-token is not a flag here; use the variable HF_TOKEN$"),
    ],
)
def test_other_flags_are_refused_with_our_counterpart(line, problem):
    with pytest.raises(UserError, match=problem):
        parse(line)


def test_the_table_hides_no_flag_of_ours_and_advises_only_those_that_exist():
    own = {flag for action in serve.make_parser()._actions for flag in action.option_strings}
    for flag, rule in RULES.items():
        try:
            named = " ".join(rule.read("64"))
            assert flag not in own or named == f"{flag}=64"
        except UserError as error:
            named = str(error)
            assert flag not in own
        assert set(re.findall(r"--[a-z-]+", named)) <= own, flag


@pytest.fixture
def dry_run(monkeypatch, capsys):
    monkeypatch.setattr(serve, "_load", None)
    monkeypatch.setattr(serve, "_serve", None)
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def run(line):
        assert serve.main([*shlex.split(line), "--dry-run"]) == 0
        return capsys.readouterr().out

    return run


def test_a_dry_run_plans_kimi_for_cards_that_are_not_here(dry_run):
    line = MOONSHOT.format(model="preset:kimi-k2.6", devices=8) + " --device-memory h200"
    speculation = json.dumps({"model": "preset:kimi-k2.6-dflash", "num_speculative_tokens": 7})
    line += f" --load-format dummy -dcp 8 --max-model-len 256K -sc '{speculation}'"
    report = dry_run(line + " --gpu-memory-utilization 0.85 --kv-cache-dtype fp8")
    for part in (
        "devices: 8 x h200",
        "kimi-k2.6-dflash; tree budget 7",
        "context: 262,144 tokens; 32 requests at once",
        "split by --context-parallel",
        "tokens in FP8",
        "85% of the card",
        "-dcp is read as --context-parallel",
        "not needed here: --mm-encoder-tp-mode --trust-remote-code",
    ):
        assert part in report
    with pytest.raises(UserError, match="is bfloat16, but the cache has the model's float32"):
        dry_run("--kv-cache-dtype bfloat16 --dtype float32")
    with pytest.raises(UserError, match="-dcp can only be 1 or 8"):
        dry_run(line.replace("-dcp 8", "-dcp 2"))
    with pytest.raises(UserError, match=r"does not fit.*--gpu-memory-utilization sets"):
        dry_run(line + " --gpu-memory-utilization 0.3")


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--tool-call-parser hermes", "writes calls as Kimi does"),
        ("--reasoning-parser mistral", "only reasoning that ends in </think>"),
        ("--gpu-memory-utilization 90", "at most 1"),
        ("--default-chat-template-kwargs [1]", "must be a JSON object"),
        ("""--default-chat-template-kwargs '{"thinking": "no"}'""", "thinking must be True"),
        ("--chat-template absent.jinja", "cannot read absent.jinja"),
        ("--chat-template .python-version", "has no Jinja tag"),
        ("--chat-template '{% if %}'", "chat_template, line 1"),
    ],
)
def test_a_dry_run_checks_the_flags_against_the_model(dry_run, scripted_folder, flags, problem):
    with pytest.raises(UserError, match=problem):
        dry_run(f"{scripted_folder} -tp 1 {flags}")


def test_vllms_key_variable_closes_the_server_too(dry_run, scripted_folder):
    os.environ["VLLM_API_KEY"] = "open-sesame"
    report = dry_run(f"{scripted_folder} -tp 1")
    assert "API keys: 1" in report and "sesame" not in report
    os.environ["VLLM_API_KEY"] = "open sesame"  # one key to vLLM, so neither word may be a key
    with pytest.raises(UserError, match="with no space"):
        dry_run(f"{scripted_folder} -tp 1")


SHOWS_SWITCHES = "{{ messages[0].content }}\n{{ thinking }} {{ tone }}\n"


@pytest.mark.parametrize("saved_as", ["text", "utf-8", "windows", "json"])
def test_a_chat_template_replaces_the_models(scripted_folder, tmp_path, saved_as):
    path = tmp_path / ("template.json" if saved_as == "json" else "template.jinja")
    path.write_text(
        json.dumps({"chat_template": SHOWS_SWITCHES}) if saved_as == "json" else SHOWS_SWITCHES,
        encoding="utf-8-sig" if saved_as == "windows" else "utf-8",
        newline="\r\n" if saved_as == "windows" else "\n",
    )
    given = SHOWS_SWITCHES if saved_as == "text" else path
    options = Options(scripted_folder, tensor_parallel_size=1, chat_template=given)
    tokenizer = EngineConfig.make(options).blueprint.tokenizer
    assert tokenizer.decode(tokenizer.apply_chat_template(TURNS)) == "Hi\nTrue "


@pytest.mark.parametrize(
    ("defaults", "path", "fields", "shown"),
    [
        ({"thinking": False, "tone": "dry"}, "chat/completions", {}, "False dry"),
        (
            {"tone": "dry"},
            "chat/completions",
            {"chat_template_kwargs": {"tone": "wry"}},
            "True wry",
        ),
        (
            {"thinking": False},
            "chat/completions",
            {"chat_template_kwargs": {"enable_thinking": True}},
            "True ",
        ),
        ({"thinking": False}, "chat/completions", {"reasoning_effort": "high"}, "True "),
        ({"thinking": True}, "chat/completions", {"thinking": {"type": "disabled"}}, "False "),
        ({"enable_thinking": False}, "responses", {}, "False "),
        ({"enable_thinking": False}, "responses", {"reasoning": {"effort": "low"}}, "True "),
        ({"tone": "dry"}, "messages", {}, "False dry"),
        ({"thinking": True}, "messages", {}, "True "),
        ({"thinking": True}, "messages", {"thinking": {"type": "disabled"}}, "False "),
    ],
)
def test_a_request_overrides_the_default_switches(scripted_folder, defaults, path, fields, shown):
    options = Options(scripted_folder, tensor_parallel_size=1, chat_template=SHOWS_SWITCHES)
    model = ServedModel.read(EngineConfig.make(options), ["m"], template_defaults=defaults)
    body = {"input" if path == "responses" else "messages": TURNS} | fields
    [choice] = POSTS[f"/v1/{path}"].parse(json.dumps(body).encode()).prepare(model).choices
    assert model.tokenizer.decode(choice.request.prompt_ids) == f"Hi\n{shown}"
