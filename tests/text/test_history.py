"""Which call each result is shown to answer, and what agents' histories hold besides text."""

import base64
import json
import random
import re

import pytest

from kdtree_jax.errors import UserError
from kdtree_jax.text.messages import MAX_MESSAGES, text_messages
from kdtree_jax.text.tools.history import NO_CALL, NO_RESULT
from tests.support import families
from tests.support.families import call, tool

FAMILIES = list(families.CONTROLS)
TOOLS = [tool("f")]
HI = {"role": "user", "content": "Hi"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
IMAGE_NOTE = "[An image is left out here, since this model cannot read it.]"


def calls(*made, content=""):
    return {"role": "assistant", "content": content, "tool_calls": list(made)}


def result(call_id, content, **fields):
    return {"role": "tool", "tool_call_id": call_id, "content": content, **fields}


def text(words):
    return {"type": "text", "text": words}


def prompt(tokenizer, messages):
    return tokenizer.decode(tokenizer.apply_chat_template(messages, tools=TOOLS))


def as_the_model_reads(name, shown):
    """For each call C<n>, the results R<n> that stand as its own."""
    if name == "kimi":
        made = re.findall(r'<\|tool_call_begin\|>([^<]*)<[^C]*"(C\d+)"', shown)
        results = re.findall(r"## Return of ([^\n]*)\n([^<]*)", shown)
        assert len(dict(made)) == len(made)
        return {mark: [r for to, r in results if to == call_id] for call_id, mark in made}
    read = {}
    opener, frame = {
        "qwen3": ("<|im_start|>assistant", r"<tool_response>(.*?)</tool_response>"),
        "llama": (">assistant<", r">ipython<\|end_header_id\|>(.*?)<\|eot_id\|>"),
    }[name]
    for turn in shown.split(opener)[1:]:
        made = re.findall(r'"(C\d+)"', turn)
        results = re.findall(frame, turn, re.DOTALL)
        assert len(results) >= len(made) and not read.keys() & made
        assert all(NO_CALL.strip() in extra for extra in results[len(made) :])
        read |= {mark: re.findall(r"R\d+", r) for mark, r in zip(made, results, strict=False)}
    return read


def random_history(rng):
    """Results come late, early, twice or never. Also returns each call's results."""
    messages = [HI]
    right = {}
    for _ in range(rng.randint(1, 4)):
        marks = [f"C{len(right) + index}" for index in range(rng.randint(1, 3))]
        right |= {mark: [] for mark in marks}
        # Some ids look like those that Kimi's other calls are about to get.
        ids = {m: rng.choice([f"id-{m}", f"functions.f:{int(m[1:]) + 1}"]) for m in marks}
        made = [call(ids[mark], "f", json.dumps({"at": mark})) for mark in marks]
        messages.append(calls(*made, content=rng.choice(["", "Wait."])))
        messages += rng.choices([HI, {"role": "assistant", "content": "So."}], k=rng.randint(0, 1))
    count = 0
    for turn in [message for message in messages if "tool_calls" in message]:
        for made in turn["tool_calls"]:
            times = rng.choice([0, 1, 1, 1, 2])
            for _ in range(times):
                after = messages.index(turn) + 1
                earliest = 1 if times == 1 and rng.random() < 0.1 else after
                place = rng.choice([after, rng.randint(earliest, len(messages))])
                messages.insert(place, result(made["id"], f"R{(count := count + 1)}"))
                messages[place]["mark"] = json.loads(made["function"]["arguments"])["at"]
    for message in messages:
        if "mark" in message:
            right[message.pop("mark")].append(message["content"])
    return [*messages, HI], right


@pytest.mark.parametrize("name", FAMILIES)
def test_a_result_with_a_known_id_is_always_shown_as_that_calls(name, templated):
    rng = random.Random(0)
    for _ in range(200):
        messages, right = random_history(rng)
        assert as_the_model_reads(name, prompt(templated(name), messages)) == right, messages


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("results", "right"),
    [
        ([result("b_1", "R1"), result("a_0", "R2")], (["R2"], ["R1"])),
        ([result(None, "R1", name="g")], ([], ["R1"])),
        ([result(None, "R1"), HI, result("a:0", "R2")], (["R2"], ["R1"])),
        ([result("a:0", "R1"), HI, result("functions.g:1", "R2")], (["R1"], [])),
    ],
    ids=["mangled ids", "by name", "an id goes before a guess", "its call was cut"],
)
def test_results_with_unknown_ids(name, results, right, templated):
    turn = calls(call("a:0", "f", '{"at": "C0"}'), call("b:1", "g", '{"at": "C1"}'))
    shown = prompt(templated(name), [HI, turn, *results, HI])
    assert tuple(as_the_model_reads(name, shown)[mark] for mark in ("C0", "C1")) == right
    assert all(each["content"] in shown for each in results)


