"""The flags that mirror `LLM`'s arguments."""

import argparse
from dataclasses import fields, replace

import jax

from kdtree_jax.config import EngineConfig
from kdtree_jax.errors import UserError
from kdtree_jax.loading.blueprint import DTYPES, LOAD_FORMATS, ModelOptions
from kdtree_jax.loading.device_memory import DeviceMemory
from pallas_kernels.backends import BACKENDS


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", default="demo", help="demo (default), a folder, a hub id or preset:kimi-k2.6")
    add("--draft-model", help="a DFlash drafter, or ngram (default; the demo has its own)")
    add("--revision", help="a branch, tag or commit of a hub id (default: its default branch)")
    add("--draft-revision", help="the same for --draft-model")
    add(
        "--tree-budget",
        type=budget,
        default="auto",
        help="0 (plain) to 512, or auto (default)",
    )
    add(
        "--draft-topk", type=int, help="candidates a draft position (default: the budget, up to 64)"
    )
    add("--dtype", choices=DTYPES, default="auto", help="auto: float32 on a CPU, else bfloat16")
    add("--tensor-parallel-size", type=int, help="default: all devices that the shapes allow")
    add("--max-model-len", type=int, help="default: the config's limit, or what fits")
    add("--max-num-seqs", type=int, default=32, help="requests that run at once (default: 32)")
    add("--max-cache-tokens", type=int, help="the page pool's size (default: what fits)")
    add(
        "--enable-prefix-caching",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="reuse the pages of a prefix that was seen before (default: on)",
    )
    add(
        "--capture-collectives",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="put the collectives inside the CUDA graphs (default: off)",
    )
    add(
        "--context-parallel",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="split an MLA model's cache over the devices, so that more fits (default: off)",
    )
    add("--kernel-backend", choices=BACKENDS, default="auto", help="auto: Mosaic where it can run")
    add("--load-format", choices=LOAD_FORMATS, default="auto", help="dummy makes random weights")
    add(
        "--draft-causal",
        action=argparse.BooleanOptionalAction,
        help="whether the drafter's sliding layers are causal (default: from its config)",
    )
    add("--draft-rope-amplitude", type=float, help="of its cos and sin (default: from its config)")


def budget(text: str) -> int | str:
    return text if text == "auto" else int(text)


def make_config(
    args: argparse.Namespace, *, dry_run: bool = False, memory: DeviceMemory | None = None
) -> EngineConfig:
    """A dry run may plan for more devices than are here, or for `--device-memory`'s."""
    options = ModelOptions(
        **{field.name: getattr(args, field.name) for field in fields(ModelOptions)}
    )
    if dry_run and args.device_memory is not None:
        memory = DeviceMemory.named(args.device_memory)
        if options.dtype == "auto":
            options = replace(options, dtype="bfloat16")
    elif dry_run and (args.tensor_parallel_size or 0) > jax.device_count():
        if jax.default_backend() == "cpu":
            raise UserError("there is no GPU to plan for; name one, as in --device-memory h200")
        memory = DeviceMemory.here(jax.local_device_count())
    return EngineConfig.make(
        options,
        tree_budget=args.tree_budget,
        draft_topk=args.draft_topk,
        max_model_len=args.max_model_len,
        max_num_seqs=args.max_num_seqs,
        max_cache_tokens=args.max_cache_tokens,
        enable_prefix_caching=args.enable_prefix_caching,
        capture_collectives=args.capture_collectives,
        memory=memory,
    )
