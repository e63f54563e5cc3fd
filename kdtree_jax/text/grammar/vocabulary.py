"""Hands a vocabulary to llguidance."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLTokenizer


def make_vocabulary(
    tokens: Sequence[bytes | None],
    end_id: int,
    encode: Callable[[str], list[int]] = lambda _: [],
    slices: list[str] | None = None,
) -> "LLTokenizer":
    """None is a special token. A grammar's text never matches one, so control strings stay text.

    `slices` are regexes for sets of tokens that llguidance tries to allow all at once.
    """
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokens, end_id, encode)), slices=slices)


class _Vocabulary:
    """What llguidance asks of a tokenizer."""

    def __init__(
        self, tokens: Sequence[bytes | None], end_id: int, encode: Callable[[str], list[int]]
    ) -> None:
        self.tokens = [b"<special %d>" % i if x is None else x for i, x in enumerate(tokens)]
        self.special_token_ids = [i for i, token in enumerate(tokens) if token is None]
        self.eos_token_id = end_id
        self.bos_token_id = None
        self._encode = encode

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text.decode())
