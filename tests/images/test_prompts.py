"""Images in conversations, prompts and batch files, as far as their requests."""

import base64
import io
import json
import shutil
from types import SimpleNamespace

import pytest

from kdtree_jax import SamplingParams, generate, load_tokenizer
from kdtree_jax.cli import model_flags, prompts, prompts_file
from kdtree_jax.cli.results_file import Job
from kdtree_jax.config import EngineConfig
from kdtree_jax.errors import PromptTooLongError, UserError
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.options import Options
from kdtree_jax.text.template import ChatTemplate
from tests.support import families
from tests.support.seeing import PAD, SHOWN, data_url, part, picture, saved

PARAMS = SamplingParams(max_tokens=4)
TWO, SIX = picture(40, 20), picture(40, 70, 1)  # by their tokens
DAMAGED = saved(SIX)[:-999]


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def with_result(*parts):
    call = {"role": "assistant", "tool_calls": [families.call("c", "look", "{}")]}
    return [*user("Hi"), call, {"role": "tool", "tool_call_id": "c", "content": list(parts)}]


def shown(tokens):
    return SHOWN.replace("<|media_pad|>", "<|media_pad|>" * tokens)


def chat(inputs, messages):
    request = inputs.chat_request(messages, PARAMS, False)
    places = [i for image in request.images for i in range(image.start, image.end)]
    assert places == [i for i, token in enumerate(request.prompt_ids) if token == PAD]
    return inputs.require_tokenizer().decode(request.prompt_ids), request.images


def test_every_clients_spelling_gives_the_same_prompt(inputs, tmp_path):
    (path := tmp_path / "two.png").write_bytes(data := saved(TWO))
    encoded, url = base64.b64encode(data).decode(), data_url(data)
    spellings = [
        {"type": "image_url", "image_url": {"url": url, "detail": "high"}},
        {"type": "image_url", "image_url": {"url": str(path)}},
        {"type": "input_image", "image_url": url},
        {"type": "computer_screenshot", "image_url": url},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}},
        {"type": "image", "source": {"type": "url", "url": url}},
        {"type": "image", "data": encoded, "mimeType": "image/png"},
        {"type": "image_pil", "image_pil": TWO},
        *({"type": "image", "image": source} for source in (TWO, path, data)),
        {"type": "image", "path": path},
        {"type": "image", "image": encoded},
        {"type": "image_url", "text": "", "image_url": {"url": url}},
    ]
    for make in user, with_result:
        [(prompt, images)] = {chat(inputs, make(text("A"), each, text("B"))) for each in spellings}
        assert f"A{shown(2)}B" in prompt and len(images) == 1


def test_the_ids_are_those_of_moonshots_template(kimi_files, tmp_path):
    options = Options(kimi_files, tree_budget=0, tensor_parallel_size=8, dtype="bfloat16")
    inputs = EngineConfig.make(options, memory=DeviceMemory.named("h200")).inputs
    messages = with_result(text("Saved."), part(SIX), part(TWO), text("\nDone"))
    messages[0] = user(part(TWO), text("Hi"))[0]
    request = inputs.chat_request(messages, PARAMS, True)
    assert [image.tokens for image in request.images] == [2, 6, 2]

    messages[1]["tool_calls"][0]["id"] = messages[2]["tool_call_id"] = "functions.look:0"
    tokenizer = load_tokenizer(kimi_files)
    source = (kimi_files / "chat_template.jinja").read_text()
    template = ChatTemplate(source, "", {}, tokenizer._chat.disguise)
    rendered = template.render({"messages": messages, "add_generation_prompt": True})
    given = {"prompt": rendered, "multi_modal_data": {"image": [TWO, SIX, TWO]}}
    raw = inputs.request(given, PARAMS, allow_special=True)
    assert (request.prompt_ids, request.images) == (raw.prompt_ids, raw.images)
    assert request.prompt_ids[3:10] == [163602, 4017, 163603, 163605, 163605, 163604, 198]


def test_a_typed_placeholder_stays_text(inputs):
    prompt, images = chat(inputs, user(text(SHOWN), part(TWO)))
    assert SHOWN + shown(2) in prompt and [image.tokens for image in images] == [2]


def test_a_damaged_image_names_its_message_or_becomes_a_note(inputs):
    with pytest.raises(UserError, match=r"^message 1's content\[1\] is an image that is damaged"):
        chat(inputs, user("Hi") + user(part(TWO), part(DAMAGED)))
    prompt, images = chat(inputs, with_result(text("A"), part(DAMAGED), text("B"), part(SIX)))
    assert f"A\n[An image is left out here, since it is damaged.]\nB{shown(6)}" in prompt
    assert [image.tokens for image in images] == [6]


def test_no_image_is_silently_left_out(inputs):
    for make in user, with_result:
        prompt, images = chat(inputs, make(part(TWO) | {"text": "A caption"}))
        assert len(images) == 1 and "A caption" in prompt
    with pytest.raises(UserError, match="message 0 has the field images"):
        chat(inputs, [{"role": "user", "content": "Hi", "images": ["two.png"]}])


def test_video_is_refused_by_name(inputs):
    with pytest.raises(UserError, match="is a video, which is not supported"):
        chat(inputs, user({"type": "video_url", "video_url": {"url": "data:,"}}))
    with pytest.raises(UserError, match="has 'video' data"):
        inputs.request({"prompt": "a", "multi_modal_data": {"video": [TWO]}}, PARAMS)


