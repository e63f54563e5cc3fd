"""Images in the engine give the reference's tokens, whatever else happens."""

import json
import threading
from dataclasses import replace

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from kdtree_jax import SamplingParams
from kdtree_jax.client.completion import Completion
from kdtree_jax.images import decoding
from kdtree_jax.runner.image_steps import EncodeStep
from kdtree_jax.runner.prompt_steps import PrefillStep
from kdtree_jax.scheduler.scheduler import Scheduler
from ref.vision import patches_of
from tests.support import commands, oracles, seeing, toy
from tests.support.engines import recorded_steps, when_idle
from tests.support.seeing import assert_right, picture, prompt

GREEDY = SamplingParams(max_tokens=8, logprobs=0, ignore_eos=True)
WIDE, TALL, LARGE = picture(300, 190), picture(50, 130, 1), picture(500, 420, 2)  # 77, 10, 270
SEVERAL = prompt(60, WIDE, TALL, 3, TALL, picture(1, 1), 9)  # a pass ends inside the first


def encodes(steps):
    return sum(isinstance(step, EncodeStep) for step in steps)


@pytest.fixture(scope="module")
def transformers_model(tmp_path_factory):
    """From files with Moonshot's names. It needs them in float32, and reads other config keys."""
    torch, transformers = oracles.require("torch"), oracles.require("transformers")
    sizes = {key.removeprefix("vt_").removeprefix("init_"): v for key, v in seeing.VISION.items()}
    config = seeing.CONFIG | {
        "text_config": {k: v for k, v in seeing.TEXT.items() if k != "quantization_config"},
        "vision_config": sizes,
        "projection_hidden_size": sizes["hidden_size"],
        "projection_layer_norm_eps": sizes["projector_ln_eps"],
        "image_token_id": seeing.PAD,
        "tie_word_embeddings": False,
    }
    text = {f"language_model.{name}": each for name, each in seeing.unpacked_text().items()}
    wide = {
        name: each.astype("f4", order="C") for name, each in (text | seeing.tower_tensors()).items()
    }
    folder = toy.write_config(tmp_path_factory.mktemp("wide"), config)
    save_file(wide, folder / "model.safetensors")
    model, report = transformers.Kimi_K25ForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("devices", [1, 8])
def test_tokens_and_logprobs_are_transformers(devices, transformers_model, llm, folder):
    """The eight devices also split the cache, and decode with no tree."""
    if devices > jax.device_count():
        pytest.skip(f"needs {devices} devices")
    if devices > 1:
        llm = seeing.engine(folder, tensor_parallel_size=8, tree_budget=0, context_parallel=True)
    torch = oracles.require("torch")
    prompts = [SEVERAL, prompt(LARGE, 2)]
    for given, ours in zip(prompts, llm.generate(prompts, GREEDY), strict=True):
        patches = [patches_of(np.asarray(each), 14) for each in given["multi_modal_data"]["image"]]
        assert seeing.PAD not in ours.token_ids  # which transformers would take for an image's
        logits = transformers_model(
            input_ids=torch.tensor([seeing.expanded(given) + ours.token_ids[:-1]]),
            pixel_values=torch.cat([torch.tensor(each).float().flatten(0, 1) for each in patches]),
            image_grid_thw=torch.tensor([[1, *each.shape[:2]] for each in patches]),
        ).logits[0, -GREEDY.max_tokens :]
        best = logits.log_softmax(-1).max(-1)
        assert ours.token_ids == best.indices.tolist()
        np.testing.assert_allclose(ours.logprobs, best.values, atol=1e-4)


def test_an_image_that_spans_passes_is_encoded_once_and_a_cached_one_never(llm, decodes):
    given = prompt(5, LARGE, 2)  # its last page, which is always computed, has the image's end
    as_a_file = given | {"multi_modal_data": {"image": seeing.saved(LARGE)}}
    for cached, encoded in (0, 1), (256, 0):
        with recorded_steps(llm) as steps:
            [completion] = llm.generate(as_a_file, GREEDY)
        assert_right(given, completion)
        assert (completion.stats.cached_tokens, encodes(steps), len(decodes)) == (
            cached,
            encoded,
            1,
        )
    with recorded_steps(llm) as steps:
        [salted] = llm.generate(as_a_file, replace(GREEDY, cache_salt="another user"))
    assert (salted.stats.cached_tokens, encodes(steps), len(decodes)) == (0, 1, 2)


@pytest.mark.parametrize(("text", "size"), [(70, (300, 190)), (3, (50, 50))])
def test_images_of_one_size_share_only_the_pages_before_them(llm, text, size):
    """Short prompts end in one pass, where equal ones would share their last page."""
    prompts = [prompt(text, picture(*size, seed), 4) for seed in range(3)]
    completions = [*llm.generate(prompts[:2], GREEDY), *llm.generate(prompts[2:], GREEDY)]
    for given, completion in zip(prompts, completions, strict=True):
        assert_right(given, completion)
    assert [each.stats.cached_tokens for each in completions[1:]] == [text // 64 * 64] * 2


def test_an_images_pages_come_back_from_the_host_for_that_image_alone(llm):
    first, other = (prompt(70, picture(300, 190, seed), 64) for seed in range(2))
    llm.generate(first, GREEDY)
    llm.generate([[token] * 300 for token in (1, 2)], GREEDY)  # together they take the whole pool
    completions = [llm.generate(given, GREEDY)[0] for given in (other, first)]
    assert [each.stats.cached_tokens for each in completions] == [64, 192]
    assert_right(other, completions[0])
    assert_right(first, completions[1])


def test_a_preempted_request_encodes_its_image_again_and_keeps_its_tokens(llm, monkeypatch):
    """The first request takes every page. The table has room for both images, so it is emptied."""
    rows, preempt = when_idle(llm, lambda loop: loop.runner.image_rows), Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *both: rows.clear() or preempt(*both))
    prompts = [prompt(5, picture(500, 420, seed), 2) for seed in range(2)]
    lengths = [replace(GREEDY, max_tokens=count) for count in (330, 60)]
    with recorded_steps(llm) as steps:
        completions = llm.generate(prompts, lengths)
    assert completions[1].stats.preemptions and encodes(steps) == 3
    for given, completion in zip(prompts, completions, strict=True):
        assert_right(given, completion)


