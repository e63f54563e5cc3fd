"""A Llama in Kimi's chat format, whose weights are written so that it follows a script."""

import json

import numpy as np

from kdtree_jax.config import EngineConfig
from kdtree_jax.options import Options
from kdtree_jax.server.model import ServedModel
from tests.support import families, toy

CONTEXT = 2048
CONFIG = toy.LLAMA | {
    "hidden_size": 384,  # a dimension for each token, and two for each branch
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-9,
    "tie_word_embeddings": False,
}
THINK, END_THINK, END = "<think>", "</think>", "<|im_end|>"
SECTION, END_SECTION = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
CALL, ARGUMENTS = "<|tool_call_begin|>", "<|tool_call_argument_begin|>"
END_CALL = "<|tool_call_end|>"
# Each string is one token, and is followed by the next in its line.
LINES = [
    [THINK, "I should ", "look it up.", END_THINK, SECTION, CALL, "functions.get_weather:0"],
    ["functions.get_weather:0", ARGUMENTS, '{"city":', ' "Oslo"}', END_CALL, END_SECTION, END],
    ["Now I know.", END_THINK],
    ["It is ", "fine in ", "Oslo ", "today.", END],
    ["functions.get_time:1", ARGUMENTS],
    ['{"zone": "CET"}', END_CALL],
    ["functions.files.apply_patch:0", ARGUMENTS],
    ['{"input": "+line"}', END_CALL],
    ["la-", "la-"],
]
# (cue, token, next): once the cue is anywhere in the text, `next` follows `token` instead.
# A later branch wins.
BRANCHES = [
    ("sunny", THINK, "Now I know."),
    ("sunny", END_THINK, "It is "),
    ("both", END_CALL, CALL),
    (' "Oslo"}', CALL, "functions.get_time:1"),
    ("functions.get_time:1", ARGUMENTS, '{"zone": "CET"}'),
    ("functions.get_time:1", END_CALL, END_SECTION),
    ("Edit", CALL, "functions.files.apply_patch:0"),
    ("Edit", ARGUMENTS, '{"input": "+line"}'),
    ("Sing", END_THINK, "la-"),
]


def served(folder, **options):
    """A model as requests see it. That needs no weights and no engine."""
    config = EngineConfig.make(Options(model=folder, tensor_parallel_size=1, **options))
    return ServedModel.read(config, ["m"])


def write(folder):
    spoken = {word for words in (*LINES, *BRANCHES) for word in words}
    words = sorted(spoken - set(families.CONTROLS["kimi"]))
    id_of = families.write_tokenizer(folder, "kimi", words=words).token_to_id
    tensors = toy.chain_tensors(CONFIG, [0, 0])
    head = tensors["lm_head.weight"]
    for line in LINES:
        head[list(map(id_of, line[1:])), list(map(id_of, line[:-1]))] = 2

    def weight(name):
        return tensors[f"model.layers.0.{name}_proj.weight"]

    # With no queries, attention averages the text, so a cue leaves a faint trace everywhere.
    # The feed-forward block multiplies that trace by the current token, and drowns out the rest.
    for index, (cue, token, following) in enumerate(BRANCHES):
        trace = toy.VOCAB + 2 * index
        rivals = sum(earlier[1] == token for earlier in BRANCHES[:index])
        weight("self_attn.v")[index, id_of(cue)] = 1
        weight("self_attn.o")[trace, index] = 1e-2
        weight("mlp.gate")[index, id_of(token)] = 1
        weight("mlp.up")[index, trace] = 1
        weight("mlp.down")[trace + 1, index] = np.float32(1e4) ** (1 + rivals)
        head[id_of(following), trace + 1] = 2
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_p": 0.95}))
    return toy.write_checkpoint(folder, CONFIG | {"eos_token_id": id_of(END)}, tensors)
