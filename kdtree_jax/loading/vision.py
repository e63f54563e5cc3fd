"""Decides whether a target gets its vision tower."""

from kdtree_jax.errors import UserError
from kdtree_jax.fields import Fields
from kdtree_jax.loading.locate import MANIFEST_FILE, Source
from kdtree_jax.loading.orbax import is_orbax
from kdtree_jax.loading.tensor_names import bare
from kdtree_jax.loading.weight_files import INDEX_FILE, tensor_files
from kdtree_jax.targets.protocol import Target

# transformers has a layout of its own for the tower, in which no name starts like this.
_MOONSHOTS_BLOCKS = "vision_tower.encoder."


def lacks_tower(source: Source, target: Target) -> bool:
    """Whether the weights are known to leave out the tower that the config describes.

    So do earlier releases' conversions, and fine-tunes of the text model. No weights are fetched.
    """
    if target.config.vision is None:
        return False
    try:
        if is_orbax(source):
            parts = Fields.read(source.folder / MANIFEST_FILE).section("parts")
            names = [name for part in parts.values for name in parts.strings(part)]
        elif source.snapshot is None or source.has(INDEX_FILE):
            names = list(tensor_files(source))
        else:
            return False
    except UserError:  # a plan needs no weights, and loading reports what is wrong with them
        return False
    return not any(bare(name).startswith(_MOONSHOTS_BLOCKS) for name in names if "vision" in name)
