"""vLLM 0.26 with its own choice of back ends and graphs, behind the lines that
`engine_process.py` describes. It runs in vLLM's environment, so it imports nothing of ours."""

import json
import os
import sys
import threading
import time
from itertools import count
from queue import SimpleQueue
from typing import Any

import torch
import vllm
from vllm.model_executor.layers.fused_moe.layer import MoERunner
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16_marlin as marlin,
)
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

_PASS_TOKENS = 8192
_GRAPH_TOKENS = 512  # its default for a server, which our lower `max_num_seqs` would reduce
_EXPERTS_A_TOKEN = 8
_EXPERT_SETS = 2
_LEAST_EXPERTS_SIZE = 10**7  # elements, in a layer's array of weights or scales
_CACHE_BYTES_A_TOKEN = 74_000  # the target's and the drafter's


def main() -> None:
    # vLLM logs to stdout, so the messages get a descriptor of their own.
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def say(**message: Any) -> None:
        print(json.dumps(message), file=output, flush=True)

    routing = torch.zeros(_PASS_TOKENS, _EXPERTS_A_TOKEN, dtype=torch.int32, device="cuda")
    engine = _load(json.loads(sys.argv[1]), routing)
    inbox = SimpleQueue[Any]()
    threading.Thread(target=_read_input, args=[inbox], daemon=True).start()
    say(ready=f"vLLM {vllm.__version__}")
    numbers = count()
    while True:
        if inbox.empty() and engine.has_unfinished_requests():
            steps = [(int(s.request_id), s.outputs[0].token_ids, s.finished) for s in engine.step()]
            say(at=time.monotonic(), steps=steps)
            continue
        match inbox.get():
            case {"requests": requests}:
                started = time.monotonic()
                for ids, *rest in requests:
                    prompt = {"prompt_token_ids": ids}
                    engine.add_request(str(next(numbers)), prompt, _params(*rest))
                say(started=started)
            case {"experts_of": tokens}:
                say(experts=len(set(routing[:tokens].flatten().tolist())))
            case _:
                return


def _load(setup: dict[str, Any], routing: Any) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # another process would lack our changes
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ["VLLM_HOST_IP"] = "127.0.0.1"
    _share_experts("create_weights")
    _share_experts("process_weights_after_loading")

    def load_weights(_: Any, model: Any, *__: Any) -> None:
        _fill(model)
        _record_routing(model, routing)

    DummyModelLoader.load_weights = load_weights
    drafts = {
        "method": "dflash",
        "model": setup["drafter"],
        "num_speculative_tokens": setup["budget"],
    }
    return vllm.LLM(
        setup["target"],
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=setup["max_model_len"],
        max_num_seqs=setup["max_num_seqs"],
        max_num_batched_tokens=_PASS_TOKENS,
        max_cudagraph_capture_size=_GRAPH_TOKENS,
        kv_cache_memory_bytes=setup["pool_tokens"] * _CACHE_BYTES_A_TOKEN,
        gpu_memory_utilization=0.05,  # only checked at the start, since the cache's size is given
        speculative_config=drafts if setup["budget"] else None,
    ).llm_engine


def _share_experts(method_name: str) -> None:
    """As in our engine, the layers share a few sets of experts, each far larger than L2."""
    experts = marlin.CompressedTensorsWNA16MarlinMoEMethod
    method = getattr(experts, method_name)
    layers = count()
    sets: list[dict[str, Any]] = [{} for _ in range(_EXPERT_SETS)]

    def sharing(self: Any, layer: Any, *arguments: Any, **options: Any) -> None:
        method(self, layer, *arguments, **options)
        shared = sets[next(layers) % _EXPERT_SETS]
        for name, weight in layer.named_parameters(recurse=False):
            if weight.numel() > _LEAST_EXPERTS_SIZE:
                weight.data = shared.setdefault(name, weight.data)

    setattr(experts, method_name, sharing)


def _fill(model: Any) -> None:
    """vLLM's own dummies send all tokens to the same experts. Here the target's layers add little
    to a token's embedding, so its experts follow the token, and are uniform for random ones."""
    is_drafter = "DFlash" in type(model).__name__
    for name, parameter in model.named_parameters():
        weight = parameter.data
        if "packed" in name:
            weight.random_(-(2**31), 2**31 - 1)
        elif not weight.is_floating_point():
            continue
        elif "bias" in name:
            weight.zero_()
        elif "norm" in name:  # sharp attention gives each of a block's positions its own draft
            weight.fill_(3 if "q_norm" in name or "k_norm" in name else 1)
        elif "embed" in name:
            weight.normal_()
        elif "scale" in name:
            weight.fill_(2e-4)
        elif is_drafter or "mlp.gate." in name or "lm_head" in name:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight.normal_(0, 1e-3)


def _record_routing(model: Any, routing: Any) -> None:
    """The last layer copies its choices to `routing`, in its graphs too."""
    for block in [module for module in model.modules() if isinstance(module, MoERunner)][-1:]:
        block.router.set_capture_fn(lambda ids: routing[: len(ids)].copy_(ids))


def _params(tokens: int, settings: dict[str, Any]) -> Any:
    return vllm.SamplingParams(
        max_tokens=tokens,
        ignore_eos=True,
        detokenize=False,
        output_kind=vllm.sampling_params.RequestOutputKind.DELTA,
        **settings,
    )


def _read_input(inbox: SimpleQueue[Any]) -> None:
    for line in sys.stdin:
        inbox.put(json.loads(line))
    inbox.put(None)


if __name__ == "__main__":
    main()
