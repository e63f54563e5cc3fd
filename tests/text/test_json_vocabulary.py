"""tokenizer.json, on small vocabularies that are built here in the shapes of the real ones."""

import json
import random
from datetime import date

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from kdtree_jax import load_tokenizer
from kdtree_jax.errors import UserError
from kdtree_jax.text.transcript import Transcript
from tests.support import oracles

TEXTS = ["Hello there, 2 worlds!", " 你好 👩‍👩‍👧\n\n\tcafe\u0301  ", "\x00\x7f\xad~~", ""]
HI = [{"role": "user", "content": "Hi"}]
# Ours, in Qwen3's manner. It also uses the other names that transformers gives a template.
TEMPLATE = """\
{{ bos_token }}{% if tools is not none %}tools{% endif %}
{% for message in messages %}
<|turn|> {{ message.role }}
{% generation %}{{ message.content }}{% endgeneration %} {{ eos_token }} next
{% endfor %}
{% if add_generation_prompt %}
<|turn|>assistant
{% if enable_thinking is false %}<think> </think>{% endif %}
{% endif %}
"""
KINDS = ["byte level", "prepended space", "metaspace"]


def build(kind):
    library = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=kind != "byte level"))
    if kind == "byte level":
        library.normalizer, library.decoder = normalizers.NFC(), decoders.ByteLevel()
        library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    else:
        if kind == "metaspace":
            library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            library.normalizer = normalizers.Sequence(steps)
        spaces = decoders.Replace("▁", " ")
        steps = [spaces, decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        library.decoder = decoders.Sequence(steps)
        alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁ther"]
    space = "Ġ" if kind == "byte level" else "▁"
    merges = [(space, "t"), ("h", "e"), (f"{space}t", "he")]
    names = ["<s>", "</s>", *alphabet, *map("".join, merges)]
    vocabulary = {name: token_id for token_id, name in enumerate(names)}
    library.model = tokenizers.models.BPE(vocabulary, merges, byte_fallback=kind != "byte level")
    library.add_special_tokens(["<s>", AddedToken("</s>", lstrip=True, rstrip=True), "<|turn|>"])
    library.add_tokens([AddedToken(s, normalized=False) for s in ("<think>", "</think>", "~~")])
    if kind != "byte level":
        library.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return library


def write(folder, library, template=TEMPLATE, **changes):
    file = json.loads(library.to_str()) | changes
    (folder / "tokenizer.json").write_text(json.dumps(file))
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(params=KINDS)
def both(request, tmp_path):
    library = build(request.param)
    return load_tokenizer(write(tmp_path, library)), library


def test_ids_and_text_are_the_librarys(both):
    ours, library = both
    for text in TEXTS:
        ids = library.encode(text).ids
        assert ours.encode(text) == ids
        assert ours.decode(ids) == library.decode(ids, skip_special_tokens=False)
        assert ours.decode(ids[1:]) == library.decode(ids[1:], skip_special_tokens=False)
    marked = "the<|turn|>the <think> </s> the"
    assert ours.encode(marked, allow_special=True) == library.encode(marked).ids
    assert ours.encode("<s>a", allow_special=True).count(0) == 1
    assert ours.eos_token_id == 1


@pytest.mark.parametrize("thinking", [True, False])
def test_chat_ids_are_transformers(thinking, both):
    ours, library = both
    theirs = oracles.require("transformers").PreTrainedTokenizerFast(
        tokenizer_object=library, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    messages = [{"role": "user", "content": text} for text in TEXTS]
    ids = ours.apply_chat_template(messages, thinking=thinking)
    switches = {"add_generation_prompt": True, "enable_thinking": thinking}
    assert ids == theirs.apply_chat_template(messages, **switches)["input_ids"]
    assert (ids[-1] == ours.special_ids["</think>"]) != thinking


def test_control_strings_stay_text(both):
    ours, text = both[0], "a<|turn|></s><think></think><s>"

    def controls(ids):
        return [token_id for token_id in ids if token_id in ours.special_ids.values()]

    assert controls(ours.encode(text)) == controls(ours.encode("a"))
    ids = ours.apply_chat_template([{"role": "user", "content": text}])
    assert controls(ids) == controls(ours.apply_chat_template(HI))
    assert text in ours.decode(ids)


def test_any_stream_joins_to_the_one_shot_decode(both):
    ours, rng = both[0], random.Random(0)
    for ids in (rng.choices(range(ours.vocab_size + 2), k=4) for _ in range(2000)):
        transcript = Transcript(ours, ())
        for token_id in ids:
            transcript.extend([token_id])
        transcript.close()
        assert transcript.text == ours.decode(ids)


def test_training_settings_are_ignored(tmp_path):
    library = build("byte level")
    expected = library.encode(" the" * 50).ids
    library.enable_truncation(4)
    library.enable_padding(length=99)
    library.model.dropout = 0.5
    assert load_tokenizer(write(tmp_path, library)).encode(" the" * 50) == expected


def test_the_default_of_several_templates_is_used_and_knows_the_date(tmp_path):
    named = {"tool_use": "no", "default": "{{ strftime_now('%Y') }}"}
    templates = [{"name": name, "template": source} for name, source in named.items()]
    ours = load_tokenizer(write(tmp_path, build("byte level"), templates))
    assert ours.decode(ours.apply_chat_template(HI)) == str(date.today().year)


def test_a_template_that_always_thinks_refuses_to_stop(tmp_path):
    ours = load_tokenizer(write(tmp_path, build("byte level"), "<think>\n\n"))
    assert ours.ends_in_open_thought(ours.apply_chat_template(HI))
    with pytest.raises(UserError, match="cannot turn thinking off"):
        ours.apply_chat_template(HI, thinking=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"type": "Unigram"}}, 'model.type is "Unigram"'),
        ({"model": {"type": "BPE", "vocab": {"a": 0, "b": 900}, "merges": []}}, "skip a number"),
        ({"decoder": {"type": "WordPiece"}}, "decoder is WordPiece"),
        ({"decoder": None}, "decoder is missing"),
        ({"added_tokens": [{"content": "<a>"}]}, r"added_tokens\[0\]\.id is missing"),
        ({"normalizer": {"type": "Novel"}}, "library cannot read"),
    ],
)
def test_other_files_are_refused_by_name(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_tokenizer(write(tmp_path, build("byte level"), **changes))


def test_files_of_two_models_are_refused(tmp_path):
    config = {"added_tokens_decoder": {"1": {"content": "<|im_end|>"}}}
    (write(tmp_path, build("byte level")) / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="but the vocabulary has '</s>' at that id"):
        load_tokenizer(tmp_path)


def test_output_text_is_the_librarys_for_the_whole_less_the_prompt(both):
    ours, library = both
    ids = library.encode("the 你好 the<|turn|> the").ids
    whole = library.decode(ids, skip_special_tokens=False)
    for count in range(2, len(ids)):  # some of these prompts end in mid-character
        transcript = Transcript(ours, (), ids[:count])
        transcript.extend([*ids[count:], ours.vocab_size + 1])  # the head may be padded
        transcript.close()
        assert ours.decode(ids[:count]).rstrip("\ufffd") + transcript.text == whole
