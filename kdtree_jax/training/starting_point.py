"""The drafter that training starts from: a published one, or a new one sized for its target."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kdtree_jax.drafters import build_trained_drafter, read_drafter_config
from kdtree_jax.drafters.dflash_config import DFlashConfig
from kdtree_jax.drafters.dflash_variants import is_speculators, warn_of_unread_files
from kdtree_jax.drafters.dspark import USUAL_MARKOV_RANK
from kdtree_jax.errors import UserError
from kdtree_jax.fields import Fields
from kdtree_jax.layers.parameter import named_parameters
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.loading.locate import Source, locate
from kdtree_jax.loading.stored import NamedArrays, Reader
from kdtree_jax.loading.transfer import open_checkpoint
from kdtree_jax.sharding import allowed_shards
from kdtree_jax.targets.protocol import TargetConfig
from kdtree_jax.training.optimize import initial_arrays

_LAYERS = 3
_TAPS = 5
_MOST_KV_HEADS = 8
# Factors on random weights. A new Markov head adds nothing, so a trained drafter's drafts start as
# they were. A small last norm keeps a new drafter from starting out sure of wrong tokens.
_INITIAL_SCALES = {"markov_head.markov_w2.weight": 0.0, "norm.weight": 0.25}


@dataclass(frozen=True)
class StartingPoint:
    values: dict[str, Any]  # its config.json
    config: DFlashConfig
    source: Source | None  # of the config
    trained: Reader | None

    @classmethod
    def choose(
        cls, target: TargetConfig, *, init: str | None, shapes: str | None, markov_rank: int | None
    ) -> "StartingPoint":
        """`init` names a drafter, and `shapes` only a config. It checks all that it can."""
        if (name := init or shapes) is None:
            source = None
            fields = Fields(_sized_for(target), "the new drafter's config")
            markov_rank = USUAL_MARKOV_RANK if markov_rank is None else markov_rank
        else:
            source = locate(name, demo_part="drafter")
            fields = source.config()
        given = read_drafter_config(fields)
        given.check_fits(target)
        if given.has_own_head and init is None:
            raise UserError(f"{name} has a reduced vocabulary, which only --init can supply")
        trained = None
        if init is not None and source is not None:
            warn_of_unread_files(source.name, source.has)
            trained = open_checkpoint(source, build_trained_drafter(given, Runtime()))
        if markov_rank not in (None, getattr(given, "markov_rank", 0)):
            if type(given) is not DFlashConfig:
                raise UserError(
                    f"--markov-rank adds a head to a DFlash drafter, and {name} has one"
                )
            fields = Fields(_with_markov_head(fields, markov_rank), fields.file)
        values = {key: value for key, value in fields.values.items() if key != "auto_map"}
        return cls(values, read_drafter_config(fields), source, trained)

    @property
    def added(self) -> set[str]:
        """The weights that the trained drafter lacks."""
        if self.trained is None:
            return set()
        ours = named_parameters(build_trained_drafter(self.config, Runtime()))
        return ours.keys() - named_parameters(self.trained.model).keys()

    def arrays(self, seed: int) -> NamedArrays:
        weights = named_parameters(build_trained_drafter(self.config, Runtime()))
        if self.trained is not None:
            yield from self.trained.arrays()
            weights = {name: weights[name] for name in sorted(self.added)}
        for name, value in initial_arrays(weights, seed):
            yield name, value * _INITIAL_SCALES.get(name, 1)


def _with_markov_head(config: Fields, rank: int | None) -> dict[str, Any]:
    values = {**config.values, "markov_rank": rank}
    if "markov_rank" in config.section("dflash_config", {}):  # a key there wins
        values["dflash_config"] = values["dflash_config"] | {"markov_rank": rank}
    if is_speculators(config):
        values |= {"speculators_model_type": "dspark", "architectures": ["DSparkDraftModel"]}
    return values


def _sized_for(target: TargetConfig) -> dict[str, Any]:
    """A DFlash drafter that splits over any number of devices that the target does."""
    hidden = target.hidden_size
    devices = math.gcd(allowed_shards(target.split_sizes())[-1], hidden)
    head_dim = 128 if hidden >= 2048 else 64
    heads = _round_up(-(-hidden // head_dim), devices)
    # The last layers' states are about the next token, and say less of those after it.
    last = max(target.num_layers - 3, target.num_layers // 2)
    taps = np.linspace(min(1, last - 1) if last else 0, last, _TAPS).round()
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "vocab_size": target.vocab_size,
        "hidden_size": hidden,
        "intermediate_size": _round_up(5 * hidden // 2, math.lcm(devices, 128)),
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": heads,
        "num_key_value_heads": max(n for n in range(1, _MOST_KV_HEADS + 1) if heads % n == 0),
        "head_dim": head_dim,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "block_size": 8,
        "num_target_layers": target.num_layers,
        "dflash_config": {
            "mask_token_id": target.vocab_size - 1,  # any id will do, and the last is the rarest
            "target_layer_ids": sorted(set(map(int, taps))),
        },
    }


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
