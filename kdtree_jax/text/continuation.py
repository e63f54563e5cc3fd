"""Renders a conversation whose last turn is left open, for the model to go on with."""

from collections.abc import Callable, Sequence

from kdtree_jax.errors import UserError, quote, require_bool
from kdtree_jax.text.messages import Message

THINK = "<think>"
END_THINK = "</think>"
_FLAGS = "partial", "prefix"  # Moonshot's and DeepSeek's, on the message itself
_CUT_HERE = "730100000000001037"  # digits, which no filter changes


def is_continued(messages: Sequence[Message], continue_final_message: bool) -> bool:
    """Whether the last turn is to be left open. The messages are already checked."""
    last = messages[-1]
    flags = [require_bool(name, last[name]) for name in _FLAGS if name in last]
    if not (require_bool("continue_final_message", continue_final_message) or any(flags)):
        return False
    if (role := last["role"]) != "assistant":
        raise UserError(
            f"only the assistant's turn can be continued, but the last is {quote(role)}"
        )
    if "tool_calls" in last:
        raise UserError("the last turn has tool calls and cannot be continued; add their results")
    return True


def render_open_turn(
    messages: Sequence[Message],
    render: Callable[[Sequence[Message], bool], str],
    hide: Callable[[str], str],
    *,
    thinking: bool,
) -> str:
    """The prompt ends in the turn's text, or in its open thought if it has no text yet.

    Args:
        render: gives the prompt of some messages, with or without a generation prompt.
        hide: disguises a user's text.
        thinking: whether the model is to think, and has the tokens for it.
    """
    *earlier, turn = messages
    text = turn["content"]
    thought = hide(turn.get("reasoning", "")) if thinking else ""
    if earlier and not (text or thought or "name" in turn):
        return render(earlier, True)
    if text or not thought:
        closed = render([*earlier, {**turn, "content": text + _CUT_HERE}], False)
        prompt, found, _ = closed.rpartition(_CUT_HERE)
        if not found:
            raise UserError("this model's chat template does not print the turn to continue")
        if thought.strip() in prompt.rpartition(THINK)[2].partition(END_THINK)[0]:
            return prompt
    # Templates close every thought, and Kimi's drops that of a turn with an answer.
    prompt = render(earlier, True)
    opener = "" if prompt.rstrip().endswith(THINK) else THINK
    return prompt + opener + thought + (END_THINK + hide(text) if text else "")