def test_a_late_result_stays_the_last_thing_that_the_model_reads(templated):
    messages = [HI, calls(call("a", "f", "{}")), HI, {"role": "assistant", "content": "Soon."}]
    assert NO_RESULT in prompt(templated("qwen3"), messages)
    shown = prompt(templated("qwen3"), [*messages, result("a", "Done")])
    assert NO_RESULT not in shown and shown.index("Soon.") < shown.index("Done")


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "arguments",
    ['{"at": "the outer bu', "null", [7], '{"a": 1, "a": 2}', '{"a": "\\ud83d"}', "[" * 5000],
    ids=["cut", "null", "a list", "a key twice", "half an emoji", "deep"],
)
def test_broken_arguments_render_on_every_template(name, arguments, templated):
    messages = [HI, calls(call("a", "f", arguments)), result("a", "Bad arguments")]
    shown = prompt(templated(name), messages)
    assert "Bad arguments" in shown and ("the outer bu" in shown) == ("outer" in str(arguments))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_history_whose_start_was_cut_off_renders(name, templated):
    messages = [{"role": "system", "content": "Go."}, calls(call("a", "f", '{"at": "C0"}'))]
    shown = prompt(templated(name), [*messages, result("a", "R1")])
    assert as_the_model_reads(name, shown) == {"C0": ["R1"]}


def text_file(data):
    url = "data:text/plain;base64," + base64.b64encode(data).decode()
    return {"type": "input_file", "filename": "a.txt", "file_data": url}


DOCUMENT = {"type": "document", "title": "Tides", "source": {"type": "text", "data": "Low."}}
PDF = {"type": "document", "source": {"type": "base64", "data": "JVBE"}}
FOUND = {
    "type": "search_result",
    "title": "T",
    "source": "s.org",
    "content": [text("1"), text("2")],
}


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ([text("1"), text("2"), "3"], "1\n2\n3"),
        ([text("Saved."), IMAGE], f"Saved.\n{IMAGE_NOTE}"),
        ([{"type": "input_image"}, {"type": "image"}], f"{IMAGE_NOTE}\n{IMAGE_NOTE}"),
        ([PDF], IMAGE_NOTE.replace("An image", "A PDF or another binary document")),
        ([text_file(b"\xff")], "a.txt\n" + IMAGE_NOTE.replace("An image", "A file")),
        ([DOCUMENT, FOUND], "Tides\nLow.\nT\ns.org\n1\n2"),
        ([{"type": "tool_reference", "tool_name": "moor"}], "The tool moor can now be called."),
        ([{"type": "hit", "url": "u", "encrypted_content": "x"}], '{"type": "hit", "url": "u"}'),
        ([{"id": 1, "text": "é"}], '[{"id": 1, "text": "é"}]'),
        (
            [{"type": "media", "data": "AAAA" * 999}],
            json.dumps({"type": "media", "data": IMAGE_NOTE.replace("An image", "Binary data")}),
        ),
        ({"type": "video_game", "encrypted_at": 1}, '{"type": "video_game", "encrypted_at": 1}'),
        ({"depth": 4}, '{"depth": 4}'),
        (0, "0"),
        (None, ""),
        ("Fair \ud83d winds \ud83d\ude00", "Fair \ufffd winds 😀"),
    ],
    ids=range(15),
)
def test_whatever_a_tool_returns_is_shown(content, shown):
    checked = text_messages([result("a", content), result("a", content, is_error=True)])
    assert [message["content"] for message in checked] == [shown, f"Error: {shown}"]
    assert text_messages(checked) == checked


def test_a_result_may_lack_its_content_but_not_misname_it():
    assert text_messages([{"role": "tool", "tool_call_id": "a"}]) == [result("a", "")]
    with pytest.raises(UserError, match="message 0 needs a string"):
        text_messages([{"role": "tool", "output": "9"}])


def test_a_users_text_documents_are_shown_and_other_attachments_are_refused():
    content = [text("Read "), text("these:"), DOCUMENT, text_file("é".encode())]
    [message] = text_messages([{"role": "user", "content": content}])
    assert message["content"] == "Read these:\n\nTides\nLow.\n\na.txt\né"
    for part, what in (IMAGE, "an image"), (PDF, "a PDF"), ({"type": "smell"}, "'smell'"):
        with pytest.raises(UserError, match=rf"message 0's content\[1\] is {what}"):
            text_messages([{"role": "user", "content": [text("See"), part]}])


@pytest.mark.parametrize(
    "thought",
    [
        {"type": "thinking", "thinking": "Hm"},
        {"type": "thinking", "thinking": [text("Hm")]},
        {"type": "think", "think": "Hm"},
        {"type": "reasoning", "text": "Hm"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
    ],
)
def test_a_thought_or_a_call_among_an_answers_parts_is_no_part_of_its_text(thought):
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    content = [thought, {"type": "redacted_thinking", "data": "x"}, text("So"), text("."), use]
    usual = calls(call("a", "f", "{}"), content="So.") | {"reasoning": "Hm"}
    for turn in ({"role": "assistant"}, usual):
        assert text_messages([turn | {"content": content}]) == text_messages([usual])


def test_past_calls_are_limited():
    with pytest.raises(UserError, match="50,001 past calls"):
        text_messages([calls(*[{"name": "f"}] * (MAX_MESSAGES + 1))])
    [message] = text_messages([calls({"name": "f" * 10**6})])
    assert message["tool_calls"][0]["function"]["name"] == "f" * 256
