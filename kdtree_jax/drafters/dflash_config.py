"""Reads the config.json of DFlash's backbone, and checks that it fits its target.

The authors of each drafter write the backbone's keys at the top level. The `speculators` package
nests them, and has its own names and meanings for the rest.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from kdtree_jax.drafters.dflash_variants import (
    backbone_of,
    holder_of,
    is_speculators,
    is_z_lab_format,
    names_dspark,
    refuse_other_variants,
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
    draft_vocab_size: int  # the tokens that it drafts from
    ffn_width: int
    block_size: int
    depth: int  # the positions that it drafts
    mask_token_id: int
    tap_ids: tuple[int, ...]
    target_layers: int | None
    attention: GQAConfig
    layers: tuple[Reach, ...]
    max_positions: int | None = None
    value_scale: float = 1.0
    logit_scale: float = 1.0
    predicts_next: bool = False  # each slot scores the position after its own
    window_before_block: bool = False  # a window counts back from the block, not from each slot

    @classmethod
    def describes(cls, config: Fields) -> bool:
        """Whether a drafter's config is of this kind. DFlash is what no relative claims."""
        return True

    @classmethod
    def own_fields(cls, config: Fields) -> dict[str, Any]:
        """What a relative adds to the backbone."""
        return {}

    @classmethod
    def from_config(cls, config: Fields) -> Self:
        def get[T](read: Callable[..., T], key: str, *default: object, **limits: int) -> T:
            return read(holder_of(key, config), key, *default, **limits)

        refuse_other_variants(config)
        warn_of_ignored_keys(config)
        nested = is_speculators(config)
        backbone = backbone_of(config)
        hidden_size = backbone.integer("hidden_size")
        vocab_size = backbone.integer("vocab_size")
        block_size = get(Fields.integer, "block_size", *([8] if nested else []), low=2)
        anchor_drafts = _anchor_drafts(config)
        usual_head_dim = [hidden_size // backbone.integer("num_attention_heads")] if nested else []
        return cls(
            hidden_size=hidden_size,
            vocab_size=vocab_size,
            draft_vocab_size=_read_draft_vocab_size(config, vocab_size),
            ffn_width=backbone.integer("intermediate_size"),
            block_size=block_size,
            depth=block_size if anchor_drafts else block_size - 1,
            mask_token_id=get(Fields.integer, "mask_token_id", low=0),
            tap_ids=_read_tap_ids(config),
            target_layers=get(Fields.integer, "num_target_layers", None),
            attention=GQAConfig.from_config(
                backbone,
                head_dim=backbone.integer("head_dim", *usual_head_dim),
                qk_norm=True,
                interleaved=not get(Fields.boolean, "is_neox_style", True),
            ),
            layers=_read_speculators_layers(config) if nested else _read_layers(config),
            max_positions=backbone.integer("max_position_embeddings", None),
            value_scale=get(Fields.number, "attention_value_scale", 1.0),
            logit_scale=get(Fields.number, "logit_scale", 1.0),
            predicts_next=anchor_drafts or get(Fields.boolean, "shift_label", False),
            window_before_block=nested,
            **cls.own_fields(config),
        )

    @property
    def has_own_head(self) -> bool:
        return self.draft_vocab_size < self.vocab_size

    def with_switches(self, causal: bool | None, rope_amplitude: float | None) -> Self:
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
            raise refuse(f"its tapped layers, counted from 0, reach {max(self.tap_ids)}", layers)
        if self.target_layers not in (None, target.num_layers):
            raise refuse(f"its num_target_layers is {self.target_layers}", layers)


def _anchor_drafts(config: Fields) -> bool:
    """Whether slot 0 drafts too. DSpark's authors always have it do so, and write no key for it.

    `speculators` wrote none either before it had the choice, and then slot 0 never drafted.
    """
    key = "sample_from_anchor"
    by_default = names_dspark(config) and not is_speculators(config)
    return not is_z_lab_format(config) and holder_of(key, config).boolean(key, by_default)


def _read_draft_vocab_size(config: Fields, vocab_size: int) -> int:
    if is_z_lab_format(config):
        return vocab_size
    key = "draft_vocab_size"
    if (size := config.integer(key, 32000 if is_speculators(config) else vocab_size)) > vocab_size:
        raise config.error(key, f"is {size}, which is more than the vocab_size of {vocab_size}")
    return size


def _read_tap_ids(config: Fields) -> tuple[int, ...]:
    key = "aux_hidden_state_layer_ids" if is_speculators(config) else "target_layer_ids"
    holder = holder_of(key, config)
    if not (ids := holder.integers(key)):
        raise holder.error(key, "is empty")
    if not is_speculators(config):
        return ids
    # These count the embedding as 0, so that the output of layer k is k + 1.
    if 0 in ids:
        raise holder.error(key, "has 0, and drafters that tap the embedding are not supported")
    return tuple(index - 1 for index in ids)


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


def _read_layer_types(config: Fields) -> tuple[str, ...]:
    count = config.integer("num_hidden_layers")
    first_sliding = count
    if config.boolean("use_sliding_window", False):
        first_sliding = config.integer("max_window_layers", count, low=0)
    implied = [_SLIDING if index >= first_sliding else _FULL for index in range(count)]
    kinds = config.strings("layer_types", implied)
    if len(kinds) != count or not set(kinds) <= {_FULL, _SLIDING}:
        raise config.error("layer_types", f"must be {count} entries of {_FULL} or {_SLIDING}")
    return kinds


def _read_speculators_layers(config: Fields) -> tuple[Reach, ...]:
    backbone = backbone_of(config)
    window = backbone.integer("sliding_window", None)
    by_default = config.string("speculators_model_type") == "dflash2"
    causal = window is not None and not config.boolean("sliding_window_non_causal", by_default)
    reaches = {_SLIDING: Reach(window, causal), _FULL: Reach(None, causal=False)}
    return tuple(reaches[kind] for kind in _read_layer_types(backbone))


def _read_layers(config: Fields) -> tuple[Reach, ...]:
    """Exporters spell windows in several ways. These are read as vLLM reads them."""
    dflash = config.section("dflash_config", {})
    kinds = _read_layer_types(config)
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
