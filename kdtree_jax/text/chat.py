"""Fits a conversation and its tools to what a model's template can show, and renders them."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from kdtree_jax.errors import UserError, quote, require_bool
from kdtree_jax.text.continuation import THINK
from kdtree_jax.text.messages import Message, plain_data, without_nulls
from kdtree_jax.text.roles import castings
from kdtree_jax.text.template import ChatTemplate
from kdtree_jax.text.tools import history
from kdtree_jax.text.tools.declarations import Tool, tool_variables
from kdtree_jax.text.tools.formats import CallFormat

_THINKING_SWITCHES = "thinking", "enable_thinking"  # Kimi's and Qwen3's
_RESERVED = "messages", "tools", "tools_ts_str", "add_generation_prompt"
_TAG = "7301{}1037"  # digits, which no filter changes
_ANY_TAG = re.compile(_TAG.format(r"(\d{6})"))
_PROBE_NAME = "probe_tool"
_PROBE_ARGUMENTS = '{"probe": 1}'
_PROBE_TURN = {"role": "user", "content": "Hi"}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE_NAME,
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {}},
    },
}


def template_switches(thinking: bool, kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """The user's variables. Either family's switch among them replaces `thinking`, for both."""
    if not isinstance(kwargs, Mapping | None):
        raise UserError(f"chat_template_kwargs must be a dict, got {quote(kwargs)}")
    switches = without_nulls(plain_data(kwargs or {}, "chat_template_kwargs"))
    for name, value in switches.items():
        if name in _RESERVED:
            raise UserError(f"chat_template_kwargs cannot set {name}")
        if name in (*_THINKING_SWITCHES, "preserve_thinking"):
            switches[name] = require_bool(name, value)
    thinking = require_bool("thinking", thinking)
    asked = {switches[name] for name in _THINKING_SWITCHES if name in switches} or {thinking}
    if len(asked) > 1:
        raise UserError("chat_template_kwargs has thinking and enable_thinking, and they differ")
    return switches | dict.fromkeys(_THINKING_SWITCHES, asked.pop())


class ChatRenderer:
    """What a template can show is learnt by rendering samples, never from a model's name."""

    def __init__(
        self, template: ChatTemplate, any_control: re.Pattern[str], formats: Sequence[CallFormat]
    ) -> None:
        self.disguise = template.disguise
        self._template = template
        self._any_control = any_control
        self._formats = formats

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The format in which the template prints a past call, if it is one that we read."""
        for form in self._formats:
            printed = self._print_a_call(form, {"probe": 1})
            written = form.write(_PROBE_NAME, 0, _PROBE_ARGUMENTS)
            if "".join(written.split()) in "".join(printed.split()):
                return form
        return None

    @cached_property
    def always_thinks(self) -> bool:
        """Whether the template opens a thought even with thinking off."""
        switches: Any = {"thinking": False, "add_generation_prompt": True, "tools": None}
        prompt = self._sample([_PROBE_TURN], None, **switches)
        return prompt.rstrip().endswith(THINK)

    @cached_property
    def image_text(self) -> str:
        """What the template writes for an image among a turn's parts."""
        before, after = ({"type": "text", "text": _TAG.format(f"{i:06}")} for i in range(2))
        turn = {"role": "user", "content": [before, {"type": "image"}, after]}
        pieces = _ANY_TAG.split(self._sample([turn], self.call_format))
        return pieces[2] if pieces[1::2] == ["000000", "000001"] else ""

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool], switches: Mapping[str, Any]
    ) -> str:
        """The prompt, with the users' text in disguise. The arguments are already checked."""
        if tools and not self._takes_tools:
            raise UserError("this model's chat template cannot take tools; leave them out")
        variables = {
            "strftime_now": datetime.now().strftime,  # one instant for every rendering
            **switches,
            **tool_variables(tools, self.call_format),
        }
        if not tools and self._needs_tool_list:
            variables["tools"] = []
        variables["messages"] = self._fit(messages, variables)
        real = self._template.render(variables)
        hidden = {name: self.disguise.hide(value) for name, value in variables.items()}
        if hidden == variables:
            return real
        disguised = self._template.render(hidden)
        if self.disguise.reveal(disguised) == real:
            return disguised
        # A filter such as `escape` was misled. That is harmless if no control string is in doubt.
        if self._any_control.findall(disguised) == self._any_control.findall(real):
            return real
        raise UserError(
            "this model's chat template transforms a message so that its control strings cannot "
            "be kept as text; take them out of the messages"
        )

    def _fit(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[Message]:
        """Rewrites what the template would misprint, and refuses what it would leave out."""
        fitted = history.fit(messages, self.call_format, keep_strings=self._takes_json_strings)
        # Kimi's template prints any role that it is given, but the model has met only its own.
        for cast in castings(fitted, knows_developer="developer" in self._template.constants):
            try:
                self._require_all_shown(cast, variables)
                return cast
            except UserError as error:  # also a template's own, on a role or an order of turns
                problem = str(error)
        raise UserError(problem)

    def _require_all_shown(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> None:
        """Renders the conversation with a tag for each text and call, and looks for the tags."""
        if "messages" not in self._template.names:
            return  # a fixed prompt
        tagged: list[tuple[str | None, str]] = []  # a turn's role and text, or None and a name

        def tag(role: str | None, text: str) -> str:
            tagged.append((role, text))
            return _TAG.format(f"{len(tagged) - 1:06}")

        def tag_call(call: Message) -> Message:
            name = tag(None, call["function"]["name"])
            # Kimi's template prints the name only as part of the id.
            call_id = self.call_format and self.call_format.call_id(name, 0)
            function = {**call["function"], "name": name}
            return {**call, "id": call_id or call.get("id"), "function": function}

        outline = [dict(message) for message in messages]
        for message in outline:
            if message["content"]:
                message["content"] = tag(message["role"], message["content"])
            if "tool_calls" in message:
                message["tool_calls"] = list(map(tag_call, message["tool_calls"]))
        rendered = self._template.render({**variables, "messages": outline})
        shown = set(map(int, _ANY_TAG.findall(rendered)))
        for index, (role, text) in enumerate(tagged):
            if index not in shown:
                kind = "call of" if role is None else f"{quote(role)} turn"
                problem = f"would leave out the {kind} {quote(text)}"
                raise UserError(f"this model's chat template {problem}")

    @cached_property
    def _needs_tool_list(self) -> bool:
        """Whether it fails without a list of tools, as a template that is only for them may."""
        return self._takes_tools and not self._sample([_PROBE_TURN], None, tools=None)

    @cached_property
    def _takes_tools(self) -> bool:
        return _PROBE_NAME in self._sample([_PROBE_TURN], self.call_format)

    @cached_property
    def _takes_json_strings(self) -> bool:
        """Whether arguments that are a string print as they are, and not quoted once more."""
        return _PROBE_ARGUMENTS in self._print_a_call(self.call_format, _PROBE_ARGUMENTS)

    def _print_a_call(self, form: CallFormat | None, arguments: Any) -> str:
        call = {
            "id": (form and form.call_id(_PROBE_NAME, 0)) or "probe0000",
            "type": "function",
            "function": {"name": _PROBE_NAME, "arguments": arguments},
        }
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        return self._sample([_PROBE_TURN, turn], form)

    def _sample(
        self,
        messages: Sequence[Message],
        form: CallFormat | None,
        *,
        thinking: bool = True,
        **changes: Any,
    ) -> str:
        """Empty if the template refuses it."""
        variables = {
            "strftime_now": datetime.now().strftime,
            "messages": messages,
            **template_switches(thinking, None),
            **tool_variables([_PROBE_TOOL], form),
            **changes,
        }
        try:
            return self._template.render(variables)
        except UserError:
            return ""
