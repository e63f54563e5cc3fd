"""DDTree speculative decoding for Kimi K2.6 in JAX."""

from kdtree_jax.client.completion import Completion
from kdtree_jax.decode.loop import decode_round, generate_tokens, prefill
from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.state import Status
from kdtree_jax.llm import LLM, load
from kdtree_jax.loading.locate import load_tokenizer
from kdtree_jax.version import __version__
from pallas_kernels import Tree, accept_tree, build_tree, verify_attention

__all__ = [
    "LLM",
    "Completion",
    "SamplingParams",
    "Status",
    "Tree",
    "__version__",
    "accept_tree",
    "build_tree",
    "decode_round",
    "generate_tokens",
    "load",
    "load_tokenizer",
    "prefill",
    "verify_attention",
]
