"""Reads a DFlash drafter's config.json, and checks that it fits its target."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from kdtree_jax.drafters.dflash_variants import (
    holder_of,
    refuse_other_formats,
    warn_of_ignored_keys,
)
from kdtree_jax.errors import UserError
from kdtree_jax.fields import Fields
from kdtree_jax.layers.gqa import GQAConfig
from kdtree_jax.targets.protocol import TargetConfig

_FULL = "full_attention"
_SLIDING = "sliding_attention"


class Reach(NamedTuple):
    """What one layer's queries see."""

    window: int | None
    causal: bool  # within the block


@dataclass(frozen=True)
class DFlashConfig:
    hidden_size: int
    vocab_size: int
    ffn_width: int
    block_size: int
    mask_token_id: int
    tap_ids: tuple[int, ...]
    target_layers: int | None
    attention: GQAConfig
    layers: tuple[Reach, ...]
    max_positions: int | None = None
    value_scale: float = 1.0
    logit_scale: float = 1.0
    predicts_next: bool = False  # each slot scores the position after its own

    @classmethod
    def from_config(cls, config: Fields) -> "DFlashConfig":
        dflash = config.section("dflash_config", {})

        def get[T](read: Callable[..., T], key: str, *default: object, **limits: int) -> T:
            return read(holder_of(key, config), key, *default, **limits)

        refuse_other_formats(config)
        warn_of_ignored_keys(config)
        if not (tap_ids := get(Fields.integers, "target_layer_ids")):
            raise holder_of("target_layer_ids", config).error("target_layer_ids", "is empty")
        return cls(
            hidden_size=config.integer("hidden_size"),
            vocab_size=config.integer("vocab_size"),
            ffn_width=config.integer("intermediate_size"),
            block_size=get(Fields.integer, "block_size", low=2),
            mask_token_id=get(Fields.integer, "mask_token_id", low=0),
            tap_ids=tap_ids,
            target_layers=get(Fields.integer, "num_target_layers", None),
            attention=GQAConfig.from_config(
                config,
                head_dim=config.integer("head_dim"),
                qk_norm=True,
                interleaved=not get(Fields.boolean, "is_neox_style", True),
            ),
            layers=_read_layers(config, dflash),
            max_positions=config.integer("max_position_embeddings", None),
            value_scale=get(Fields.number, "attention_value_scale", 1.0),
            logit_scale=get(Fields.number, "logit_scale", 1.0),
            predicts_next=get(Fields.boolean, "shift_label", False),
        )

    def with_switches(self, causal: bool | None, rope_amplitude: float | None) -> "DFlashConfig":
        """Overrides the two points on which engines disagree. Neither can change the output."""
        layers = self.layers
        attention = self.attention
        if causal is not None:
            layers = tuple(
                reach._replace(causal=causal and reach.window is not None) for reach in layers
            )
        if rope_amplitude is not None:
            attention = replace(attention, rope=replace(attention.rope, amplitude=rope_amplitude))
        return replace(self, layers=layers, attention=attention)

    def split_sizes(self) -> dict[str, int]:
        return {
            "the drafter's num_attention_heads": self.attention.heads,
            "the drafter's intermediate_size": self.ffn_width,
            "the drafter's tapped width": len(self.tap_ids) * self.hidden_size,
        }

    def check_fits(self, target: TargetConfig) -> None:
        def refuse(ours: str, theirs: str) -> UserError:
            return UserError(
                f"the drafter does not fit the target: {ours}, but the target {theirs}"
            )

        if self.hidden_size != target.hidden_size:
            raise refuse(f"its hidden_size is {self.hidden_size}", f"has {target.hidden_size}")
        if self.vocab_size != target.vocab_size:
            raise refuse(f"its vocab_size is {self.vocab_size}", f"has {target.vocab_size}")
        if self.mask_token_id >= target.vocab_size:
            raise refuse(
                f"its mask_token_id is {self.mask_token_id}", f"has {target.vocab_size} ids"
            )
        layers = f"has {target.num_layers} layers"
        if max(self.tap_ids) >= target.num_layers:
            raise refuse(f"its target_layer_ids reach {max(self.tap_ids)}", layers)
        if self.target_layers not in (None, target.num_layers):
            raise refuse(f"its num_target_layers is {self.target_layers}", layers)


def _read_window(config: Fields, dflash: Fields) -> int | None:
    if "swa_window_size" in dflash:
        return dflash.integer("swa_window_size")
    if "sliding_window" not in config:  # transformers erases it unless use_sliding_window is set
        warnings.warn(
            f"{config.file} has sliding layers, but neither sliding_window nor swa_window_size; "
            "they see the whole context, so fewer drafts may be accepted",
            stacklevel=1,
        )
    return config.integer("sliding_window", None)


def _read_layers(config: Fields, dflash: Fields) -> tuple[Reach, ...]:
    """Exporters spell windows in several ways. These are read as vLLM reads them."""
    count = config.integer("num_hidden_layers")
    first_sliding = count
    if config.boolean("use_sliding_window", False):
        first_sliding = config.integer("max_window_layers", count, low=0)
    implied = [_SLIDING if index >= first_sliding else _FULL for index in range(count)]
    kinds = config.strings("layer_types", implied)
    if len(kinds) != count or not set(kinds) <= {_FULL, _SLIDING}:
        raise config.error("layer_types", f"must be {count} entries of {_FULL} or {_SLIDING}")

    # NVIDIA's exporter sets use_swa and leaves layer_types full.
    all_slide = dflash.boolean("use_swa", False) and _SLIDING not in kinds
    window = _read_window(config, dflash) if all_slide or _SLIDING in kinds else None
    causal = config.boolean("is_causal", dflash.boolean("causal", None))
    return tuple(
        Reach(
            window=window if all_slide or kind == _SLIDING else None,
            causal=kind == _SLIDING if causal is None else causal,
        )
        for kind in kinds
    )
