"""Drafters, which propose the candidates that a tree is built from."""

from collections.abc import Callable
from typing import Any

from kdtree_jax.drafters.dflash import DFlash
from kdtree_jax.drafters.dflash2 import DFlash2, DFlash2Config
from kdtree_jax.drafters.dflash_config import DFlashConfig
from kdtree_jax.drafters.dspark import DSpark, DSparkConfig
from kdtree_jax.drafters.ngram import Ngram, NgramConfig
from kdtree_jax.drafters.protocol import Drafter, DrafterConfig
from kdtree_jax.fields import Fields
from kdtree_jax.layers.runtime import Runtime

# Loading, converting and training all go by this table. The first row that fits a config wins.
_TRAINED: dict[type[DFlashConfig], Callable[[Any, Runtime], DFlash]] = {
    DFlash2Config: DFlash2,
    DSparkConfig: DSpark,
    DFlashConfig: DFlash,
}
_DRAFTERS: dict[Any, Callable[[Any, Runtime], Drafter]] = {**_TRAINED, NgramConfig: Ngram}


def read_drafter_config(config: Fields) -> DFlashConfig:
    return next(kind for kind in _TRAINED if kind.describes(config)).from_config(config)


def build_drafter(config: DrafterConfig, runtime: Runtime) -> Drafter:
    """The drafter, with any weights declared but empty."""
    return _DRAFTERS[type(config)](config, runtime)


def build_trained_drafter(config: DFlashConfig, runtime: Runtime) -> DFlash:
    """As `build_drafter`, for a caller that needs one with weights."""
    return _TRAINED[type(config)](config, runtime)
