"""Other ways to cast a conversation's turns, for a template that cannot show them as they are."""

from collections.abc import Iterator

from kdtree_jax.text.messages import Message


def castings(messages: list[Message], *, knows_developer: bool) -> Iterator[list[Message]]:
    """The truest comes first, and each later one changes a little more."""
    if not knows_developer:
        messages = _developer_as_system(messages)
    yield messages
    for change in (_developer_as_system, _open_with_a_user, _later_system_as_user):
        if (changed := change(messages)) != messages:
            yield (messages := changed)


def _developer_as_system(messages: list[Message]) -> list[Message]:
    return [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]


def _open_with_a_user(messages: list[Message]) -> list[Message]:
    """For a history whose start an agent has cut off."""
    first = next((i for i, message in enumerate(messages) if message["role"] != "system"), None)
    if first is None or messages[first]["role"] == "user":
        return messages
    return [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]


def _later_system_as_user(messages: list[Message]) -> list[Message]:
    """For agents' reminders in mid-conversation."""
    later = ({**m, "role": "user"} if m["role"] == "system" else m for m in messages[1:])
    return [*messages[:1], *later]
