import random

import pytest

from kdtree_jax import load_tokenizer
from kdtree_jax.text import Tokenizer
from kdtree_jax.text.stop_strings import StopFilter
from kdtree_jax.text.tiktoken_vocabulary import Vocabulary
from kdtree_jax.text.transcript import Transcript


def stream(tokenizer, token_ids, stops=(), chat_prompt=None):
    """The transcript, and all the text that had been streamed after each token."""

    def start():
        return Transcript(tokenizer, stops, chat_prompt or (), chat=chat_prompt is not None)

    token_ids = list(token_ids)
    transcript = start()
    settled = []
    streamed = ""
    for token_id in token_ids:
        transcript.extend([token_id])
        if transcript.stopped:
            break
        streamed += transcript.take().text
        settled.append(streamed)
    transcript.close()
    assert streamed + transcript.take().text == transcript.text
    in_threes = start()
    taken = sum(in_threes.extend(token_ids[i : i + 3]) for i in range(0, len(token_ids), 3))
    in_threes.close()
    assert (in_threes.text, in_threes.reasoning) == (transcript.text, transcript.reasoning)
    assert taken == len(settled) + transcript.stopped
    return transcript, settled


@pytest.mark.parametrize("data", ["你好，世界 👩‍👩‍👧‍👦!".encode(), b"a\xe4\xbd b\xff\xf0\x9f"])
def test_pieces_join_to_the_one_shot_decode(data, toy_target):
    tokenizer = load_tokenizer(toy_target)
    transcript, settled = stream(tokenizer, data)
    assert transcript.text == tokenizer.decode(data)
    assert all(transcript.text.startswith(text) for text in settled)


def test_stop_strings_are_found_anywhere_and_never_streamed():
    tokens = [
        *(bytes([byte]) for byte in range(256)),
        b"ab",
        b"bca",
        b"aab",
        "é".encode()[1:] + b"a",
    ]
    tokenizer, rng, stopped = Tokenizer(Vocabulary(tokens), {}), random.Random(0), 0
    for _ in range(2000):
        ids = rng.choices([97, 98, 99, 0xC3, *range(256, 260)], k=8)
        stops = ["".join(rng.choices("abcé", k=rng.randint(1, 4))) for _ in range(2)]
        prefixes = (tokenizer.decode(ids[:count]) for count in range(1, 9))
        text = next((text for text in prefixes if any(stop in text for stop in stops)), None)
        transcript, settled = stream(tokenizer, ids, stops)
        if text is None:
            assert (transcript.stopped, transcript.text) == (False, tokenizer.decode(ids))
        else:
            stopped += 1
            assert transcript.text == text[: min(text.find(stop) for stop in stops if stop in text)]
        assert all(transcript.text.startswith(text) for text in settled)
    assert 500 < stopped < 1900


def test_reasoning_ends_at_the_first_closing_token_and_ignores_stops(toy_target):
    ids = [*b"why.", 313, *b"so", 313, *b". no"]
    transcript, _ = stream(load_tokenizer(toy_target), ids, ["."], chat_prompt=[97, 312])
    assert (transcript.reasoning, transcript.text) == ("why.", "so</think>")


@pytest.mark.parametrize(
    ("chat_prompt", "ids", "expected"),
    [
        ([97], [312, 98, 313, 99], ("b", "c")),
        ([97, 312, 10], [98, 313, 99], ("b", "c")),
        ([312, 10, 313, 10], [99], (None, "c")),
        ([97], [98, 312, 99], (None, "b<think>c")),
        (None, [312, 98, 313], (None, "<think>b</think>")),
    ],
    ids=["by the model", "by the template", "closed already", "too late", "not a chat"],
)
def test_where_a_thought_opens(chat_prompt, ids, expected, toy_target):
    transcript, _ = stream(load_tokenizer(toy_target), ids, chat_prompt=chat_prompt)
    assert (transcript.reasoning, transcript.text) == expected


@pytest.mark.parametrize(
    ("chat_prompt", "ids"), [([312], [98, 313, *b"\n\n 42\nx"]), ([312, 313], b"\n\n 42\nx")]
)
def test_the_blank_line_after_a_thought_is_framing(chat_prompt, ids, toy_target):
    assert stream(load_tokenizer(toy_target), ids, ["\n"], chat_prompt)[0].text == " 42"


def test_a_character_that_the_prompt_left_broken_is_not_the_outputs(toy_target):
    transcript = Transcript(load_tokenizer(toy_target), (), list("a你".encode()[:-1]))
    transcript.extend(b"b\xff")
    assert transcript.text == "b\ufffd"


def test_each_character_is_tried_as_a_stops_start_about_once(monkeypatch):
    """Trying every prefix of a long stop string at every step took seconds."""
    tries = []
    starts_a_stop = StopFilter._starts_a_stop
    monkeypatch.setattr(
        StopFilter, "_starts_a_stop", lambda *given: tries.append(1) or starts_a_stop(*given)
    )
    stops = StopFilter(["a" * 4000 + "b"])
    assert "".join(stops.feed("a") for _ in range(10_000)) == "a" * 6000
    assert len(tries) <= 20_000
    stops.feed("c" * 10**6)  # as when a long call that was never finished becomes text
    assert len(tries) <= 25_000
