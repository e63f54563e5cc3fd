"""vLLM's and SGLang's command lines, in one table.

A flag is read as ours, accepted because it asks for what we do anyway, or refused with our
counterpart. None is passed over in silence.
"""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

from kdtree_jax.config import EngineConfig
from kdtree_jax.errors import UserError, quote
from kdtree_jax.fields import Fields, parse_json
from kdtree_jax.runner.buckets import GPU_PREFILL_SIZES
from kdtree_jax.text.continuation import END_THINK
from pallas_kernels.attention.geometry import PAGE_SIZE

_CALL_FORMATS = {"kimi_k2": "Kimi", "hermes": "Qwen3", "qwen25": "Qwen3"}
_CALL_FORMATS |= dict.fromkeys(["llama3_json", "llama3"], "Llama 3.1")
_BFLOAT16 = "bfloat16", "bf16"  # as vLLM and SGLang name it


class Rule(NamedTuple):
    read: Callable[[str], list[str]]  # its value as flags of ours. It may raise a UserError
    takes_value: bool = True
    check: Callable[[str, EngineConfig], None] | None = None  # for what depends on the model


def _reads_as(*ours: str) -> Rule:
    return Rule(lambda _: list(ours), takes_value=False)


def _renamed(ours: str) -> Rule:
    return Rule(lambda value: [f"{ours}={value}"])


def _only(*values: Any, otherwise: str = "") -> Rule:
    """At these values it asks for what we do anyway."""

    def read(value: str) -> list[str]:
        if value not in map(str, values):
            fix = otherwise or "there is no counterpart"
            raise UserError(f"can only be {' or '.join(map(str, values))}; {fix}")
        return []

    return Rule(read)


def _refused(advice: str) -> Rule:
    def read(_: str) -> list[str]:
        raise UserError(advice)

    return Rule(read, takes_value=False)


def _use(counterpart: str) -> Rule:
    return _refused(f"is not a flag here; use {counterpart}")


def _none(reason: str) -> Rule:
    return _refused(f"has no counterpart: {reason}")


def _size(text: str) -> int:
    """As in vLLM, 256k is 256,000 and 256K is 262,144."""
    if not (match := re.fullmatch(r"(\d{1,18}(?:\.\d{1,9})?)([kmgKMG]?)", text.strip())):
        raise UserError(f"must be a size such as 4096, 256k or 256K, got {quote(text)}")
    power = " kmg".index(match[2].lower() or " ")
    size = Decimal(match[1]) * (1024 if match[2].isupper() else 1000) ** power
    if size != int(size):
        raise UserError(f"must be a whole number of tokens, got {quote(text)}")
    return int(size)


def _context(text: str) -> list[str]:
    return [] if text in ("auto", "-1") else [f"--max-model-len={_size(text)}"]


def _pass_limit(text: str) -> list[str]:
    if _size(text) < (ours := GPU_PREFILL_SIZES[-1]):
        raise UserError(f"has no counterpart below {ours}, the most that a stream waits for")
    return []


def _spelled(flag: str, **ours: str) -> Rule:
    """A flag that we have too, with more names for its values."""
    return Rule(lambda value: [f"{flag}={ours.get(value, value)}"])


def _cache_dtype(text: str) -> list[str]:
    if text == "fp8_e5m2":
        raise UserError("cannot be fp8_e5m2; use fp8, which is e4m3 with a scale for each token")
    ours = dict.fromkeys(_BFLOAT16, "auto") | dict.fromkeys(["fp8_e4m3", "fp8_ds_mla"], "fp8")
    return [f"--kv-cache-dtype={ours.get(text, text)}"]


def _is_the_models_dtype(value: str, config: EngineConfig) -> None:
    if value in _BFLOAT16 and (dtype := config.blueprint.target.runtime.dtype) != "bfloat16":
        raise UserError(f"is {value}, but the cache has the model's {dtype}; add --dtype bfloat16")


