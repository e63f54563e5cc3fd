"""The input of /v1/responses, as a conversation's turns."""

from typing import Any

from kdtree_jax.errors import quote
from kdtree_jax.fields import Fields
from kdtree_jax.server.api.conversation import each_object, past_call, past_result
from kdtree_jax.server.api.reply import Json
from kdtree_jax.server.api.responses_tools import Toolbox, call_of
from kdtree_jax.text.album import Album
from kdtree_jax.text.parts import as_json, note, read_answer, result_text, thought_text, user_text

# Items of a session that began at OpenAI, which say nothing to the model.
_BOOKKEEPING = (
    "reasoning_deadline",
    "mcp_list_tools",
    "mcp_approval_request",
    "mcp_approval_response",
)
_LABELS = "type", "id", "call_id", "status", "caller", "execution", "fingerprint"
_OUTCOMES = "output", "outputs", "result", "results", "error"


class History:
    """A thought, a text and calls are items of their own here, but one turn to the model."""

    def __init__(self, items: Any, toolbox: Toolbox) -> None:
        """The tools that items load go to `toolbox`."""
        self.settings: Json = {}  # the request's fields that items replace
        self.album = Album()
        self._toolbox = toolbox
        self._turns: list[Json] = []
        given = [{"role": "user", "content": items}] if isinstance(items, str) else items
        for index, item in enumerate(each_object("input", given)):
            self._add(item, f"input[{index}].content")

    def turns(self) -> list[Json]:
        return [_joined(turn) if turn["role"] == "assistant" else turn for turn in self._turns]

    def _add(self, item: Fields, where: str) -> None:
        content = item.values.get("content", "")
        match item.string("type", "message" if "role" in item else "item_reference"):
            case "message" if (role := item.string("role")) != "assistant":
                text = user_text(content, where, album=self.album)
                self._turns.append({"role": role, "content": text})
            case "message":
                parts = content if isinstance(content, list) else [content or ""]
                reasoning, text, _ = read_answer(parts)
                self._add_words(reasoning, text)
            case "reasoning":
                self._add_words(thought_text(dict(item.values)), "")
            case "function_call" | "custom_tool_call":
                self._answer()["tool_calls"].append(call_of(item))
            case "function_call_output" | "custom_tool_call_output":
                text = result_text(item.values.get("output"), self.album)
                # A result without an id is matched by its name.
                name = None if "call_id" in item else item.string("name", None)
                self._turns.append(past_result(item.string("call_id", None), text, name=name))
            case "tool_search_output":
                names = self._toolbox.load(item)
                found = [{"type": "tool_reference", "tool_name": name} for name in names]
                text = result_text(found) or "No tools were found."
                self._turns.append(past_result(item.string("call_id", None), text))
            case "additional_tools":
                self._toolbox.load(item)
            case "configuration_update":
                if "tools" in item:
                    raise item.error("tools", "is not supported; change the request's tools")
                self.settings |= {
                    key: item.values[key] for key in ("reasoning", "text") if key in item
                }
            case "current_time_reminder":
                time = item.string("current_time")
                self._turns.append({"role": "system", "content": f"The time is {time}."})
            case "compaction":
                summary = note("an encrypted summary of earlier turns")
                self._turns.append({"role": "system", "content": summary})
            case "item_reference":
                raise item.error("type", "is item_reference, but nothing is stored; send the item")
            case kind if kind.endswith(("_call", "_output")) or kind == "program":
                self._add_built_in(kind, item)
            case kind if kind not in _BOOKKEEPING:
                raise item.error("type", f"is {quote(kind)}, which is not supported")

    def _add_built_in(self, kind: str, item: Fields) -> None:
        """The call or the result of one of OpenAI's own tools, shown as a function's."""
        call_id = item.string("call_id", None) or item.string("id", None)
        outcomes = [item.values[key] for key in _OUTCOMES if key in item]
        texts = (result_text(each, self.album) for each in outcomes)
        outcome = "\n".join(texts) or item.string("status", "")
        if kind.endswith("_output"):
            self._turns.append(past_result(call_id, outcome))
            return
        fields = {k: v for k, v in item.values.items() if k not in (*_LABELS, *_OUTCOMES)}
        if kind == "tool_search_call":
            fields = fields.get("arguments", {})
            call_id = item.string("call_id", None)
        call = past_call(call_id, kind.removesuffix("_call"), as_json(fields))
        self._answer()["tool_calls"].append(call)
        if "call_id" not in item and kind != "tool_search_call":  # it holds its own result
            is_image = kind == "image_generation_call"
            self._turns.append(past_result(call_id, note("an image") if is_image else outcome))

    def _add_words(self, reasoning: str, text: str) -> None:
        if reasoning or text:
            turn = self._answer(for_words=True)
            turn["reasoning"] += [reasoning] if reasoning else []
            turn["content"] += [text] if text else []

    def _answer(self, *, for_words: bool = False) -> Json:
        """The last turn, or a new one. A turn with calls stays open, so its results can follow."""
        last = self._turns[-1] if self._turns else {}
        is_open = last.get("role") == "assistant"
        if not is_open or (for_words and last["content"] and not last["tool_calls"]):
            self._turns.append(
                {"role": "assistant", "content": [], "reasoning": [], "tool_calls": []}
            )
        return self._turns[-1]


def _joined(turn: Json) -> Json:
    return turn | {key: "\n\n".join(turn[key]) for key in ("content", "reasoning")}
