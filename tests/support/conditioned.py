"""Toy DSpark and DFlash2 checkpoints, written without the product's own declarations."""

import numpy as np

from kdtree_jax.drafters import build_trained_drafter, read_drafter_config
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.loading.locate import locate
from kdtree_jax.loading.transfer import open_checkpoint
from tests.support import toy

DRAFT_VOCAB, RANK, CANDIDATES = 100, 24, 8  # eight devices do not divide that vocabulary
_NOT_BACKBONE = "architectures", "block_size", "num_target_layers", "dflash_config"
BACKBONE = {key: value for key, value in toy.DRAFTER.items() if key not in _NOT_BACKBONE}
DSPARK = {
    "architectures": ["DSparkDraftModel"],
    "speculators_model_type": "dspark",
    "transformer_layer_config": BACKBONE,
    "aux_hidden_state_layer_ids": [3, 1],
    "block_size": 4,
    "mask_token_id": toy.MASK,
    "draft_vocab_size": DRAFT_VOCAB,
    "sample_from_anchor": True,
    "markov_rank": RANK,
}
SELECTOR = {
    "conv_kernel_size": 3,
    "conv_group_size": 16,
    "selector_rank": RANK,
    "selector_top_k": CANDIDATES,
}
DFLASH2 = toy.DRAFTER | {
    "architectures": ["DFlash2DraftModel"],
    "dflash_config": toy.DRAFTER["dflash_config"] | SELECTOR,
}


def reduced_vocabulary():
    """`t2d` and `d2t`."""
    kept = np.sort(np.random.RandomState(0).permutation(toy.VOCAB)[:DRAFT_VOCAB])
    return np.isin(np.arange(toy.VOCAB), kept), kept - np.arange(DRAFT_VOCAB)


def dspark_tensors():
    t = toy.Tensors(2)
    t["t2d"], t["d2t"] = reduced_vocabulary()
    t["lm_head.weight"] = toy.target_tensors()["lm_head.weight"][t["t2d"]]
    t.matrix("embed_tokens", toy.VOCAB, toy.HIDDEN)
    t["markov_head.markov_w1.weight"] = t.rng.randn(toy.VOCAB, RANK).astype(toy.BF16)
    t.matrix("markov_head.markov_w2", DRAFT_VOCAB, RANK)
    t.matrix("confidence_head.proj", 1, toy.HIDDEN + RANK)
    return toy.drafter_tensors() | t


def dflash2_tensors():
    t = toy.Tensors(3)
    for layer in range(toy.DRAFTER["num_hidden_layers"]):
        for name in (f"layers.{layer}.attention_conv", f"layers.{layer}.mlp_conv"):
            t[f"{name}.base_kernel"] = (t.rng.randn(2, 3, toy.HIDDEN) / 2).astype(toy.BF16)
            t.matrix(f"{name}.kernel_projection", 2 * 3 * toy.HIDDEN // 16, toy.HIDDEN)
    for name in ("predecessor", "successor"):
        codes = t.rng.randn(toy.VOCAB, RANK) / 2
        t[f"candidate_selector.{name}_codebook"] = codes.astype(toy.BF16)
    t.matrix("candidate_selector.hidden_projection", RANK, toy.HIDDEN)
    return toy.drafter_tensors() | t


def write(kind, folder):
    config, tensors = {"dspark": (DSPARK, dspark_tensors), "dflash2": (DFLASH2, dflash2_tensors)}[
        kind
    ]
    return toy.write_checkpoint(folder, config, tensors())


def stored_arrays(folder):
    """A drafter's weights as loading reads them, before a GPU would rearrange some."""
    source = locate(folder)
    drafter = build_trained_drafter(read_drafter_config(source.config()), Runtime())
    return dict(open_checkpoint(source, drafter).arrays())
