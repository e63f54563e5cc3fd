"""Hub ids, through huggingface_hub itself and a stand-in for the hub on loopback."""

import json
import shutil

import pytest
import tokenizers
from huggingface_hub import constants

from kdtree_jax import convert, generate, load, load_tokenizer
from kdtree_jax.errors import UserError
from tests.support import commands, toy
from tests.support.hub import GATED, serving

SMALL = {"dtype": "bfloat16", "tensor_parallel_size": 1}


@pytest.fixture
def hub(tmp_path, toy_target, toy_drafter, monkeypatch):
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.publish("toy/target", toy_target)
        hub.publish("toy/drafter", toy_drafter)
        yield hub


def assert_toy_weights(weights):
    assert (weights.target.norm.weight[...] == toy.target_tensors()["model.norm.weight"]).all()
    assert (weights.drafter.norm.weight[...] == toy.drafter_tensors()["norm.weight"]).all()


def other_drafter(folder):
    tensors = toy.drafter_tensors()
    tensors["norm.weight"] = tensors["norm.weight"] * 0
    return toy.write_checkpoint(folder, toy.DRAFTER, tensors)


@pytest.mark.parametrize("mirror", [False, True])
def test_both_models_load_by_id_with_no_listing(mirror, hub, tmp_path):
    hub.is_mirror = mirror
    convert.main(["--hf-path", "toy/drafter", "--output", str(tmp_path / "converted")])
    hub.publish("toy/converted", tmp_path / "converted")
    assert_toy_weights(load("toy/target", "toy/converted", **SMALL))
    assert hub.listings == 0


def test_a_checkpoint_converted_by_the_first_release_is_listed(hub, tmp_path):
    convert.main(["--hf-path", "toy/drafter", "--output", str(tmp_path / "converted")])
    path = tmp_path / "converted" / "kdtree_jax.json"
    manifest = json.loads(path.read_text())
    del manifest["files"]
    path.write_text(json.dumps(manifest))
    hub.publish("toy/converted", tmp_path / "converted")
    assert_toy_weights(load("toy/target", "toy/converted", **SMALL))


def test_a_complete_cache_works_offline_and_while_the_hub_is_down(hub, monkeypatch, recwarn):
    hub.is_mirror = True
    load("toy/target", "toy/drafter", **SMALL)
    hub.is_down = True
    with pytest.warns(UserWarning, match="so its cached copy is used"):
        assert_toy_weights(load("toy/target", "toy/drafter", **SMALL))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_toy_weights(load("toy/target", "toy/drafter", **SMALL))
    assert load_tokenizer("toy/target").apply_chat_template([{"role": "user", "content": "A"}])
    assert not [warning for warning in recwarn if warning.category is UserWarning]


def test_an_incomplete_cache_says_so_offline(hub, monkeypatch):
    load_tokenizer("toy/target")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="not in the cache, and the hub is offline"):
        load("toy/target")
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        load("toy/drafter")


def test_each_revision_is_that_of_its_own_model(hub, tmp_path, toy_target, toy_drafter, capsys):
    hub.publish("toy/target", toy.write_config(tmp_path / "empty", {}))
    hub.publish("toy/drafter", other_drafter(tmp_path / "other"))
    hub.publish("toy/target", toy_target, "v1")
    commit = hub.publish("toy/drafter", toy_drafter, "v2")
    weights = load("toy/target", "toy/drafter", revision="v1", draft_revision=commit, **SMALL)
    assert_toy_weights(weights)
    assert load_tokenizer("toy/target", revision="v1").encode("A") == [65]
    models = "--model", "toy/target", "--draft-model", "toy/drafter"
    generate.main([*models, "--revision", "v1", "--draft-revision", "v2", "--dry-run"])
    assert "tokens fit" in capsys.readouterr().out
    convert.main(["--hf-path", "toy/target", "--revision", "v1", "--output", str(tmp_path / "c")])
    assert (tmp_path / "c" / "config.json").read_text() == (toy_target / "config.json").read_text()
    with pytest.raises(UserError, match="no branch, tag or commit named v3"):
        load("toy/target", revision="v3")


