"""The accept walk."""

import jax
from jaxtyping import Array, Int

from pallas_kernels.accept import mosaic, xla
from pallas_kernels.backends import Backend, ChosenBackend, choose_backend
from pallas_kernels.checks import Arguments
from pallas_kernels.recording import recordable
from pallas_kernels.trees import Accepted, Tree
from pallas_kernels.varying import varying_like


def accept_tree_backend(backend: Backend) -> ChosenBackend:
    return choose_backend("accept_tree", backend)


@recordable
def accept_tree(
    tree: Tree, target_token_ids: Int[Array, "B Q"], *, backend: Backend = "auto"
) -> Accepted:
    """Walks from the root along the target's choices, until no child holds the chosen token.

    Args:
        tree: as `build_tree` returns it.
        target_token_ids: the token that the target chose after each node.
        backend: "mosaic", "xla", or "auto" for Mosaic wherever it can run.
    """
    fields = ("node_token_ids", "next_token", "next_sibling")
    if not all(hasattr(tree, field) for field in fields):
        raise TypeError(f"accept_tree: tree must be a Tree, got {type(tree).__name__}")
    check = Arguments("accept_tree")
    inputs = [check.integers(f"tree.{field}", getattr(tree, field), "B Q") for field in fields]
    inputs.append(check.integers("target_token_ids", target_token_ids, "B Q"))
    accept = {"mosaic": mosaic.accept_tree, "xla": xla.accept_tree}[accept_tree_backend(backend)]
    with jax.enable_x64(False):
        path, proposed, length = varying_like(accept(*inputs), *inputs)
    # The path counts the root and `proposed` counts the bonus token, so the lengths are equal.
    return Accepted(path, proposed, accept_len=length, commit_len=length)
