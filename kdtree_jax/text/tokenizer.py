"""A vocabulary with its control tokens and chat template."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from kdtree_jax.errors import UserError, require_int
from kdtree_jax.text.chat import ChatTemplate, Message, text_messages

THINK, END_THINK = "<think>", "</think>"
_PRIVATE_USE = range(0xF0000, 0x110000)


class TextVocabulary(Protocol):
    """Encodes plain text, and never gives a control token."""

    @property
    def tokens(self) -> Sequence[bytes]: ...

    @property
    def leading_ids(self) -> tuple[int, ...]:
        """What the model expects before a text, such as Llama's BOS."""

    @property
    def strips_first_space(self) -> bool:
        """Whether encoding puts a space before the text, which decoding must drop."""

    def encode(self, text: str, *, opening: bool = True) -> list[int]:
        """`opening` is false for a piece that follows a control token."""


class Control(NamedTuple):
    token_id: int
    lstrip: bool = False  # whether it swallows the white space before it
    rstrip: bool = False


class Tokenizer:
    """Control strings such as `<|im_end|>` are text unless asked otherwise."""

    def __init__(
        self,
        vocabulary: TextVocabulary,
        controls: Mapping[str, Control],
        eos_token_id: int | None = None,
        chat_template: ChatTemplate | None = None,
    ) -> None:
        self.special_ids = {name: control.token_id for name, control in controls.items()}
        self.eos_token_id = eos_token_id
        self.vocab_size = max([len(vocabulary.tokens) - 1, *self.special_ids.values()]) + 1
        self.longest_token = max(map(len, vocabulary.tokens))  # in bytes
        self._vocabulary, self._controls, self._chat_template = vocabulary, controls, chat_template
        self._special_names = {token_id: name for name, token_id in self.special_ids.items()}
        longest_first = sorted(controls, key=len, reverse=True)
        self._any_control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @property
    def has_chat_template(self) -> bool:
        return self._chat_template is not None

    def encode(self, text: str, *, allow_special: bool = False) -> list[int]:
        """The ids start with a BOS if the tokenizer's own file asks for one. Kimi's does not."""
        if not isinstance(text, str):
            raise UserError(f"only a string can be encoded, got {type(text).__name__}")
        ids = self._encode_controls(text, {}) if allow_special else self._encode_text(text)
        leading = list(self._vocabulary.leading_ids)
        return ids if ids[: len(leading)] == leading else leading + ids

    def decode(self, token_ids: Iterable[int]) -> str:
        """Bytes that are not UTF-8, such as half a character, become U+FFFD."""
        pieces = (self.token_bytes(i, first=not index) for index, i in enumerate(token_ids))
        return b"".join(pieces).decode(errors="replace")

    def token_bytes(self, token_id: Any, *, first: bool = False) -> bytes:
        token_id = token_id.item() if hasattr(token_id, "item") else token_id
        if require_int("a token id", token_id, 0) >= len(self._vocabulary.tokens):
            return self._special_names.get(token_id, f"<|reserved_token_{token_id}|>").encode()
        token = self._vocabulary.tokens[token_id]
        return token.removeprefix(b" ") if first and self._vocabulary.strips_first_space else token

    def ends_in_open_thought(self, token_ids: Sequence[int]) -> bool:
        """Whether the last token, white space aside, is `<think>`."""
        visible = (i for i in reversed(token_ids) if not self.token_bytes(i).isspace())
        return next(visible, -1) == self.special_ids.get(THINK)

    def apply_chat_template(
        self,
        messages: Sequence[Message],
        *,
        thinking: bool = True,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        """A conversation's ids. Only the template's own control strings become control tokens."""
        if self._chat_template is None:
            raise UserError("this model has no chat template; use generate")
        messages = text_messages(messages)
        # While the template runs, the messages' copies of the characters that open a control
        # string are swapped for unused ones, so no control string can start inside a message.
        used = set("".join(_strings(messages)))
        spare = (code for code in _PRIVATE_USE if chr(code) not in used)
        disguise = dict(zip({ord(name[0]) for name in self.special_ids}, spare, strict=False))
        prompt = self._chat_template.render(
            _translate(messages, disguise),
            thinking=thinking,  # Kimi's switch
            enable_thinking=thinking,  # Qwen3's
            add_generation_prompt=add_generation_prompt,
        )
        ids = self._encode_controls(prompt, {new: old for old, new in disguise.items()})
        if not thinking and self.ends_in_open_thought(ids):
            raise UserError("this model's chat template cannot turn thinking off; leave it on")
        return ids

    def _encode_controls(self, text: str, restore: Mapping[int, int]) -> list[int]:
        token_ids, pieces = [], self._any_control.split(text)
        controls = [self._controls[name] for name in pieces[1::2]]
        neighbours = zip([None, *controls], pieces[::2], [*controls, None], strict=True)
        for before, piece, after in neighbours:
            piece = piece.lstrip() if before and before.rstrip else piece
            piece = piece.rstrip() if after and after.lstrip else piece
            token_ids += self._encode_text(piece.translate(restore), opening=before is None)
            token_ids += [after.token_id] if after else []
        return token_ids

    def _encode_text(self, text: str, *, opening: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"the text is not valid Unicode at character {error.start}") from None
        return self._vocabulary.encode(text, opening=opening)


def _strings(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return [string for item in value for string in _strings(item)]
    return [value] if isinstance(value, str) else []


def _translate(value: Any, table: Mapping[int, int]) -> Any:
    if isinstance(value, Mapping):
        return {_translate(key, table): _translate(item, table) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_translate(item, table) for item in value]
    return value.translate(table) if isinstance(value, str) else value
