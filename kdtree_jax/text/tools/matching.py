"""Finds the call that each tool result in a conversation answers."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kdtree_jax.text.messages import Message, is_result


class CallPlace(NamedTuple):
    turn: int  # the index of its message
    call: int  # among that message's calls


def match_results(messages: Sequence[Message]) -> dict[int, CallPlace]:
    """Each result's call, by the result's index. A result that answers no call is absent.

    Ids decide first, over the whole conversation. Only then are the other results guessed,
    since clients also mangle and drop ids.
    """
    matched = _match_earlier_ids(messages)
    answered = set(matched.values())
    waiting = {place: call for place, call in calls_of(messages) if place not in answered}
    strays = [i for i, message in enumerate(messages) if is_result(message) and i not in matched]
    turn_before = turns_before(messages)

    def match_by(key_of: Callable[[int, object, object], object]) -> None:
        """Pairs off strays and waiting calls whose keys are equal and not None, in order."""
        queues = defaultdict[object, deque[CallPlace]](deque)
        for place, call in waiting.items():
            queues[key_of(place.turn, call.get("id"), call["function"]["name"])].append(place)
        queues.pop(None, None)
        for index in strays:
            result = messages[index]
            key = key_of(turn_before[index], result.get("tool_call_id"), result.get("name"))
            if index not in matched and (queue := queues.get(key)):
                matched[index] = queue.popleft()
                del waiting[matched[index]]

    if strays:
        match_by(lambda turn, call_id, name: _text(call_id))  # a result sent before its call
        match_by(lambda turn, call_id, name: (turn, _bare(call_id)) if call_id else None)
        match_by(lambda turn, call_id, name: (turn, _text(name)))
        match_by(lambda turn, call_id, name: turn)
    return dict(sorted(matched.items()))


def calls_of(messages: Sequence[Message]) -> Iterator[tuple[CallPlace, Message]]:
    for turn, message in enumerate(messages):
        for index, call in enumerate(message.get("tool_calls", ())):
            yield CallPlace(turn, index), call


def turns_before(messages: Sequence[Message]) -> list[int]:
    """For each result, the index of the message that its run of results follows, or -1."""
    turns = []
    turn = -1
    for index, message in enumerate(messages):
        turn = turn if is_result(message) else index
        turns.append(turn)
    return turns


def _match_earlier_ids(messages: Sequence[Message]) -> dict[int, CallPlace]:
    """A repeated id names the newest turn that has it, and that turn's calls in order."""
    matched = {}
    newest: dict[str | None, deque[CallPlace]] = {}
    for index, message in enumerate(messages):
        own = defaultdict[str | None, deque[CallPlace]](deque)
        for position, call in enumerate(message.get("tool_calls", ())):
            own[_text(call.get("id"))].append(CallPlace(index, position))
        own.pop(None, None)
        newest.update(own)
        if is_result(message) and (places := newest.get(_text(message.get("tool_call_id")))):
            matched[index] = places.popleft() if len(places) > 1 else places[0]
    return matched


def _text(value: object) -> str | None:
    return None if value in (None, "") else str(value)


def _bare(call_id: object) -> str:
    """What is left of an id such as `functions.read:3` by a client that allows no punctuation."""
    return re.sub(r"[\W_]", "", str(call_id))
