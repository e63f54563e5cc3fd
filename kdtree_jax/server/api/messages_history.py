"""Anthropic's messages and tools, as a conversation's."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from kdtree_jax.errors import quote
from kdtree_jax.fields import Fields
from kdtree_jax.server.api.conversation import each_object, function_tool, past_result
from kdtree_jax.server.api.reply import Json
from kdtree_jax.text.album import Album
from kdtree_jax.text.parts import read_answer, result_text, type_of, user_text

# Claude Code puts this line first. It changes with each request, so no page would ever be shared.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n?")
# Blocks with nothing to show.
_BOOKKEEPING = "fallback", "mcp_tool_listing", "tool_addition", "tool_removal"


class History:
    """`turns` is the conversation. It also decides which of the tools are declared."""

    def __init__(self, system: Any, messages: list[Any], tools: list[Any]) -> None:
        self.turns: list[Json] = []
        self.album = Album()
        self._tools = list(each_object("tools", tools))
        self._loaded: set[str] = set()  # the names of tools that are no longer deferred
        self._removed: set[str] = set()
        self._added: dict[str, Fields] = {}
        if text := _system_text(system):
            self.turns.append({"role": "system", "content": text})
        roles = [message.get("role") if isinstance(message, dict) else None for message in messages]
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=0)
        for index, message in enumerate(each_object("messages", messages)):
            if not (index < last_user and message.values.get("clear_at") == "next_user_message"):
                self._add(message, f"messages[{index}].content")

    def functions(self, chosen: str | None) -> list[Json]:
        """A deferred tool is declared once the history refers to it, or `chosen` names it."""
        own = [tool for tool in self._tools if not _is_search(tool)]
        # We run no search for the model, so a request that counts on one gets every tool.
        defers = len(own) == len(self._tools)
        own = [tool for tool in own if _name(tool) not in self._added] + list(self._added.values())
        loaded = self._loaded | {chosen}
        return [
            _function(tool)
            for tool in own
            if _name(tool) not in self._removed
            and (_name(tool) in loaded or not (defers and tool.boolean("defer_loading", False)))
        ]

    def _add(self, message: Fields, where: str) -> None:
        """A system message in mid-conversation stays there. Moving it would change the prefix."""
        if (role := message.string("role")) not in ("user", "assistant", "system"):
            raise message.error("role", f"must be user, assistant or system, got {quote(role)}")
        content = message.values.get("content")
        if role == "system" and content is None:
            return  # it only carries a hint
        if isinstance(content, str):
            self.turns.append({"role": role, "content": content})
            return
        for block in message.each_section("content"):
            self._note_tools(block)
        blocks = (b for b in message.each_section("content") if _kind(b) not in _BOOKKEEPING)
        if role == "assistant":
            turns = list(_answers_and_results(blocks, self.album))
            self.turns += turns or [{"role": role, "content": ""}]
            return
        results = list(filter(_is_result, blocks))
        self.turns += (_result(block, self.album) for block in results)
        text = user_text(content, where, {*_BOOKKEEPING, *map(_kind, results)}, self.album)
        if text or (role == "user" and not results):
            self.turns.append({"role": role, "content": text})

    def _note_tools(self, block: Fields) -> None:
        match block.values:
            case {"type": "tool_use", "name": str(name)}:
                self._loaded.add(name)
            case {"content": [*found] | {"tool_references": [*found]}}:
                references = (each for each in found if type_of(each) == "tool_reference")
                self._loaded.update(str(each.get("tool_name")) for each in references)
            case {"type": "tool_addition" | "tool_removal"}:
                self._change_tool(block.section("tool"), is_added=_kind(block) == "tool_addition")

    def _change_tool(self, tool: Fields, *, is_added: bool) -> None:
        if _kind(tool) == "tool_definition":
            if _is_search(tool := tool.section("definition")):
                self._tools.append(tool)
                return
            self._added[_name(tool)] = tool
        elif _kind(tool) != "tool_reference":
            return  # one of an MCP server's, which we never declare
        name = tool.string("name")
        self._loaded.add(name)
        (self._removed.discard if is_added else self._removed.add)(name)


def _system_text(system: Any) -> str:
    blocks: list[Any] = system if isinstance(system, list) else [system or ""]
    texts = [block.get("text", block) if type_of(block) == "text" else block for block in blocks]
    kept = [_BILLING_LINE.sub("", text) if isinstance(text, str) else text for text in texts]
    return user_text(kept, "system")


def _answers_and_results(blocks: Iterator[Fields], album: Album) -> Iterator[Json]:
    """The results of the tools that Anthropic once ran stand in the assistant's own message."""
    for are_results, run in groupby(blocks, _is_result):
        if are_results:
            yield from (_result(block, album) for block in run)
        else:
            reasoning, text, calls = read_answer([block.values for block in run])
            yield {
                "role": "assistant",
                "content": text,
                "reasoning": reasoning,
                "tool_calls": calls,
            }


def _result(block: Fields, album: Album) -> Json:
    failed = block.boolean("is_error", False) or block.values.get("status") == "failed"
    text = result_text(block.values.get("content"), album)
    return past_result(block.string("tool_use_id"), text, is_error=failed)


def _function(tool: Fields) -> Json:
    return function_tool(
        _name(tool),
        tool.string("description", None),
        tool.section("input_schema").values,
        tool.boolean("strict", False),
    )


def _name(tool: Fields) -> str:
    if (kind := tool.string("type", "custom")) != "custom":
        raise tool.error("type", f"is {quote(kind)}, but only the client's own tools are supported")
    return tool.string("name")


def _is_search(tool: Fields) -> bool:
    return tool.string("type", "").startswith("tool_search_tool_")


def _is_result(block: Fields) -> bool:
    return _kind(block).endswith("tool_result")


def _kind(block: Fields) -> str:
    return block.string("type")
