"""Text to token ids and back, and chat templates."""

from kdtree_jax.text.files import read_tokenizer
from kdtree_jax.text.tokenizer import Tokenizer

__all__ = ["Tokenizer", "read_tokenizer"]
