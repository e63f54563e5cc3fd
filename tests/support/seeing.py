"""A toy Kimi with a vision tower, under Moonshot's names, and images to show it."""

import base64
import io
import json
from functools import cache
from unittest import mock

import numpy as np
from PIL import Image

from kdtree_jax import LLM
from kdtree_jax.runner import buckets
from ref import kimi, vision
from ref.layers import matrix
from tests.support import families, toy

PAD = 315
CONTROLS = {314: "<|media_begin|>", PAD: "<|media_pad|>", 316: "<|media_end|>"}
SHOWN = "<|media_begin|>image<|media_pad|><|media_end|>\n"
TEMPLATE = families.TEMPLATES["kimi"].replace(
    "{{- turn.content }}",
    """{%- if turn.content is string %}{{ turn.content }}{% else %}
  {%- for part in turn.content %}{{ IMAGE if part.type == "image" else part.text }}{% endfor %}
  {%- endif %}""".replace("IMAGE", json.dumps(SHOWN)),
)
TEXT = toy.TARGET | {"num_hidden_layers": 2, "max_position_embeddings": 640}
VISION = {
    "patch_size": 14,
    "init_pos_emb_height": 6,
    "init_pos_emb_width": 6,
    "merge_kernel_size": [2, 2],
    "projector_ln_eps": 1e-2,  # unlike the tower's own, so that the two cannot be mixed up
    "vt_hidden_size": 144,  # heads of 72, as Kimi's are
    "vt_intermediate_size": 80,
    "vt_num_attention_heads": 2,
    "vt_num_hidden_layers": 2,
}
CONFIG = {
    "model_type": "kimi_k25",
    "media_placeholder_token_id": PAD,
    "text_config": TEXT,
    "vision_config": VISION,
}
# An image has under 384 tokens, so the tower has two programs.
PREPROCESSOR = {"media_proc_cfg": {"in_patch_limit": 1100, "patch_limit_on_one_side": 40}}


def tower_tensors(config=VISION, seed=2):
    t, width, inner = toy.Tensors(seed), config["vt_hidden_size"], config["vt_intermediate_size"]

    def biased(add, name, outputs, *inputs):
        add(name, outputs, *inputs)
        t[f"{name}.bias"] = (t.rng.randn(outputs) / 5).astype(toy.BF16)

    biased(t.matrix, patches := "vision_tower.patch_embed.proj", width, 3 * 14 * 14)
    t[f"{patches}.weight"] = t[f"{patches}.weight"].reshape(width, 3, 14, 14)
    table = config["init_pos_emb_height"], config["init_pos_emb_width"], width
    t["vision_tower.patch_embed.pos_emb.weight"] = t.rng.randn(*table).astype(toy.BF16)
    for index in range(config["vt_num_hidden_layers"]):
        block = f"vision_tower.encoder.blocks.{index}"
        biased(t.norm, f"{block}.norm0", width)
        biased(t.norm, f"{block}.norm1", width)
        biased(t.matrix, f"{block}.wqkv", 3 * width, width)
        biased(t.matrix, f"{block}.wo", width, width)
        biased(t.matrix, f"{block}.mlp.fc0", inner, width)
        biased(t.matrix, f"{block}.mlp.fc1", width, inner)
    biased(t.norm, "vision_tower.encoder.final_layernorm", width)
    biased(t.norm, "mm_projector.pre_norm", width)
    biased(t.matrix, "mm_projector.proj.0", 4 * width, 4 * width)
    biased(t.matrix, "mm_projector.proj.2", toy.HIDDEN, 4 * width)
    return dict(t)


def text_tensors():
    return {f"language_model.{name}": each for name, each in toy.target_tensors(TEXT).items()}


def write(folder, config=CONFIG, tower=None):
    tower = tower_tensors(config["vision_config"]) if tower is None else tower
    toy.write_checkpoint(folder, config, text_tensors() | tower)
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    families.write_tokenizer(folder, "kimi", TEMPLATE)
    described = json.loads((folder / "tokenizer_config.json").read_text())
    described["added_tokens_decoder"] = {i: {"content": name} for i, name in CONTROLS.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
    return folder


def engine(folder, **options):
    """Its passes have 128 tokens on any device, so that their borders fall inside images."""
    with mock.patch.object(buckets, "GPU_PREFILL_SIZES", buckets.CPU_PREFILL_SIZES):
        llm = LLM(folder, dtype="float32", max_num_seqs=2, **options)
    vars(llm._config.buckets)["batch_for"] = lambda rows: 2  # half as much to compile
    return llm


def picture(width, height, seed=0):
    pixels = np.random.RandomState(seed).randint(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def part(image):
    """OpenAI's, of an image or of a file's bytes."""
    url = data_url(image if isinstance(image, bytes) else saved(image))
    return {"type": "image_url", "image_url": {"url": url}}


def prompt(*pieces):
    """vLLM's form. A piece is an image, or a number of text tokens."""
    runs = (toy.prompt(p, seed) if isinstance(p, int) else [PAD] for seed, p in enumerate(pieces))
    images = [piece for piece in pieces if not isinstance(piece, int)]
    ids = [token for run in runs for token in run]
    return {"prompt_token_ids": ids, "multi_modal_data": {"image": images}}


@cache
def unpacked_text():
    tensors = toy.target_tensors(TEXT)
    packed = [name.removesuffix(".weight_packed") for name in tensors if name.endswith("_packed")]
    plain = {name: each for name, each in tensors.items() if ".weight_" not in name}
    return plain | {f"{name}.weight": matrix(tensors, name) for name in packed}


def embeddings(image, config=VISION, tower=None):
    """The reference's, of an image that needs no resizing."""
    patches = vision.patches_of(np.asarray(image), 14)
    return vision.forward(config, tower or tower_tensors(config), patches)


def expanded(given):
    sizes = iter(image.size for image in given["multi_modal_data"]["image"])

    def run(token):
        return [token] * (int(np.ceil(np.divide(next(sizes), 28)).prod()) if token == PAD else 1)

    return [each for token in given["prompt_token_ids"] for each in run(token)]


def reference_logits(given, output_ids, tower=None):
    """The float64 reference's, for each of the output's tokens."""
    prompt_ids = expanded(given)
    ids = np.array(prompt_ids + list(output_ids))
    x = matrix(unpacked_text(), "model.embed_tokens")[ids]
    rows = [embeddings(image, tower=tower) for image in given["multi_modal_data"]["image"]]
    x[np.flatnonzero(np.equal(prompt_ids, PAD))] = np.concatenate(rows)
    return kimi.forward(TEXT, unpacked_text(), ids, x)[0][len(prompt_ids) - 1 : -1]


def assert_right(given, completion, tower=None):
    """Its tokens are the reference's greedy ones, and so are their log-probabilities."""
    logits = reference_logits(given, completion.token_ids, tower)
    assert completion.token_ids == logits.argmax(-1).tolist()
    logprobs = logits.max(-1) - np.log(np.exp(logits).sum(-1))
    np.testing.assert_allclose(completion.logprobs, logprobs, atol=1e-4)
