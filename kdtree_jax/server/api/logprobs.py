"""Log-probabilities in OpenAI's two shapes."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from kdtree_jax.client.output import ScoreLists
from kdtree_jax.server.api.reply import Json
from kdtree_jax.text import Tokenizer

_LOWEST = -9999.0  # OpenAI's, since JSON has no infinity


class Scored(NamedTuple):
    token_id: int
    logprob: float | None  # None for a prompt's first token
    top: dict[int, float] | None


def scored(
    token_ids: Sequence[int], scores: ScoreLists, span: slice, alternatives: int | None = None
) -> Iterator[Scored]:
    """`alternatives` keeps only so many of those that `scores` has."""
    tops = iter(scores.top[span])
    if alternatives is not None:
        tops = (top and dict(islice(top.items(), alternatives)) for top in tops)
    for token_id, logprob in zip(token_ids[span], scores.logprobs[span], strict=True):
        yield Scored(token_id, logprob, next(tops, None))


class Speller:
    """Different tokens get different names, since one shape has names as keys."""

    def __init__(self, tokenizer: Tokenizer | None, *, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids or tokenizer is None

    def spell(self, token_id: int) -> bytes:
        return b"" if self._tokenizer is None else self._tokenizer.token_bytes(token_id)

    def name(self, token_id: int) -> str:
        if self._as_ids or not (spelling := self.spell(token_id)):
            return f"token_id:{token_id}"
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def for_chat(self, tokens: Iterator[Scored]) -> Json:
        def entry(token_id: int, logprob: float | None) -> Json:
            name = self.name(token_id)
            return {"token": name, "logprob": finite(logprob), "bytes": list(self.spell(token_id))}

        content = [
            entry(token_id, logprob) | {"top_logprobs": [entry(*e) for e in (top or {}).items()]}
            for token_id, logprob, top in tokens
        ]
        return {"content": content, "refusal": None}

    def for_text(self, tokens: list[Scored], offset: int) -> tuple[Json, int]:
        """`offset` is that of the first token, in characters. Also returns the next one's."""
        offsets = []
        for token in tokens:
            offsets.append(offset)
            offset += sum(byte & 0xC0 != 0x80 for byte in self.spell(token.token_id))
        logprobs = {
            "tokens": [self.name(token.token_id) for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": list(map(self._alternatives, tokens)),
            "text_offset": offsets,
        }
        return logprobs, offset

    def _alternatives(self, token: Scored) -> Json | None:
        """The token itself is always among them."""
        if token.logprob is None:
            return None
        named: Json = {}
        for token_id, logprob in ((token.top or {}) | {token.token_id: token.logprob}).items():
            named.setdefault(self.name(token_id), finite(logprob))
        return named


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(_LOWEST, logprob)
