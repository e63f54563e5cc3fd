"""`python -m tests.support.absent_card.engine sm_120 kimi-k2.6 8` compiles an engine's programs.

The preset and its drafter keep their widths, and have one layer of each kind. The engine holds
shapes in place of arrays. It prints, as JSON, the Mosaic kernels of each kind of step, and how many
collectives of each size of round keep scratch memory.
"""

import argparse
import json
import re
import tempfile
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp

from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.weights import Weights
from kdtree_jax.layers import moe
from kdtree_jax.layers.parameter import named_parameters, sharding_of, with_values
from kdtree_jax.layers.prepare import prepare_weights
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.loading.locate import locate
from kdtree_jax.options import Options
from kdtree_jax.runner import model_runner, round_steps
from kdtree_jax.runner.all_reduce import plan_fast_all_reduce
from kdtree_jax.runner.buckets import Mode
from kdtree_jax.runner.programs import Programs
from kdtree_jax.runner.prompt_steps import StartStep
from kdtree_jax.runner.round_steps import ChooseStep, RoundStep
from tests.support.absent_card.cards import pretend

_LAYERS = 2
_KERNEL_NAME = re.compile(r'"mosaic_gpu\w*".*?op_name="[^"]*?(\w+)/mpmd_map"')
_KEEPS_SCRATCH = re.compile(r'fusion-start\(.*"kind":"__triton_collective"')
_real_zeros = jnp.zeros


class Placed(jax.ShapeDtypeStruct):
    committed = True  # as an array on its devices is


def zeros(shape, dtype=None, *, device=None):
    return _real_zeros(shape, dtype) if device is None else Placed(shape, dtype, sharding=device)


@contextmanager
def shapes_for_arrays():
    """Nothing can be put on a card that is absent, and nothing can run there."""

    def placed_zeros(shape, dtype, sharding):
        return Placed(shape, dtype, sharding=sharding)

    with (
        mock.patch.object(jnp, "zeros", zeros),
        mock.patch.object(model_runner, "device_zeros", placed_zeros),
        mock.patch.object(round_steps, "device_zeros", placed_zeros),
        mock.patch.object(Programs, "send"),
        mock.patch.object(model_runner.ModelRunner, "rehearse"),
    ):
        yield


def write_short_configs(preset, folder):
    target, drafter = (
        json.loads((locate(f"preset:{name}").folder / "config.json").read_text())
        for name in (preset, f"{preset}-dflash")
    )
    target.get("text_config", target)["num_hidden_layers"] = _LAYERS
    drafter |= {"num_hidden_layers": _LAYERS, "num_target_layers": _LAYERS}
    drafter["dflash_config"]["target_layer_ids"] = [0]
    if "layer_types" in drafter:
        drafter["layer_types"] = drafter["layer_types"][-_LAYERS:]
    for name, config in ("model", target), ("draft_model", drafter):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    return {name: folder / name for name in ("model", "draft_model")}


def prepared_shapes(blueprint, mesh):
    empty = Weights(blueprint.target, blueprint.drafter, mesh, blueprint.stop_token_ids)
    with mock.patch.object(moe, "_fits_bfloat16", lambda weight: True):  # as published routers do
        weights = jax.eval_shape(lambda weights: prepare_weights(weights, mesh), empty)
    shapes = {
        name: Placed(weight.shape, weight.dtype, sharding=sharding_of(weight, mesh))
        for name, weight in named_parameters(weights).items()
    }
    return with_values(weights, shapes)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("card")
    parser.add_argument("preset")
    parser.add_argument("devices", type=int)
    parser.add_argument("--context-parallel", action="store_true")
    parser.add_argument("--capture-collectives", action="store_true")
    parser.add_argument("--wide", action="store_true", help="add a round that is left to NCCL")
    args = parser.parse_args()

    mesh = pretend(args.card, args.devices)
    with tempfile.TemporaryDirectory() as folder:
        options = Options(
            **write_short_configs(args.preset, Path(folder)),
            dtype="bfloat16",
            tensor_parallel_size=args.devices,
            context_parallel=args.context_parallel,
            max_model_len=8192,
            capture_collectives=args.capture_collectives,
        )
        config = EngineConfig.make(options, memory=DeviceMemory.named("h200"))
    # The whole model decides which rounds get XLA's all-reduce kernel.
    presets = {"model": f"preset:{args.preset}", "draft_model": f"preset:{args.preset}-dflash"}
    whole = EngineConfig.make(replace(options, **presets), memory=config.plan.memory)
    config = replace(config, buckets=whole.buckets)
    weights = prepared_shapes(config.blueprint, mesh)
    with shapes_for_arrays():
        runner = config.make_runner(weights)
        plain, tree, *_ = config.buckets.round_sizes_for(1)
        wide = config.buckets.round_sizes_for(32)[1]
        steps = [
            runner.prefill_step(config.buckets.mixed_tiles[0] if config.buckets.riders else 1),
            StartStep(Mode.SAMPLED),
            *runner.round_steps(plain, Mode.GREEDY),
            *runner.round_steps(tree, Mode.SAMPLED),
            ChooseStep(tree, Mode.FULL),
            *(runner.round_steps(wide, Mode.SAMPLED) if args.wide else []),
        ]
        runner.compile(steps)
    kernels = defaultdict(set)
    scratch = Counter()
    for step, program in runner.programs.compiled.items():
        text = program.as_text()
        kernels[type(step).__name__].update(_KERNEL_NAME.findall(text))
        size = step.size if isinstance(step, RoundStep) else None
        name = {plain: "plain", tree: "tree", wide: "wide", None: "prompt"}[size]
        scratch[name] += len(_KEEPS_SCRATCH.findall(text))
    planned = plan_fast_all_reduce(config.blueprint, config.buckets, config.plan.memory)
    report = {"kernels": kernels, "with scratch": scratch, "planned bytes": planned.get(tree)}
    print(json.dumps(report, default=sorted))


if __name__ == "__main__":
    main()
