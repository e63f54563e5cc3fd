"""Toy models built by transformers, compressed-tensors and dflash, and their files."""

import copy
import os

import numpy as np
import pytest

from kdtree_jax import SamplingParams
from tests.support import draws, toy

# torch's threads spin while they wait for each other, which takes minutes beside another worker.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def require(module):
    """CI must run the parity tests, so there a missing oracle is an error, not a skip."""
    if os.environ.get("CI"):
        return __import__(module, fromlist=["_"])
    return pytest.importorskip(module, reason=f"{module} is in the `oracles` dependency group")


def to_numpy(tensor):
    torch = require("torch")
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().float().numpy().astype(toy.BF16)
    return tensor.detach().numpy().copy()


def randomize(model):
    """Values that bfloat16 holds. Fresh norms of 1 and biases of 0 would hide real faults."""
    torch = require("torch")
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if "norm" in name:
            tensor.copy_((torch.rand_like(tensor) + 0.5).bfloat16())
        elif "bias" in name:
            tensor.copy_(torch.randn_like(tensor) / 5)
        else:
            size = 1 if "embed" in name else tensor.shape[-1] ** -0.5
            tensor.copy_((torch.randn_like(tensor) * size).bfloat16())
    return model.eval().requires_grad_(False)


def pack(levels):
    helpers = require("compressed_tensors.compressors.pack_quantized.helpers")
    return to_numpy(helpers.pack_to_int32(levels.to(require("torch").int8), 4))


def transformers_target(config):
    """A DeepseekV3ForCausalLM, and its tensors as Moonshot's files name and pack them."""
    transformers = require("transformers")
    skipped = ("model_type", "quantization_config")
    settings = {key: value for key, value in copy.deepcopy(config).items() if key not in skipped}
    model = randomize(transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**settings)))
    tensors = {}
    for name, tensor in model.state_dict().items():
        module, _, fused = name.rpartition(".")
        if not module.endswith(".experts"):
            tensors[name] = to_numpy(tensor if "bias" in name else tensor.bfloat16())
            continue
        projections = {"gate_up_proj": ["gate_proj", "up_proj"]}.get(fused, [fused])
        for expert, matrices in enumerate(tensor):
            for projection, matrix in zip(
                projections, matrices.chunk(len(projections)), strict=True
            ):
                stored = _quantized(matrix) if config["quantization_config"] else _plain(matrix)
                tensors |= {f"{module}.{expert}.{projection}.{k}": v for k, v in stored.items()}
    return model, tensors


def transformers_dense(config, folder):
    """A Llama or Qwen3 model, which transformers saves in `folder` as one model.safetensors."""
    transformers = require("transformers")
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    model = randomize(transformers.AutoModelForCausalLM.from_config(settings))
    model.save_pretrained(folder)
    return model


def draft_log_probs(target, drafter, token_ids, anchor):
    """dflash's [D, vocabulary] for the positions after `anchor`."""
    torch, masks = require("torch"), [toy.MASK] * (drafter.block_size - 1)
    states = target(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
    taps = require("dflash.model").extract_context_feature(states, drafter.target_layer_ids)
    hidden = drafter(
        position_ids=torch.arange(len(token_ids) + drafter.block_size)[None],
        noise_embedding=target.model.embed_tokens(torch.tensor([[anchor, *masks]])),
        target_hidden=taps,
    )
    return target.lm_head(hidden)[0, 1:].log_softmax(-1).numpy()


def _plain(matrix):
    return {"weight": to_numpy(matrix.bfloat16())}


def _quantized(matrix):
    """Rounds `matrix` to INT4 in place, and returns its three tensors."""
    groups = matrix.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 7.5).bfloat16()
    levels = (groups / scales).round().clamp(-8, 7)
    matrix.copy_((levels * scales.float()).flatten(1))
    return {
        "weight_packed": pack(levels.flatten(1)),
        "weight_scale": to_numpy(scales[..., 0]),
        "weight_shape": np.array(matrix.shape, np.int64),
    }


def dflash_drafter(config):
    settings = {key: value for key, value in copy.deepcopy(config).items() if key != "model_type"}
    model = require("dflash.model").DFlashDraftModel(
        require("transformers").Qwen3Config(**settings)
    )
    tensors = randomize(model).state_dict().items()
    return model, {name: to_numpy(tensor.bfloat16()) for name, tensor in tensors}


def assert_scores_and_penalty(llm, model, prompt):
    """`llm`'s log-probabilities and penalised tokens are those of transformers' `model`."""
    torch = require("torch")
    scores = {"logprobs": 20, "prompt_logprobs": 20, "ignore_eos": True}
    [ours] = llm.generate([prompt], SamplingParams(max_tokens=12, repetition_penalty=1.5, **scores))
    ids = torch.tensor([prompt + ours.token_ids])
    logits = model(ids).logits[0, :-1].detach()
    logprobs = ours.prompt_logprobs[1:] + ours.logprobs
    top = ours.prompt_top_logprobs[1:] + ours.top_logprobs
    draws.assert_scores(logits.numpy(), ids[0, 1:].tolist(), logprobs, top, 20, tolerance=1e-3)

    penalise = require("transformers").RepetitionPenaltyLogitsProcessor(1.5)
    ends = range(len(prompt), ids.shape[1])
    theirs = [int(penalise(ids[:, :end], logits[None, end - 1].clone()).argmax()) for end in ends]
    assert ours.token_ids == theirs != logits[len(prompt) - 1 :].argmax(-1).tolist()
