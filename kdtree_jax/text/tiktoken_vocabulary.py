"""Kimi's byte-pair vocabulary: a tiktoken.model file and a fixed split pattern."""

import base64
import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import tiktoken

from kdtree_jax.errors import UserError
from kdtree_jax.fields import read_file

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)

# The pattern's backtracking overflows on long runs. These are the places where Moonshot's
# encoder cuts, so that long inputs get the same ids too.
_MAX_PIECE = 400_000
_MAX_RUN = 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_MAX_RUN + 1},}}|(?<!\S)\S{{{_MAX_RUN + 1},}}")


class Vocabulary:
    """The ordinary tokens, with ids from 0. It knows nothing of control tokens."""

    leading_ids: tuple[int, ...] = ()
    strips_first_space = False

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = tokens
        ranks = {token: rank for rank, token in enumerate(tokens)}
        self._encoding = tiktoken.Encoding(
            "kimi", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={}
        )

    @classmethod
    def read(cls, path: Path) -> "Vocabulary":
        by_rank = {}
        lines = read_file(path).removeprefix(codecs.BOM_UTF8).splitlines()
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    token, rank = line.split()
                    by_rank[int(rank)] = base64.b64decode(token, validate=True)
            except ValueError:
                raise UserError(f"{path}, line {number}: expected base64 and a rank") from None
        tokens = [by_rank.get(rank, b"") for rank in range(len(by_rank))]
        distinct = set(tokens) - {b""}
        if len(distinct) < len(tokens) or any(bytes([b]) not in distinct for b in range(256)):
            raise UserError(f"{path} is damaged: it skips a rank, repeats a token or lacks a byte")
        return cls(tokens)

    def write(self, path: Path) -> None:
        lines = (b"%s %d\n" % (base64.b64encode(t), rank) for rank, t in enumerate(self.tokens))
        path.write_bytes(b"".join(lines))

    def spell_unnamed(self, token_id: int) -> bytes:
        return f"<|reserved_token_{token_id}|>".encode()  # as Moonshot's tokenizer does

    def encode(self, text: str, *, opening: bool = True) -> list[int]:
        return [i for piece in _bounded_pieces(text) for i in self._encoding.encode_ordinary(piece)]


def _bounded_pieces(text: str) -> Iterator[str]:
    for offset in range(0, len(text), _MAX_PIECE):
        piece = text[offset : offset + _MAX_PIECE]
        start = 0
        for run in _LONG_RUN.finditer(piece):
            for cut in range(run.start() + _MAX_RUN, run.end(), _MAX_RUN):
                yield piece[start:cut]
                start = cut
        yield piece[start:]
