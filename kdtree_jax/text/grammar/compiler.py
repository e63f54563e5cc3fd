"""Compiles grammars for one model's vocabulary."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kdtree_jax.text.grammar import library
from kdtree_jax.text.grammar.counted_strings import CountedStrings, StringTables
from kdtree_jax.text.grammar.parser import Parser
from kdtree_jax.text.grammar.vocabulary import make_vocabulary
from kdtree_jax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class GrammarCompiler:
    """Any thread may use it. It has no limits of its own, so grammars come from `build_grammar`.

    Args:
        vocab_size: the model's, which may differ from the tokenizer's.
        stop_token_ids: the model's own.
    """

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, stop_token_ids: Sequence[int]
    ) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.stop_token_ids = tuple(each for each in stop_token_ids if each < vocab_size)
        # Stop tokens differ between requests, so llguidance gets an end token that no model has.
        self.end_id = vocab_size
        self._index: tuple[LLTokenizer, StringTables] | None = None
        self._indexing = threading.Lock()

    def index_vocabulary(self) -> tuple["LLTokenizer", StringTables]:
        """The first call takes about a second for a large vocabulary."""
        with self._indexing:
            if self._index is None:
                tokens = [self.tokenizer.text_bytes(i) or None for i in range(self.vocab_size)]
                tokens.append(None)
                vocabulary = make_vocabulary(tokens, self.end_id, self.tokenizer.encode)
                self._index = vocabulary, StringTables(tokens)
            return self._index

    def parser(self, lark: str) -> Parser:
        """A failure shows at its first use."""
        matcher = library.matcher(self.index_vocabulary()[0], lark)
        matcher.compute_bitmask()  # the first mask is the slowest, so the engine is spared it
        return Parser(matcher)

    def counted_strings(self, lark: str) -> CountedStrings:
        return CountedStrings(self.index_vocabulary()[1], lark)
