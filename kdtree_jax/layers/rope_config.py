"""Finds RoPE's settings in a config, among the places where transformers' versions put them."""

import warnings

from kdtree_jax.fields import Fields

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_THETA = "rope_theta"


def read_sections(config: Fields, default_theta: float | None) -> tuple[Fields, float]:
    """The section that describes the scaling, and theta.

    transformers 4 writes `rope_scaling` and `rope_theta`, and transformers 5 writes
    `rope_parameters`. A file that both have touched, or a person, may have all three.
    """
    old = _section(config, "rope_scaling")
    new = _section(config, "rope_parameters")
    for holder in (config, old, new):
        holder.only("partial_rotary_factor", 1)
    if old.values and new.values:
        _check_agreement(config, old, new)
    holder = next((holder for holder in (old, new) if _THETA in holder), config)
    theta = holder.number(_THETA, default_theta) if default_theta else holder.number(_THETA)
    return (old if old.values else new), theta


def scaling_kind(scaling: Fields) -> tuple[str, str]:
    """The key that names the kind of scaling, and its value. A factor needs a kind."""
    key = "rope_type" if "rope_type" in scaling else "type"
    return key, scaling.string(key) if "factor" in scaling else scaling.string(key, "default")


def _section(config: Fields, key: str) -> Fields:
    """A section may be repeated for each type of layer."""
    section = config.section(key, {})
    each = [section.section(kind) for kind in sorted(_LAYER_TYPES) if kind in section]
    if any(other.values != each[0].values for other in each):
        raise config.error(key, "differs between the types of layer, which is not supported")
    return each[0] if each else section


def _check_agreement(config: Fields, old: Fields, new: Fields) -> None:
    """Scaling may be added to plain parameters, as model cards advise. Nothing may conflict."""
    # This is where transformers looks for theta once there is a rope_scaling.
    theta = (old if _THETA in old else config).number(_THETA, None)
    two_thetas = theta is not None and new.number(_THETA, theta) != theta
    two_scalings = scaling_kind(new)[1] != "default" and _scaling(old) != _scaling(new)
    if two_thetas or two_scalings:
        about = _THETA if two_thetas else "the scaling"
        raise config.error("rope_scaling", f"and rope_parameters disagree on {about}; keep one")
    if theta is None and _THETA in new:
        warnings.warn(
            f"{config.file}: rope_scaling is used with the rope_theta of rope_parameters, which "
            "transformers would drop; move the scaling into rope_parameters",
            stacklevel=1,
        )


def _scaling(section: Fields) -> dict[str, object]:
    keys = {key for key in section.values if key in section} - {_THETA, "type"}
    return {key: section.values[key] for key in keys} | {"rope_type": scaling_kind(section)[1]}
