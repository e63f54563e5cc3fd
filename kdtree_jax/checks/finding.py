"""One line of the report."""

from textwrap import indent
from typing import Literal, NamedTuple

from kdtree_jax.errors import one_line

_VERDICT_WIDTH = 6
_NAME_WIDTH = 20


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]  # a note does not keep the model from being served
    name: str
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        text = f"{self.detail}\nFix: {self.fix}" if self.fix else self.detail
        margin = f"{self.verdict:<{_VERDICT_WIDTH}}{self.name:<{_NAME_WIDTH}}"
        return margin + indent(text, " " * len(margin)).lstrip()


def brief(error: BaseException) -> str:
    """XLA's and Mosaic's messages can hold a whole program."""
    return one_line(f"{type(error).__name__}: {error}", 400)


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"