def test_a_revision_that_cannot_apply_is_named(toy_target):
    with pytest.warns(UserWarning, match="revision .v1. has no effect"):
        load_tokenizer(toy_target, revision="v1")
    with pytest.raises(UserError, match="draft_revision needs a hub id"):
        load(toy_target, draft_revision="v1")
    with pytest.raises(UserError, match="a revision must name"):
        load(toy_target, revision=3)


def test_a_push_during_the_download_mixes_no_commits(hub, tmp_path):
    other = other_drafter(tmp_path / "other")
    hub.after_download = lambda repo_id: repo_id == "toy/drafter" and hub.publish(repo_id, other)
    assert_toy_weights(load("toy/target", "toy/drafter", **SMALL))


def test_a_dropped_connection_gets_one_line_and_a_rerun_continues(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.file_download.time.sleep", lambda _: None)
    hub.dropped = "toy/target", toy.shard_name(1)
    with pytest.raises(UserError, match=r"\Atoy/target could not be .*the download continues\Z"):
        load("toy/target", "toy/drafter", **SMALL)
    hub.dropped = None
    hub.downloads.clear()
    assert_toy_weights(load("toy/target", "toy/drafter", **SMALL))
    assert hub.downloads == [toy.shard_name(1)]


@pytest.mark.parametrize("mirror", [False, True])
def test_a_shard_that_was_never_uploaded_is_named(mirror, hub, tmp_path, toy_target):
    hub.is_mirror = mirror
    folder = shutil.copytree(toy_target, tmp_path / "partial")
    (folder / toy.shard_name(1)).unlink()
    hub.publish("toy/partial", folder)
    with pytest.raises(UserError, match=f"toy/partial lacks {toy.shard_name(1)}"):
        load("toy/partial")


def test_an_adapter_is_explained(hub, tmp_path):
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora" / "adapter_config.json").write_text("{}")
    hub.publish("toy/lora", tmp_path / "lora")
    with pytest.raises(UserError, match=r"toy/lora has no config\.json; it is a PEFT adapter"):
        load("toy/lora")


def test_a_converted_copy_keeps_a_json_tokenizer(hub, tmp_path):
    folder = toy.write_checkpoint(tmp_path / "json", toy.TARGET, toy.target_tensors())
    library = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    library.decoder = tokenizers.decoders.ByteLevel()
    library.save(str(folder / "tokenizer.json"))
    hub.publish("toy/json", folder)
    convert.main(["--hf-path", "toy/json", "--output", str(tmp_path / "converted")])
    assert load_tokenizer(tmp_path / "converted").encode("ba") == [1, 0]


def test_a_gated_drafter_names_the_open_one_before_any_weight_moves(hub):
    hub.repos["z-lab/Kimi-K2.6-DFlash"] = GATED
    with pytest.raises(UserError, match=r"is gated.*z-lab/Kimi-K2\.5-DFlash is open"):
        load("toy/target", "z-lab/Kimi-K2.6-DFlash")
    assert hub.weight_downloads() == []


def test_a_mismatch_shows_before_any_weight_moves(hub, tmp_path):
    hub.publish("toy/wide", toy.write_config(tmp_path / "wide", toy.DRAFTER | {"hidden_size": 96}))
    with pytest.raises(UserError, match="does not fit the target"):
        load("toy/target", "toy/wide")
    assert hub.weight_downloads() == []


def test_a_plan_and_a_tokenizer_need_no_weights(hub, capsys):
    generate.main(["--model", "toy/target", "--draft-model", "toy/drafter", "--dry-run"])
    assert "tokens fit" in capsys.readouterr().out
    assert load_tokenizer("toy/target").encode("A") == [65]
    assert hub.weight_downloads() == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("toy/typo", "toy/typo is not a folder, and the hub has no such repository"),
        ("toy/a--b", "is not a folder or a valid hub id"),
        ("./typo", "is not a folder, a hub id"),
        ("pyproject.toml", "is a file"),
        ("preset:kimi", "the presets are .*preset:kimi-k2.6"),
        ("preset:demo", "has no weights; set load_format to dummy"),
    ],
)
def test_a_wrong_name_is_explained(name, message, hub, monkeypatch):
    monkeypatch.chdir(commands.ROOT)
    with pytest.raises(UserError, match=message):
        load(name)
