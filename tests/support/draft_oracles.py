"""Toy drafters that the `speculators` and `dflash` packages build, save and run.

Each function saves one in `folder`, and returns a function of the target's layer outputs, the
tokens and the anchor. That gives `Drafts`, which come from the package's own modules.
"""

import copy
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tests.support import conditioned, oracles, toy

TAPS = [1, 0]  # out of order, and with the target's last layer


class Drafts(NamedTuple):
    log_probs: Callable  # (position, the token before) -> [vocabulary], -inf where it cannot draft
    chain: list[int]  # the greedy draft


def layer_outputs(target, token_ids):
    """transformers' own list ends with the state after the final norm."""
    outputs = []
    hooks = [
        layer.register_forward_hook(lambda _, __, output: outputs.append(output))
        for layer in target.model.layers
    ]
    target(oracles.require("torch").tensor([token_ids]))
    for hook in hooks:
        hook.remove()
    return outputs


def _spread(token_ids, logits):
    log_probs = np.full(toy.VOCAB, -np.inf)
    log_probs[token_ids.ravel().numpy()] = logits.ravel().log_softmax(-1).numpy()
    return log_probs


def _qwen3_config(settings):
    settings = {key: value for key, value in copy.deepcopy(settings).items() if key != "model_type"}
    return oracles.require("transformers").Qwen3Config(**settings)


def _randomize(model, keep=()):
    """The tables that condition on a token get large values, so that they decide the drafts."""
    torch = oracles.require("torch")
    torch.manual_seed(1)
    for name, tensor in model.state_dict().items():
        if not name.startswith(keep):
            size = 1 if "_w1" in name or "predecessor" in name else tensor.shape[-1] ** -0.5
            values = torch.randn_like(tensor) * (0.5 if "base_kernel" in name else size)
            tensor.copy_(torch.rand_like(tensor) + 0.5 if "norm" in name else values)
    return model.eval().requires_grad_(False)


def speculators(kind, target_folder, folder, *, reduced=False, backbone=None, **settings):
    torch = oracles.require("torch")
    # Importing the package reaches its data loader, which needs packages that no model does.
    sys.modules.setdefault("speculators.train.data", SimpleNamespace(BatchType=dict))
    model = getattr(oracles.require("speculators"), f"{kind}DraftModel").from_training_args(
        _qwen3_config(conditioned.BACKBONE | (backbone or {})),
        *(map(torch.tensor, conditioned.reduced_vocabulary()) if reduced else ()),
        verifier_name_or_path=str(target_folder),
        draft_vocab_size=conditioned.DRAFT_VOCAB if reduced else toy.VOCAB,
        target_layer_ids=[tap + 1 for tap in TAPS],
        mask_token_id=toy.MASK,
        draft_attn_impl="eager",
        **settings,
    )
    _randomize(model, keep=("embed_tokens", "lm_head", "verifier", "t2d", "d2t"))
    model.save_pretrained(folder)
    ids = torch.nonzero(model.t2d) if reduced else torch.arange(toy.VOCAB)

    def drafts(outputs, token_ids, anchor):
        # It takes no anchor from a sequence's last block, so the sequence gets padding.
        padding = 1 + model.block_size
        taps = torch.cat([outputs[tap] for tap in TAPS], -1)
        taps = torch.nn.functional.pad(taps, (0, 0, 0, padding))
        tokens = torch.tensor([token_ids + [anchor] * padding])
        is_anchor = torch.arange(tokens.shape[1])[None] == len(token_ids)
        inputs = taps, tokens, is_anchor, taps[..., : toy.HIDDEN], torch.zeros_like(tokens)
        first = 0 if model.config.sample_from_anchor else 1
        results = model._backbone_forward(*inputs, max_anchors=1)
        states, logits = (result[0, first:] for result in results[:2])

        def log_probs(position, previous):
            state, base, previous = states[position], logits[position], torch.tensor(previous)
            if kind == "DFlash2":
                return _spread(*model.candidate_selector.select(base, state, previous))
            if kind == "DSpark":
                base = base + model.markov_head.block_bias(
                    prev_token_ids=previous, hidden_states=state
                )
            return _spread(ids, base)

        chain = [anchor]  # the package has no decoding loop
        for position in range(len(states)):
            chain.append(int(log_probs(position, chain[-1]).argmax()))
        return Drafts(log_probs, chain[1:])

    return drafts


def dflash2(target, folder):
    torch = oracles.require("torch")
    inner = conditioned.DFLASH2["dflash_config"] | {"target_layer_ids": TAPS}
    config = _qwen3_config(conditioned.DFLASH2 | {"dflash_config": inner, "num_target_layers": 2})
    model = _randomize(oracles.require("dflash.model").DFlash2DraftModel(config))
    model.save_pretrained(folder)

    def drafts(outputs, token_ids, anchor):
        block = torch.tensor([[anchor] + [toy.MASK] * (model.block_size - 1)])
        states = model(
            position_ids=torch.arange(len(token_ids) + model.block_size)[None],
            noise_embedding=target.model.embed_tokens(block),
            target_hidden=torch.cat([outputs[tap] for tap in TAPS], -1),
        )[:, 1:]

        def log_probs(position, previous):
            inputs = states[:, position, None], torch.tensor([previous]), target.lm_head
            _, candidates, probabilities = model.propose(*inputs, temperature=1)
            return _spread(candidates, probabilities.log())

        chain = model.propose(states, block[:, 0], target.lm_head, temperature=0)[0]
        return Drafts(log_probs, chain[0].tolist())

    return drafts
