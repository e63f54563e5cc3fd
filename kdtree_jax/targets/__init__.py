"""Target models, by `model_type`."""

from collections.abc import Callable

from kdtree_jax.fields import Fields
from kdtree_jax.targets.kimi import KimiConfig
from kdtree_jax.targets.llama import LlamaConfig
from kdtree_jax.targets.protocol import TargetConfig

_READERS: dict[str, Callable[[Fields], TargetConfig]] = {
    "kimi_k25": KimiConfig.from_config,
    "kimi_k2": KimiConfig.from_config,
    "deepseek_v3": KimiConfig.from_config,
    "llama": LlamaConfig.from_config,
    "qwen3": LlamaConfig.from_config,
}


def read_target_config(config: Fields) -> TargetConfig:
    if "dflash_config" in config:
        raise config.error("dflash_config", "marks a drafter; pass this one as the draft model")
    if (model_type := config.string("model_type")) not in _READERS:
        supported = ", ".join(_READERS)
        raise config.error("model_type", f"is {model_type!r}; the supported ones are {supported}")
    return _READERS[model_type](config)
