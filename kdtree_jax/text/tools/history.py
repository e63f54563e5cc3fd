"""Rewrites a conversation's past calls and results into the form that the model was trained on."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kdtree_jax.errors import UserError, quote
from kdtree_jax.fields import parse_json
from kdtree_jax.text.messages import Message, plain_data
from kdtree_jax.text.tools.formats import CallFormat

_RESULT_ROLES = "tool", "ipython"


class _Result(NamedTuple):
    call_index: int  # in its turn; past the last call if it answers none
    message: Message


def fit(
    messages: Sequence[Message], form: CallFormat | None, *, keep_strings: bool
) -> list[Message]:
    """`keep_strings` leaves arguments as the model spelled them, where the template allows it."""
    fitted: list[Message] = []
    counter = itertools.count()
    new_ids: dict[str, str] = {}  # for a result that comes later than its turn's others
    for turn, answers in _turns(messages):
        calls = turn.get("tool_calls", [])
        calls = calls if keep_strings else list(map(_with_object_arguments, calls))
        results = _match(calls, answers)
        ids = [form and form.call_id(call["function"]["name"], next(counter)) for call in calls]
        if any(ids):
            new_ids |= {str(c.get("id")): str(new) for c, new in zip(calls, ids, strict=True)}
            calls = [{**call, "id": new} for call, new in zip(calls, ids, strict=True)]
        elif form is not None:
            results.sort(key=lambda result: result.call_index)  # only its place names a call
        if new_ids:
            results = [_with_new_id(result, calls, new_ids) for result in results]
        if calls and form is not None and form.whole_turn:
            fitted += _one_call_a_turn(turn, calls, results)
        else:
            fitted.append({**turn, "tool_calls": calls} if calls else turn)
            fitted += [result.message for result in results]
    return fitted


def _turns(messages: Sequence[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message, with the tool results that follow it."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if turns and message["role"] in _RESULT_ROLES:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def _match(calls: Sequence[Message], answers: Sequence[Message]) -> list[_Result]:
    """By id, and else in order, since clients repeat, mangle and drop ids."""
    waiting = defaultdict[str, deque[int]](deque)
    for index, call in enumerate(calls):
        waiting[str(call.get("id"))].append(index)
    queues = (waiting[str(answer.get("tool_call_id"))] for answer in answers)
    by_id = [queue.popleft() if queue else None for queue in queues]
    unanswered = iter(sorted(set(range(len(calls))).difference(by_id)))
    return [
        _Result(next(unanswered, len(calls)) if index is None else index, answer)
        for index, answer in zip(by_id, answers, strict=True)
    ]


def _with_new_id(result: _Result, calls: Sequence[Message], new_ids: dict[str, str]) -> _Result:
    index, message = result
    new = (
        calls[index]["id"] if index < len(calls) else new_ids.get(str(message.get("tool_call_id")))
    )
    return result if new is None else _Result(index, {**message, "tool_call_id": new})


def _with_object_arguments(call: Message) -> Message:
    function = call["function"]
    if not isinstance(function["arguments"], str):
        return call
    label = f"the arguments string of the past call of {quote(function['name'])}"
    arguments = plain_data(parse_json(function["arguments"], label), label)
    if not isinstance(arguments, dict):
        raise UserError(f"{label} must hold a JSON object")
    return {**call, "function": {**function, "arguments": arguments}}


def _one_call_a_turn(
    turn: Message, calls: Sequence[Message], results: Sequence[_Result]
) -> Iterator[Message]:
    """Llama's template refuses a second call in a turn, and drops the text beside a call."""
    if turn["content"]:
        yield {key: value for key, value in turn.items() if key != "tool_calls"}
    answer_of = dict(results)
    for index, call in enumerate(calls):
        yield {**turn, "content": "", "tool_calls": [call]}
        if index in answer_of:
            yield answer_of[index]
    yield from (result.message for result in results if result.call_index == len(calls))
