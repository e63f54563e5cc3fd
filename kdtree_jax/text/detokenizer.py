"""Turns an output's tokens into text as they come."""

import codecs
from collections.abc import Sequence

from kdtree_jax.text.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class Detokenizer:
    """Its pieces join to the text of the prompt and the output together, less the prompt's."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> None:
        self._token_bytes = tokenizer.token_bytes
        # SentencePiece drops the space before a text's first word, but not before a later one.
        self._opens_text = all(map(tokenizer.is_control, prompt_ids))
        # A character's bytes may be spread over several tokens, the prompt's last ones included.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(b"".join(map(self._token_bytes, prompt_ids[-_LONGEST_CHARACTER:])))
        self._prompt_ends_in_mid_character = bool(self._decoder.getstate()[0])

    def decode(self, token_ids: Sequence[int]) -> str:
        pieces = list(map(self._token_bytes, token_ids))
        if self._opens_text and pieces:
            pieces[0] = self._token_bytes(token_ids[0], first=True)
            self._opens_text = False
        return self._less_the_prompt(self._decoder.decode(b"".join(pieces)))

    def flush(self) -> str:
        """Gives up on an unfinished character, which becomes U+FFFD."""
        return self._less_the_prompt(self._decoder.decode(b"", final=True))

    def _less_the_prompt(self, text: str) -> str:
        if text and self._prompt_ends_in_mid_character:
            self._prompt_ends_in_mid_character = False
            return text.removeprefix("\ufffd")  # a character that stays broken is the prompt's
        return text
