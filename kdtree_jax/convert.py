"""Converts a Hugging Face target or drafter into a versioned Orbax checkpoint."""

from pathlib import Path

import jax

from kdtree_jax.cli import command
from kdtree_jax.drafters import build_trained_drafter, read_drafter_config
from kdtree_jax.drafters.dflash_variants import describes_a_drafter, warn_of_unread_files
from kdtree_jax.errors import UserError
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.loading import orbax
from kdtree_jax.loading.atomic import check_replaceable
from kdtree_jax.loading.locate import MANIFEST_FILE, Source, locate
from kdtree_jax.loading.stored import Loadable
from kdtree_jax.loading.transfer import open_checkpoint, with_progress
from kdtree_jax.loading.vision import lacks_tower
from kdtree_jax.targets import read_target_config


def main(argv: list[str] | None = None) -> None:
    parser = command.Parser(prog="python -m kdtree_jax.convert", description=__doc__)
    parser.add_argument("--hf-path", required=True, metavar="SRC", help="a folder or a hub id")
    parser.add_argument("--revision", help="a branch, tag or commit of a hub id")
    parser.add_argument("--output", required=True, type=Path, metavar="DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint in DIR")
    args = parser.parse_args(argv)

    output = args.output.expanduser().resolve()
    check_replaceable(output, overwrite=args.overwrite, marker=MANIFEST_FILE)
    source = locate(args.hf_path, revision=args.revision)
    if source.folder.is_relative_to(output):
        raise UserError(f"--output {args.output} would replace the source; choose another folder")
    reader = open_checkpoint(source, _empty_model(source))
    arrays = with_progress(reader.arrays(), reader.model, "Converting", delay=0)
    orbax.save(output, source.folder, arrays, overwrite=args.overwrite)
    command.note(f"wrote {args.output}")


def _empty_model(source: Source) -> Loadable:
    config = source.config()
    if describes_a_drafter(config):
        warn_of_unread_files(source.name, source.has)
        return build_trained_drafter(read_drafter_config(config), Runtime())
    target = read_target_config(config).build(Runtime())
    return target.without_vision() if lacks_tower(source, target) else target


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # so that it takes no GPU memory where there is one
    command.run(main)
