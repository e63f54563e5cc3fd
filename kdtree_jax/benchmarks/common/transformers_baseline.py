"""transformers as a baseline. It and torch are optional, so they are imported on first use."""

import statistics
import time
from typing import Any

from kdtree_jax.errors import UserError
from kdtree_jax.layers.vision_config import VisionConfig

_WARM_UP_STEPS = 5


class TransformersModel:
    """A checkpoint's greedy `generate`."""

    def __init__(self, name: str, dtype: str, device: str) -> None:
        torch, transformers = _libraries()
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
        self._model = model.to(device)
        self._torch = torch

    def generate(self, prompt_ids: list[int], max_tokens: int, lookup: int | None) -> list[int]:
        """`lookup` is how many tokens its prompt lookup drafts, or None for plain decoding."""
        ids = self._torch.tensor([prompt_ids], device=self._model.device)
        output = self._model.generate(
            ids,
            attention_mask=self._torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=max_tokens,
            prompt_lookup_num_tokens=lookup,
        )
        return output[0, len(prompt_ids) :][:max_tokens].tolist()  # lookup may overshoot


def import_vision_tower() -> None:
    """It takes seconds, which another process can spend meanwhile."""
    _vision_classes()


def vision_tower_seconds(
    vision: VisionConfig,
    hidden: int,
    grid: tuple[int, int],
    *,
    dtype: str,
    device: str,
    repeats: int,
) -> float:
    """The median wall time of Kimi's tower and projector, on a grid of patches."""
    torch, transformers = _libraries()
    tower_class, projector_class = _vision_classes()
    sizes = {
        "hidden_size": vision.width,
        "intermediate_size": vision.mlp_width,
        "num_attention_heads": vision.heads,
        "num_hidden_layers": vision.blocks,
        "patch_size": vision.patch_size,
        "pos_emb_height": vision.position_table[0],
        "pos_emb_width": vision.position_table[1],
    }
    config = transformers.Kimi_K25Config(vision_config=sizes, projection_hidden_size=vision.width)
    config.text_config.hidden_size = hidden
    floats = getattr(torch, dtype)
    seconds = []
    with torch.device(device):
        tower = tower_class._from_config(config.vision_config, dtype=floats).eval()
        projector = projector_class(config).to(floats).eval()
        shape = grid[0] * grid[1], 3, vision.patch_size, vision.patch_size
        patches = torch.randn(shape, dtype=floats)
        grids = torch.tensor([[1, *grid]])
    with torch.inference_mode():
        for _ in range(_WARM_UP_STEPS + repeats):
            start = time.perf_counter()
            projector(tower(patches, grid_thw=grids).pooler_output)[0, 0, 0].item()
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[-repeats:])


def _vision_classes() -> tuple[Any, Any]:
    _libraries()
    from transformers.models.kimi_k25 import modeling_kimi_k25 as kimi

    return kimi.Kimi_K25VisionModel, kimi.Kimi_K25MultimodalProjection


def _libraries() -> tuple[Any, Any]:
    try:
        import torch
        import transformers
    except ModuleNotFoundError as error:
        raise UserError(
            f"the baseline needs {error.name}; install torch and transformers"
        ) from None
    return torch, transformers
