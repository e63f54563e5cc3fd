"""Collects the definitions of a Lark grammar."""

from collections.abc import Iterable

# Bounded, or a model could go on with white space until max_tokens.
_WHITE_SPACE = r"/ |\n{1,2}[ \t]{0,40}/?"
_ESCAPED_CHARACTER = (
    r'\\["\\\/bfnrt]|\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2})'
    r"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"  # a surrogate pair is one character
)
# White space is part of the punctuation, so the parser never spends a step on it.
_JSON_TERMINALS = {
    "CHAR": rf'/[^"\\\x00-\x1F]|{_ESCAPED_CHARACTER}/',
    "QUOTE": r'"\""',
    "STRING": "QUOTE CHAR* QUOTE",
    "COMMA": f'{_WHITE_SPACE} "," {_WHITE_SPACE}',
    "COLON": f'{_WHITE_SPACE} ":" {_WHITE_SPACE}',
    "OPEN_OBJECT": f'"{{" {_WHITE_SPACE}',
    "CLOSE_OBJECT": f'{_WHITE_SPACE} "}}"',
    "OPEN_ARRAY": f'"[" {_WHITE_SPACE}',
    "CLOSE_ARRAY": f'{_WHITE_SPACE} "]"',
}
NOTHING = r"/[^\s\S]/"
EMPTY = '""'


class Lark:
    """Equal bodies share one name, which keeps a long list of similar tools small."""

    def __init__(self) -> None:
        self._lines = [f"{name}: {body}" for name, body in _JSON_TERMINALS.items()]
        self._terminals: dict[str, str] = {}
        self._rules: dict[str, str] = {}
        self._names = 0

    def terminal(self, body: str) -> str:
        """Names a regular expression, which the lexer matches in one piece."""
        return self._named(body, "T", self._terminals)

    def rule(self, body: str) -> str:
        return self._named(body, "r", self._rules)

    def reserve(self) -> str:
        """The name for a rule that is defined later, as a recursive one must be."""
        self._names += 1
        return f"r{self._names}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def text(self) -> str:
        return "\n".join(self._lines)

    def _named(self, body: str, prefix: str, names: dict[str, str]) -> str:
        if body.isidentifier():
            return body
        if body not in names:
            self._names += 1
            names[body] = f"{prefix}{self._names}"
            self.define(names[body], body)
        return names[body]


def either(options: Iterable[str]) -> str:
    return " | ".join(dict.fromkeys(options))


def repeated(symbol: str, low: int, high: int | None) -> str:
    if high == 0:
        return EMPTY
    return f"{symbol}{{{low},{'' if high is None else high}}}"