def _speculation(text: str) -> list[str]:
    if not isinstance(given := parse_json(text, "its value"), dict):
        raise UserError(f"must be a JSON object, got {quote(given)}")
    config = Fields(given, "is wrong")
    model = config.string("model", "")
    method = config.string("method", "ngram" if model in ("ngram", "[ngram]") else "dflash")
    if method not in ("dflash", "dspark", "ngram"):
        raise UserError(
            f"has the method {quote(method)}, and only dflash, dspark and ngram drafters load; "
            "for Kimi K2.6, use --draft-model z-lab/Kimi-K2.6-DFlash"
        )
    known = "method", "model", "revision", "num_speculative_tokens"
    if others := [key for key in given if key in config and key not in known]:
        raise UserError(f"has no counterpart for {', '.join(others)}; keep only {', '.join(known)}")
    ours = {
        "--draft-model": "ngram" if method == "ngram" else config.string("model"),
        "--draft-revision": config.string("revision", None),
        "--tree-budget": config.integer("num_speculative_tokens", None),
    }
    return [f"{flag}={value}" for flag, value in ours.items() if value is not None]


def _splits_over_all(value: str, config: EngineConfig) -> None:
    if value not in ("1", str(shards := config.blueprint.target.runtime.shards)):
        raise UserError(f"can only be 1 or {shards}, since the cache is split over all devices")


def _is_the_call_format(value: str, config: EngineConfig) -> None:
    """The format is read from the chat template. A model with none refuses tools when asked."""
    form = (tokenizer := config.blueprint.tokenizer) and tokenizer.call_format
    if form and _CALL_FORMATS.get(value) != form.family:
        raise UserError(f"is {quote(value)}, but this model writes calls as {form.family} does")


def _is_the_reasoning_format(value: str, config: EngineConfig) -> None:
    if value not in ("kimi_k2", "kimi", "deepseek_r1", "deepseek-r1", "deepseek_v3", "qwen3"):
        raise UserError(f"is {quote(value)}, but only reasoning that ends in {END_THINK} is read")


_ANYWAY = _reads_as()
_DCP = Rule(lambda value: [] if value == "1" else ["--context-parallel"], check=_splits_over_all)
_REPLICAS = "start a server for each replica, behind a router"
_ALL_DEVICES = "use --tensor-parallel-size, over several hosts if need be"
_HOSTS = "--coordinator-address, --num-processes and --process-id"
_KERNELS = _use("--kernel-backend, or leave it out: the kernels are chosen for the card")
_GRAPHS = _none("every program is compiled at the start, and runs as CUDA graphs")
_FROM_THE_MODEL = "it is read from the checkpoint"