def test_images_count_towards_the_context(inputs):
    with pytest.raises(PromptTooLongError, match=r"has 6\d\d tokens"):
        chat(inputs, user(*[part(picture(500, 420))] * 2, text("a" * 90)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"language_model_only": True}, "language_model_only is set"),
        ({"chat_template": families.TEMPLATES["kimi"]}, "chat template cannot show an image"),
    ],
)
def test_a_model_that_cannot_see_says_why(folder, options, cause, decodes):
    inputs = EngineConfig.make(Options(folder, **options)).inputs
    with pytest.raises(UserError, match=cause):
        chat(inputs, user(part(TWO)))
    prompt, _ = chat(inputs, with_result(text("A"), part(TWO)))
    assert "A\n[An image is left out here, since this model cannot read it.]" in prompt
    assert decodes == []


def test_vllms_prompts_have_a_placeholder_for_each_image(inputs, folder, tmp_path):
    def request(prompt, images=(TWO, SIX), inputs=inputs, **options):
        key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
        return inputs.request(
            {key: prompt, "multi_modal_data": {"image": images}}, PARAMS, **options
        )

    [a] = inputs.require_tokenizer().encode("a")
    expected = request([a, PAD, PAD])
    assert expected.prompt_ids == [a] + [PAD] * 8
    assert [(image.start, image.tokens) for image in expected.images] == [(1, 2), (3, 6)]
    assert request("a<|media_pad|><|media_pad|>") == request(expected.prompt_ids) == expected
    assert request(SHOWN, TWO, allow_special=True).prompt_ids.count(PAD) == 2
    with pytest.raises(UserError, match="pass allow_special=True"):
        request(SHOWN, TWO)
    for ids in [PAD], [PAD] * 3, [PAD, a] + [PAD] * 7:
        with pytest.raises(UserError, match=r"placeholder\(s\) \(token 315\) for 2 image"):
            request(ids)
    with pytest.raises(UserError, match="image 1 of the prompt is damaged"):
        request([PAD, PAD], [TWO, DAMAGED])

    shutil.copy(folder / "config.json", tmp_path)
    untokenized = EngineConfig.make(Options(tmp_path)).inputs
    assert request([a, PAD, PAD], inputs=untokenized) == expected


def test_the_command_and_its_batch_files_take_paths(folder, inputs, tmp_path):
    for seed in range(2):
        picture(40, 20, seed).save(tmp_path / f"{seed}.png")
    flags = ["--model", str(folder), "--no-thinking"]
    args = generate.make_parser().parse_args([*flags, "--image", str(tmp_path / "0.png")])
    config = model_flags.make_config(args)
    one = prompts.make_request(args, config, "Hi", PARAMS)
    assert one == inputs.chat_request(user(part(TWO), text("Hi")), PARAMS, False)

    parts = ({"type": "image_url", "image_url": {"url": f"{tmp_path}/{i}.png"}} for i in range(2))
    lines = (json.dumps({"messages": user(each, text("Hi"))}) for each in parts)
    (batch := tmp_path / "batch.jsonl").write_text("\n".join(lines))
    args = generate.make_parser().parse_args(flags)
    jobs = [Job(entry, entry.request(args, config)) for entry in prompts_file.read(batch, PARAMS)]
    assert jobs[0].request == one and jobs[1].request.prompt_ids == one.prompt_ids
    assert jobs[0].hash() != jobs[1].hash()  # or --resume would keep another image's answer


def test_a_batch_entrys_image_column_is_refused_unless_it_is_only_a_label(folder, tmp_path):
    def request(entry, *flags):
        (batch := tmp_path / "batch.jsonl").write_text(json.dumps(entry | {"image": "two.png"}))
        args = generate.make_parser().parse_args(["--model", str(folder), *flags])
        [entry] = prompts_file.read(batch, PARAMS)
        return entry.request(args, model_flags.make_config(args))

    with pytest.raises(UserError, match="line 1: the model would not see 'image'"):
        request({"prompt": "What is this?"})
    assert request({"messages": user(part(TWO))}).images
    assert not request({"prompt": "What is this?"}, "--language-model-only").images


def test_the_image_flag_takes_local_urls_and_names_what_it_cannot_read(tmp_path):
    (path := tmp_path / "a b.png").write_bytes(data := saved(SIX))
    args = SimpleNamespace(image=[str(path), path.as_uri(), data_url(data)])
    assert prompts.read_images(args) == [data] * 3
    with pytest.raises(UserError, match=r"^--image 'https://a.invalid/b' .* no URL is fetched"):
        prompts.read_images(SimpleNamespace(image=["https://a.invalid/b"]))


def test_a_chat_keeps_its_image_when_the_file_is_overwritten(folder, tmp_path, monkeypatch):
    TWO.save(path := tmp_path / "screen.png")
    seen = []

    def show(args, client, request):
        seen.append([image.tokens for image in request.images])
        SIX.save(path)
        return SimpleNamespace(text="Yes")

    monkeypatch.setattr(generate, "_load", lambda *_: None)
    monkeypatch.setattr(generate, "_show", show)
    monkeypatch.setattr(model_flags, "make_config_to_run", model_flags.make_config)
    monkeypatch.setattr("sys.stdin", io.StringIO("Look\nAgain\n"))
    generate.main(["--model", str(folder), "--chat", "--image", str(path)])
    assert seen == [[2], [2]]