def test_a_pass_stops_taking_pages_once_it_has_many_images(llm):
    given = prompt(*(piece for seed in range(30) for piece in (2, picture(9, 9, seed))))
    with recorded_steps(llm) as steps:
        assert_right(given, *llm.generate(given, GREEDY))
    kinds = [type(step) for step in steps if isinstance(step, EncodeStep | PrefillStep)]
    assert kinds == [*[EncodeStep] * 21, PrefillStep, *[EncodeStep] * 9, PrefillStep]


def test_a_prompt_may_be_truncated_inside_an_image(llm):
    given = prompt(9, TALL, WIDE, 4)
    [completion] = llm.generate(given, replace(GREEDY, truncate_prompt_tokens=70, max_tokens=1))
    ids = np.array(seeing.expanded(given)[-70:])
    x = seeing.matrix(seeing.unpacked_text(), "model.embed_tokens")[ids]
    x[:66] = seeing.embeddings(WIDE)[-66:]
    logits = seeing.kimi.forward(seeing.TEXT, seeing.unpacked_text(), ids, x)[0][-1]
    assert completion.logprobs == pytest.approx(
        [logits.max() - np.log(np.exp(logits).sum())], abs=1e-4
    )


def test_new_weights_replace_the_tower_and_all_that_it_has_encoded(llm, folder):
    given, block = prompt(5, WIDE, 2), "vision_tower.encoder.blocks.1.wo.weight"
    new = {name: seeing.tower_tensors(seed=3)[name] for name in (block, "mm_projector.proj.2.bias")}
    assert_right(given, *llm.generate(given, GREEDY))
    llm.update_weights(new)
    assert_right(given, *llm.generate(given, GREEDY), tower=seeing.tower_tensors() | new)
    llm.update_weights(folder)
    assert_right(given, *llm.generate(given, GREEDY))


def test_decoding_again_holds_up_no_other_request_and_a_changed_file_fails_alone(
    llm, tmp_path, monkeypatch
):
    paths = [tmp_path / "kept.png", tmp_path / "changed.png"]
    for path, image in zip(paths, (WIDE, TALL), strict=True):
        image.save(path)
    kept, changed = (llm._config.inputs.request(prompt(5, path, 2), GREEDY) for path in paths)
    llm._config.blueprint.images._patches.clear()
    Image.new("RGB", TALL.size).save(paths[1])
    may_decode, decode = threading.Event(), decoding.as_on_screen
    monkeypatch.setattr(
        decoding, "as_on_screen", lambda image: may_decode.wait(60) and decode(image)
    )

    results = llm._client.results([llm._config.inputs.request([1, 2], GREEDY), kept, changed])
    assert isinstance(next(results), Completion)
    may_decode.set()
    assert_right(prompt(5, WIDE, 2), next(results))
    assert "has changed since its request was made" in str(next(results))
    results.close()


def test_after_the_warm_up_an_image_compiles_nothing(llm, monkeypatch):
    asked = []
    runner = when_idle(llm, lambda loop: loop.runner)
    with monkeypatch.context() as patch:
        for name in "ready", "can_score", "can_encode":
            patch.setattr(runner, name, type(getattr(runner, name))())
        patch.setattr(runner, "compile", lambda steps, progress: asked.extend(steps))
        patch.setattr(runner, "rehearse", lambda: None)
        llm.warm_up()
    assert [step.tokens for step in asked if isinstance(step, EncodeStep)] == [256, 384]


def test_two_hosts_give_the_references_tokens_for_the_commands_image(folder, tmp_path):
    LARGE.save(tmp_path / "large.png")
    given = prompt(5, LARGE, 2)
    flags = [
        *("-m", "kdtree_jax.generate", "--model", folder, "--tree-budget", 0, "--max-num-seqs", 1),
        *("--prompt-ids", ",".join(map(str, given["prompt_token_ids"])), "--max-tokens", 3),
        *("--image", tmp_path / "large.png", "--ignore-eos", "--json", "--num-processes", 2),
        *("--coordinator-address", f"127.0.0.1:{commands.free_port()}"),
    ]
    on_cpu = {"JAX_PLATFORMS": "cpu"}
    processes = [commands.start(*flags, "--process-id", rank, env=on_cpu) for rank in (0, 1)]
    try:
        results = [commands.finish(process) for process in processes]
    finally:
        processes[1].kill()
    assert [result.returncode for result in results] == [0, 0], [r.stderr for r in results]
    output = json.loads(results[0].stdout)["token_ids"]
    assert output == seeing.reference_logits(given, output).argmax(-1).tolist() and len(output) == 3
