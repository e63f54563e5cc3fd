"""Rewrites a conversation's past calls and results into the form that the model was trained on."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from kdtree_jax.text.messages import Message, is_result, plain_data, without_nulls
from kdtree_jax.text.tools.formats import CallFormat
from kdtree_jax.text.tools.matching import CallPlace, calls_of, match_results, turns_before

NO_RESULT = "[This call has no result.]"
NO_CALL = "[The result of a call that is not shown:]\n"

_Exchange = tuple[Message, Message | None]  # a call, and its result


def fit(
    messages: Sequence[Message], form: CallFormat | None, *, keep_strings: bool
) -> list[Message]:
    """`keep_strings` leaves arguments as the model spelled them, where the template allows it."""
    if not any("tool_calls" in message for message in messages):
        return list(messages)
    if not keep_strings:
        messages = list(map(_with_object_arguments, messages))
    owners = match_results(messages)
    if form is not None and form.has_ids:
        return list(_tie_by_id(messages, owners, form))
    return _tie_by_place(messages, owners, one_call_a_turn=form is not None and form.whole_turn)


def _tie_by_id(
    messages: Sequence[Message], owners: Mapping[int, CallPlace], form: CallFormat
) -> Iterator[Message]:
    """Calls and results get the ids that the model would have given them, and stay in place."""
    ids = {
        place: form.call_id(call["function"]["name"], count)
        for count, (place, call) in enumerate(calls_of(messages))
    }
    taken = set(ids.values())
    for index, message in enumerate(messages):
        if index in owners:
            yield {**message, "tool_call_id": ids[owners[index]]}
        elif "tool_calls" in message:
            calls = enumerate(message["tool_calls"])
            yield {
                **message,
                "tool_calls": [{**c, "id": ids[CallPlace(index, i)]} for i, c in calls],
            }
        elif str(message.get("tool_call_id")) in taken:  # its own call was cut from the history
            yield {**message, "tool_call_id": "an earlier call"}
        else:
            yield message


def _tie_by_place(
    messages: Sequence[Message], owners: Mapping[int, CallPlace], *, one_call_a_turn: bool
) -> list[Message]:
    """Where a template prints no ids, each call is followed by exactly one result, in order.

    A call that is answered after later turns moves down to its result, which is then still news.
    """
    answers = defaultdict[CallPlace, list[int]](list)
    for index, place in owners.items():
        answers[place].append(index)
    turn_before = turns_before(messages)
    late = {
        each[-1]: place for place, each in answers.items() if turn_before[each[-1]] > place.turn
    }
    moved = set(late.values())

    def exchange(place: CallPlace) -> _Exchange:
        call = messages[place.turn]["tool_calls"][place.call]
        results = [messages[index] for index in answers.get(place, ())]
        if not results and place.turn == len(messages) - 1:
            return call, None  # the conversation ends with the call
        first, *_ = results or [{"role": "tool", "name": call["function"]["name"]}]
        content = "\n".join(result["content"] for result in results) if results else NO_RESULT
        return call, without_nulls({**first, "tool_call_id": call.get("id"), "content": content})

    show = _a_turn_for_each_call if one_call_a_turn else _one_turn
    fitted: list[Message] = []
    for index, message in enumerate(messages):
        if index in late:
            fitted += show({"role": "assistant", "content": ""}, [exchange(late[index])])
        elif "tool_calls" in message:
            places = (CallPlace(index, call) for call in range(len(message["tool_calls"])))
            turn = {key: value for key, value in message.items() if key != "tool_calls"}
            fitted += show(turn, [exchange(place) for place in places if place not in moved])
        elif not is_result(message):
            fitted.append(message)
        elif index not in owners:
            fitted.append({**message, "content": NO_CALL + message["content"]})
    return fitted


def _one_turn(turn: Message, exchanges: Sequence[_Exchange]) -> Iterator[Message]:
    if exchanges:
        yield {**turn, "tool_calls": [call for call, _ in exchanges]}
    elif turn["content"]:
        yield turn
    yield from (result for _, result in exchanges if result is not None)


def _a_turn_for_each_call(turn: Message, exchanges: Sequence[_Exchange]) -> Iterator[Message]:
    """Llama's template refuses a second call in a turn, and drops the text beside a call."""
    if turn["content"]:
        yield turn
    for each in exchanges:
        yield from _one_turn({"role": "assistant", "content": ""}, [each])


def _with_object_arguments(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        {**call, "function": {**function, "arguments": _as_object(function["arguments"])}}
        for call in message["tool_calls"]
        for function in [call["function"]]
    ]
    return {**message, "tool_calls": calls}


def _as_object(arguments: str | Message) -> Message:
    """Arguments that were cut short come back with every later turn, so they must render too."""
    if not isinstance(arguments, str):
        return arguments
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := plain_data(json.loads(arguments), "the arguments"), dict):
            return parsed
    return {"invalid_arguments": arguments}
