"""The sizes of MoonViT, Kimi's vision tower, and of its projector."""

from dataclasses import dataclass

from kdtree_jax.fields import Fields
from kdtree_jax.images.sizing import MERGED

_KIMI_PLACEHOLDER_ID = 163605


@dataclass(frozen=True)
class VisionConfig:
    width: int
    mlp_width: int
    heads: int
    blocks: int
    patch_size: int
    position_table: tuple[int, int]  # its rows and columns
    projector_eps: float
    placeholder_id: int  # the token that stands for each of an image's rows in a prompt

    @classmethod
    def from_config(cls, config: Fields) -> "VisionConfig | None":
        """None if the config describes no tower. Keys may be Moonshot's or transformers'."""
        vision = config.section("vision_config", {})
        if "vt_hidden_size" not in vision and "hidden_size" not in vision:
            return None

        def size(prefix: str, key: str) -> int:
            return vision.integer(
                key if key in vision and prefix + key not in vision else prefix + key
            )

        if vision.values.get("merge_kernel_size") != MERGED:
            vision.only("merge_kernel_size", [MERGED, MERGED])
        vision.only("mm_projector_type", "patchmerger")
        vision.only("projector_hidden_act", "gelu")
        width = size("vt_", "hidden_size")
        heads = size("vt_", "num_attention_heads")
        if width % (4 * heads):  # RoPE turns one pair by the column, and the next by the row
            raise vision.error("vt_hidden_size", "must give each head a multiple of 4 values")
        placeholder_id = config.integer("image_token_id", _KIMI_PLACEHOLDER_ID, low=0)
        projector_eps = config.number("projection_layer_norm_eps", 1e-5)
        return cls(
            width=width,
            mlp_width=size("vt_", "intermediate_size"),
            heads=heads,
            blocks=size("vt_", "num_hidden_layers"),
            patch_size=vision.integer("patch_size", 14),
            position_table=(size("init_", "pos_emb_height"), size("init_", "pos_emb_width")),
            projector_eps=vision.number("projector_ln_eps", projector_eps),
            placeholder_id=config.integer("media_placeholder_token_id", placeholder_id, low=0),
        )

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def token_bytes(self) -> int:
        """Of the pixels that make one token."""
        return 3 * (MERGED * self.patch_size) ** 2
