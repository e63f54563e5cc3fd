"""A last turn that is left open."""

import pytest

from kdtree_jax.errors import UserError
from kdtree_jax.text.transcript import Transcript
from tests.support import families
from tests.support.families import call

ASK = [{"role": "user", "content": "Name a sea."}]


def opened(tokenizer, content, *, thinking=True, **fields):
    messages = [*ASK, {"role": "assistant", "content": content, **fields}]
    return tokenizer.apply_chat_template(messages, thinking=thinking, continue_final_message=True)


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("name", families.CONTROLS)
def test_the_prompt_is_the_closed_turn_up_to_the_end_of_its_text(name, thinking, templated):
    tokenizer = templated(name)
    begun = "The <|im_end|><|eot_id|> sea is "
    ids = opened(tokenizer, begun, thinking=thinking)
    whole = [*ASK, {"role": "assistant", "content": begun + "red."}]
    closed = tokenizer.apply_chat_template(whole, thinking=thinking, add_generation_prompt=False)
    assert closed[: len(ids) + 4] == ids + tokenizer.encode("red.")
    for flag in ("partial", "prefix"):
        flagged = [*ASK, {"role": "assistant", "content": begun, flag: True}]
        assert tokenizer.apply_chat_template(flagged, thinking=thinking) == ids
    assert opened(tokenizer, "", thinking=thinking) == tokenizer.apply_chat_template(
        ASK, thinking=thinking
    )


@pytest.mark.parametrize("name", ["kimi", "qwen3"])
def test_a_thought_goes_on_only_if_the_turn_has_no_text_yet(name, templated):
    tokenizer = templated(name)

    def read(ids, output):
        transcript = Transcript(tokenizer, (), ids, chat=True)
        transcript.extend(tokenizer.encode(output, allow_special=True))
        return transcript.reasoning, transcript.text

    thought = "Not </think> the"
    ids = opened(tokenizer, None, reasoning=thought)
    assert tokenizer.decode(ids).endswith(f"<think>{thought}")
    assert read(ids, " Dead.</think>Red") == (" Dead.", "Red")
    ids = opened(tokenizer, "The", reasoning=thought)
    assert "".join(tokenizer.decode(ids).split()).endswith("<think>Not</think>the</think>The")
    assert read(ids, "\nRed") == (None, "\nRed")
    assert not tokenizer.ends_in_open_thought(opened(tokenizer, "", reasoning="A", thinking=False))


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"role": "user", "content": "So", "partial": True}, "only the assistant's turn"),
        (
            {"role": "assistant", "tool_calls": [call("a", "f", "")], "prefix": True},
            "has tool calls",
        ),
        ({"role": "assistant", "content": "So", "partial": "no"}, "partial must be True or False"),
    ],
)
def test_what_cannot_be_continued_is_refused(last, message, family):
    with pytest.raises(UserError, match=message):
        family("kimi").apply_chat_template([*ASK, last])