_TABLE: dict[str, Rule] = {
    # vLLM's, which are read as ours.
    "-tp": _renamed("--tensor-parallel-size"),
    "-dcp --decode-context-parallel-size": _DCP,
    "-sc --speculative-config": Rule(_speculation),
    "--max-model-len": Rule(_context),
    "--max-cache-tokens": Rule(lambda text: [f"--max-cache-tokens={_size(text)}"]),
    "--dtype": _spelled("--dtype", float="float32"),
    "--kv-cache-dtype": Rule(_cache_dtype, check=_is_the_models_dtype),
    "--load-format": _spelled("--load-format", safetensors="auto", fastsafetensors="auto"),
    "--disable-uvicorn-access-log": _reads_as("--no-request-log"),
    # They ask for what we do anyway.
    "--trust-remote-code --no-trust-remote-code": _ANYWAY,  # a checkpoint's code is never needed
    "--enable-auto-tool-choice --enable-chunked-prefill --async-scheduling": _ANYWAY,
    "--enable-prompt-tokens-details --enable-request-id-headers": _ANYWAY,
    "--enable-server-load-tracking --enable-tokenizer-info-endpoint": _ANYWAY,
    "--disable-log-requests --no-enable-log-requests": _ANYWAY,  # these are about prompts
    "--disable-hybrid-kv-cache-manager --no-enforce-eager --no-enable-expert-parallel": _ANYWAY,
    "--enable-metrics --enable-cache-report --enable-mixed-chunk --skip-mm-profiling": _ANYWAY,
    "--tool-call-parser": Rule(lambda _: [], check=_is_the_call_format),
    "--reasoning-parser": Rule(lambda _: [], check=_is_the_reasoning_format),
    "--max-num-batched-tokens": Rule(_pass_limit),
    "--block-size --page-size": _only(PAGE_SIZE),
    "--mm-encoder-tp-mode": _only("data"),
    "-q --quantization": _only("compressed-tensors", otherwise=_FROM_THE_MODEL),
    "--tokenizer-mode --generation-config --chat-template-content-format": _only("auto"),
    "--logprobs-mode": _only("raw_logprobs"),
    "--swap-space": _only(0, otherwise="use --kv-offloading-size"),
    "--cpu-offload-gb": _only(0),
    "--kv-offloading-backend": _only("native"),
    "-pp --pipeline-parallel-size --pp-size": _only(1, otherwise=_ALL_DEVICES),
    "-dp --data-parallel-size --dp --dp-size": _only(1, otherwise=_REPLICAS),
    # vLLM's, which are refused.
    "--attention-backend --attention-config --moe-backend --moe-runner-backend": _KERNELS,
    "-cc --compilation-config --enforce-eager --max-cudagraph-capture-size": _GRAPHS,
    "-ep --enable-expert-parallel --all2all-backend --ep --ep-size --moe-a2a-backend": _none(
        "every expert is split over all devices"
    ),
    "--data-parallel-address --data-parallel-rpc-port --data-parallel-rank": _none(_REPLICAS),
    "--data-parallel-size-local --data-parallel-start-rank": _none(_REPLICAS),
    "--nnodes --node-rank --master-addr --master-port --dist-init-addr": _use(_HOSTS),
    "--headless --distributed-executor-backend": _use(_HOSTS),
    "--kv-transfer-config": _none("for host memory, use --kv-offloading-size"),
    "--disaggregation-mode": _none("a server prefills and decodes itself"),
    "--dcp-comm-backend": _none("a split cache always uses an all-to-all"),
    "--scheduling-policy --schedule-policy": _none("each request gets an equal share of the slots"),
    "--admin-api-key": _use("--admin-key"),
    "--num-gpu-blocks-override --kv-cache-memory-bytes": _use("--max-cache-tokens"),
    "--mm-processor-cache-gb --mm-processor-cache-type": _none("the images' cache has one size"),
    "--limit-mm-per-prompt": _none("to take no images at all, use --language-model-only"),
    "--download-dir": _use("the variable HF_HUB_CACHE"),
    "--hf-token": _use("the variable HF_TOKEN"),
    "--seed --random-seed": _use("each request's own seed"),
    "--tokenizer --tokenizer-path --hf-overrides": _none(_FROM_THE_MODEL),
    "--override-generation-config": _use("the checkpoint's generation_config.json"),
    "--enable-log-requests --log-requests": _none("prompts are never logged"),
    "--enable-lora --lora-modules --lora-paths": _none("merge the adapter into the weights"),
    "--ssl-keyfile --ssl-certfile --allowed-origins": _none("put a proxy in front"),
    "--config": _none("give the file's settings as flags"),
    # SGLang's, which are refused.
    "--model-path": _use("--model"),
    "--tp --tp-size": _use("--tensor-parallel-size"),
    "--dcp-size --enable-dp-attention": _use("--context-parallel, which splits the cache"),
    "--context-length": _use("--max-model-len"),
    "--mem-fraction-static": _use("--gpu-memory-utilization"),
    "--max-running-requests": _use("--max-num-seqs"),
    "--max-total-tokens": _use("--max-cache-tokens"),
    "--enable-hierarchical-cache --hicache-size --hicache-ratio": _use("--kv-offloading-size"),
    "--disable-radix-cache": _use("--no-enable-prefix-caching"),
    "--speculative-algorithm --speculative-draft-model-path": _use("--draft-model"),
    "--speculative-num-draft-tokens --speculative-num-steps": _use("--tree-budget"),
    "--speculative-eagle-topk": _use("--draft-topk"),
    "--watchdog-timeout": _use("--stall-seconds"),
    "--chunked-prefill-size": _none("the engine sizes each prefill pass itself"),
    "--disable-cuda-graph --cuda-graph-max-bs --enable-torch-compile": _GRAPHS,
}
RULES = {flag: rule for flags, rule in _TABLE.items() for flag in flags.split()}
