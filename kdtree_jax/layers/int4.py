"""Recognises compressed-tensors' symmetric group-32 INT4 in a config, and refuses the rest."""

from kdtree_jax.errors import UserError
from kdtree_jax.fields import Fields
from pallas_kernels.experts.packing import GROUP

_OTHER_SCHEMES = {"nvfp4": "NVFP4", "mxfp4": "MXFP4", "fp8": "FP8", "float-": "FP8"}


def uses_int4(config: Fields) -> bool:
    """Reads `quantization_config`, and refuses every scheme but this one by name."""
    quantization = config.section("quantization_config", {})
    if not quantization.values:
        return False
    refuse_other_schemes(quantization)
    quantization.only("format", "pack-quantized")
    quantization.only("kv_cache_scheme", None)
    groups = quantization.section("config_groups")
    for group in map(groups.section, groups.values):
        group.only("input_activations", None)
        weights = group.section("weights")
        supported = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group"}
        for key, value in (supported | {"group_size": GROUP}).items():
            weights.only(key, value)
        # The other orderings need no g_idx, and leave the columns where they are.
        if weights.values.get("actorder") in (True, "group", "dynamic"):
            weights.only("actorder", None)
    return True


def refuse_other_schemes(quantization: Fields) -> None:
    keys = ("quant_method", "format", "quant_algo")
    labels = " ".join(quantization.string(key, "") for key in keys).lower()
    scheme = next((name for sign, name in _OTHER_SCHEMES.items() if sign in labels), None)
    if scheme or quantization.string("quant_method") != "compressed-tensors":
        raise UserError(
            f"{quantization.file} describes {scheme or labels.upper().strip()} weights, which are "
            "not supported; use a checkpoint with compressed-tensors INT4 or bfloat16 experts"
        )
