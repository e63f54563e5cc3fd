"""A vocabulary with its control tokens and chat template."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from kdtree_jax.errors import PromptTooLongError, UserError, require_bool, require_int
from kdtree_jax.text.album import Album
from kdtree_jax.text.chat import ChatRenderer, template_switches
from kdtree_jax.text.continuation import END_THINK, THINK, is_continued, render_open_turn
from kdtree_jax.text.disguise import Disguise
from kdtree_jax.text.messages import Message, require_unicode, text_messages
from kdtree_jax.text.template import ChatTemplate
from kdtree_jax.text.tools.declarations import Tool, check_tools
from kdtree_jax.text.tools.formats import FORMATS, CallFormat, formats_for

__all__ = ["END_THINK", "THINK", "Control", "TextVocabulary", "Tokenizer"]

# A text with more characters than this for each token of the context rarely fits, so it is
# measured in samples before it is encoded whole.
_CHARACTERS_A_TOKEN = 6
_SAMPLE_CHARACTERS = 50_000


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

    def spell_unnamed(self, token_id: int) -> bytes:
        """An id that the model has, but neither the vocabulary nor the controls do."""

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
        tool_template: ChatTemplate | None = None,
    ) -> None:
        """`tool_template`, if there is one, renders the conversations that have tools or calls."""
        self.special_ids = {name: control.token_id for name, control in controls.items()}
        self.eos_token_id = eos_token_id
        self.template_source = None if chat_template is None else chat_template.source
        self.vocab_size = max([len(vocabulary.tokens) - 1, *self.special_ids.values()]) + 1
        self.longest_token = max(map(len, vocabulary.tokens))  # in bytes
        self._vocabulary = vocabulary
        self._controls = controls
        self._special_names = {token_id: name for name, token_id in self.special_ids.items()}
        longest_first = sorted(controls, key=len, reverse=True)
        self._any_control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._chat, tool_chat = (
            None if each is None else ChatRenderer(each, self._any_control, formats_for(controls))
            for each in (chat_template, tool_template)
        )
        self._tool_chat = tool_chat or self._chat

    @property
    def has_chat_template(self) -> bool:
        return self._chat is not None

    @property
    def call_format(self) -> CallFormat | None:
        """How this model writes tool calls, if we can read them."""
        return None if self._tool_chat is None else self._tool_chat.call_format

    @property
    def always_thinks(self) -> bool:
        """Whether the chat template cannot turn thinking off."""
        return self._chat is not None and self._chat.always_thinks

    def image_ids(self) -> list[int]:
        """What the chat template writes for an image. A placeholder stands for all its tokens."""
        return self._encode_controls("" if self._chat is None else self._chat.image_text, math.inf)

    def require_call_format(self) -> CallFormat:
        if self.call_format is None:
            families = ", ".join(form.family for form in FORMATS)
            raise UserError(
                f"this model cannot take tools: its calls are in none of the formats of {families}"
            )
        return self.call_format

    def is_control(self, token_id: int) -> bool:
        return token_id in self._special_names

    def find_control(self, text: str) -> re.Match[str] | None:
        """The first control string in a text."""
        return self._any_control.search(text)

    def encode(
        self, text: str, *, allow_special: bool = False, context: float = math.inf
    ) -> list[int]:
        """The ids start with a BOS if the tokenizer's own file asks for one. Kimi's does not.

        A text that is far too long for `context` tokens is refused before all of it is encoded.
        """
        if not isinstance(text, str):
            raise UserError(f"only a string can be encoded, got {type(text).__name__}")
        require_unicode(text, "the text")
        allow_special = require_bool("allow_special", allow_special)
        if allow_special:
            ids = self._encode_controls(text, context)
        else:
            self._refuse_far_too_long(text, 0, context)
            ids = self._vocabulary.encode(text)
        leading = list(self._vocabulary.leading_ids)
        return ids if ids[: len(leading)] == leading else leading + ids

    def decode(self, token_ids: Iterable[int]) -> str:
        """Bytes that are not UTF-8, such as half a character, become U+FFFD."""
        pieces = (self.token_bytes(i, first=not index) for index, i in enumerate(token_ids))
        return b"".join(pieces).decode(errors="replace")

    def token_bytes(self, token_id: Any, *, first: bool = False) -> bytes:
        token_id = token_id.item() if hasattr(token_id, "item") else token_id
        if require_int("a token id", token_id, 0) >= len(self._vocabulary.tokens):
            name = self._special_names.get(token_id)
            return self._vocabulary.spell_unnamed(token_id) if name is None else name.encode()
        token = self._vocabulary.tokens[token_id]
        return token.removeprefix(b" ") if first and self._vocabulary.strips_first_space else token

    def text_bytes(self, token_id: int) -> bytes:
        """Empty for a control token, and for an id that the vocabulary lacks."""
        tokens = self._vocabulary.tokens
        return b"" if token_id >= len(tokens) or self.is_control(token_id) else tokens[token_id]

    def ends_in_open_thought(self, token_ids: Sequence[int]) -> bool:
        """Whether the last control token is `<think>`."""
        controls = filter(self.is_control, reversed(token_ids))
        return next(controls, -1) == self.special_ids.get(THINK)

    def apply_chat_template(
        self,
        messages: Sequence[Message],
        *,
        thinking: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        context: float = math.inf,
        album: Album | None = None,
    ) -> list[int]:
        """A conversation's ids. Only the template's own control strings become control tokens.

        Args:
            messages: the conversation, as OpenAI's clients write it.
            continue_final_message: leaves the last turn, the assistant's, open. So does `partial`
                or `prefix` on that message. There is then no generation prompt.
            tools: the functions that the model may call, in OpenAI's form.
            chat_template_kwargs: variables for the template, such as Kimi's `preserve_thinking`.
            context: as for `encode`.
            album: has the images whose marks are in `messages`.
        """
        if self._chat is None:
            raise UserError("this model has no chat template; use generate")
        switches = template_switches(thinking, chat_template_kwargs)
        opens_a_turn = require_bool("add_generation_prompt", add_generation_prompt)
        messages = text_messages(messages)
        declared = check_tools(tools)
        uses_tools = declared or any("tool_calls" in message for message in messages)
        chat = (self._tool_chat if uses_tools else None) or self._chat

        def render(turns: Sequence[Message], opens_a_turn: bool) -> str:
            return chat.render(turns, declared, switches | {"add_generation_prompt": opens_a_turn})

        if is_continued(messages, continue_final_message):
            thinks = switches["thinking"] and {THINK, END_THINK} <= self.special_ids.keys()
            prompt = render_open_turn(messages, render, chat.disguise.hide, thinking=thinks)
        else:
            prompt = render(messages, opens_a_turn)
        if album is not None and album.attachments:
            prompt = album.print(prompt, self._chat.image_text)
        ids = self._encode_controls(prompt, context, chat.disguise)
        if not switches["thinking"] and self.ends_in_open_thought(ids):
            raise UserError("this model's chat template cannot turn thinking off; leave it on")
        return ids

    def _encode_controls(
        self, text: str, context: float, disguise: Disguise | None = None
    ) -> list[int]:
        token_ids: list[int] = []
        pieces = self._any_control.split(text)
        controls = [self._controls[name] for name in pieces[1::2]]
        neighbours = zip([None, *controls], pieces[::2], [*controls, None], strict=True)
        for before, piece, after in neighbours:
            piece = piece.lstrip() if before and before.rstrip else piece
            piece = piece.rstrip() if after and after.lstrip else piece
            piece = disguise.reveal(piece) if disguise else piece
            self._refuse_far_too_long(piece, len(token_ids), context)
            if piece:
                token_ids += self._vocabulary.encode(piece, opening=before is None)
            token_ids += [after.token_id] if after else []
        return token_ids

    def _refuse_far_too_long(self, text: str, earlier_tokens: int, context: float) -> None:
        """Samples add up to slightly another count than the whole text, hence the margin."""
        limit = 2 * context
        count = earlier_tokens
        if len(text) > _CHARACTERS_A_TOKEN * context:
            for start in range(0, len(text), _SAMPLE_CHARACTERS):
                count += len(self._vocabulary.encode(text[start : start + _SAMPLE_CHARACTERS]))
                if count > limit:
                    break
        if count > limit:
            raise PromptTooLongError(
                f"the prompt has more than twice the {context} tokens that the context "
                "(max_model_len) can hold; shorten it"
            )
