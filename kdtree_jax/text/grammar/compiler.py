"""The bridge to llguidance, which is imported only once a grammar is used."""

import re
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from kdtree_jax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# Otherwise fixed text must be spelled in the tokenizer's own way, and other drafts of it are lost.
_ANY_SPELLING = '%llguidance {"no_forcing": true}\n'
_MOST_ALTERNATIVES = 20_000  # at one place in a grammar. Each declared tool is one


class GrammarCompiler:
    """Compiles grammars for one model. Any thread may use it.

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
        self._vocabulary: LLTokenizer | None = None
        self._indexing = threading.Lock()

    def index_vocabulary(self) -> "LLTokenizer":
        """The first call takes about a second for a large vocabulary."""
        with self._indexing:
            if self._vocabulary is None:
                self._vocabulary = self._index()
            return self._vocabulary

    def compile(self, lark: str) -> "LLMatcher":
        """A failure shows as the matcher's error state.

        Matchers are never copied: copies share a lexer, so one's failure would be the others' too.
        """
        from llguidance import LLMatcher

        vocabulary = self.index_vocabulary()
        matcher = LLMatcher(vocabulary, _ANY_SPELLING + lark, log_level=0, limits=_limits())
        matcher.compute_bitmask()  # the first mask is the slowest, and may fail
        return matcher

    def _index(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        tokenizer = self.tokenizer
        ids = range(self.end_id + 1)
        tokens = [tokenizer.text_bytes(i) if i < self.end_id else b"" for i in ids]
        # A grammar's text never matches a special token, so control strings in it stay text.
        special = [i for i in ids if not tokens[i]]
        for token_id in special:
            tokens[token_id] = b"<special %d>" % token_id
        return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, tokens, special)))


class _Vocabulary:
    """What llguidance asks of a tokenizer. The last token is the end."""

    def __init__(self, tokenizer: Tokenizer, tokens: list[bytes], special: list[int]) -> None:
        self.tokens = tokens
        self.special_token_ids = special
        self.eos_token_id = len(tokens) - 1
        self.bos_token_id = None
        self._tokenizer = tokenizer

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode())


@lru_cache(maxsize=256)  # an agent sends the same tools with every turn
def find_problem(lark: str) -> str | None:
    """Why a grammar without special tokens does not compile. It needs no vocabulary."""
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(lark, limits=_limits())
    return brief(messages[0]) if failed else None


def brief(message: str) -> str:
    """llguidance's message, without its places in a grammar that the user never saw."""
    lines = (line for line in message.splitlines() if not re.match(r"\s*(\d* \||\^+$)", line))
    text = re.sub(r"at \d+\(\d+\): |failed to compile JSON schema: ", "", " ".join(lines))
    return " ".join(text.split())


def _limits() -> "LLParserLimits":
    """The defaults bound the work for one mask to some tens of milliseconds."""
    from llguidance import LLParserLimits

    return LLParserLimits(max_items_in_row=_MOST_ALTERNATIVES, verbose_errors=False)
