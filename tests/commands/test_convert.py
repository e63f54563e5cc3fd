import json
import shutil
import signal

import jax
import numpy as np
import pytest

from kdtree_jax import convert, load, load_tokenizer
from kdtree_jax.errors import UserError
from kdtree_jax.loading import orbax
from kdtree_jax.loading.atomic import new_folder
from tests.support import commands, toy

# Converts in small parts, and is killed just before the third.
KILLED = """
import os, signal, sys
from kdtree_jax import convert
from kdtree_jax.loading import orbax, orbax_io
orbax.PART_BYTES, real, calls = 100_000, orbax_io.write_part, []
def write_part(*arguments):
    calls.append(None)
    return real(*arguments) if len(calls) < 3 else os.kill(os.getpid(), signal.SIGKILL)
orbax_io.write_part = write_part
convert.main(sys.argv[1:])
"""
# Converts with room for the tokenizer, but not for the weights.
CRAMPED = """
import resource, runpy
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
runpy.run_module("kdtree_jax.convert", run_name="__main__")
"""


def run(source, output, *flags):
    convert.main(["--hf-path", str(source), "--output", str(output), *flags])
    return output


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def assert_same_weights(folder, source):
    for shards in {1, min(8, jax.device_count())}:
        both = (load(each, tensor_parallel_size=shards) for each in (folder, source))
        for ours, expected in zip(*map(jax.tree.leaves, both), strict=True):
            np.testing.assert_array_equal(ours, expected, strict=True)
            assert ours.sharding == expected.sharding


def test_a_conversion_in_many_parts_keeps_everything(toy_target, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(orbax, "PART_BYTES", 200_000)
    output = run(toy_target, tmp_path / "a" / "b")
    assert "100%" in capsys.readouterr().err
    assert len(list((output / "weights").iterdir())) > 3
    assert 0.7 < size(output) / size(toy_target) < 1.05
    assert_same_weights(output, toy_target)
    assert load_tokenizer(output).has_chat_template
    written = b"".join(path.read_bytes() for path in output.rglob("*") if path.is_file())
    assert bytes(tmp_path) not in written


def test_a_killed_conversion_leaves_nothing_that_loads(toy_target, tmp_path):
    output = tmp_path / "out"
    process = commands.start("-c", KILLED, "--hf-path", toy_target, "--output", output)
    assert commands.finish(process).returncode == -signal.SIGKILL
    assert not output.exists()
    [leftover] = (path.parent for path in tmp_path.rglob("config.json"))
    assert len(list((leftover / "weights").iterdir())) == 2
    with pytest.raises(UserError, match="has no weights"):
        load(leftover)

    assert_same_weights(run(toy_target, output), toy_target)
    assert list(tmp_path.iterdir()) == [output]
    assert len(list((output / "weights").iterdir())) == 1


def test_nothing_is_overwritten_unasked(toy_target, toy_drafter, tmp_path):
    output = run(toy_drafter, tmp_path / "out")
    with pytest.raises(UserError, match="--overwrite"):
        run(toy_target, output)
    with pytest.raises(UserError, match="would replace the source"):
        run(output, output, "--overwrite")
    with pytest.raises(UserError, match="is not a kdtree-jax checkpoint"):
        run(toy_target, tmp_path, "--overwrite")
    assert json.loads((output / "config.json").read_text()) == toy.DRAFTER
    assert_same_weights(run(toy_target, output, "--overwrite"), toy_target)


def test_a_failed_overwrite_keeps_the_old_checkpoint(toy_target, tmp_path):
    def full_disk():
        yield "a", np.ones(3)
        raise OSError("No space left on device")

    output = run(toy_target, tmp_path / "out")
    with pytest.raises(OSError, match="No space"):
        orbax.save(output, toy_target, full_disk(), overwrite=True)
    assert list(tmp_path.iterdir()) == [output]
    assert_same_weights(output, toy_target)


def test_two_writers_do_not_share_a_folder(toy_target, tmp_path):
    with (
        new_folder(tmp_path / "out", overwrite=False, marker="x"),
        pytest.raises(UserError, match="another process is writing"),
    ):
        run(toy_target, tmp_path / "out")


def newer_version(folder):
    manifest = folder / "kdtree_jax.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))


def truncated_data(folder):
    largest = max(folder.glob("weights/**/d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (newer_version, "format_version is 2, but this release reads 1"),
        (truncated_data, "cannot read .*part-00000"),
        (lambda f: (f / "weights/part-00000").rename(f / "moved"), "part-00000 is missing"),
        (lambda f: toy.write_config(f, toy.TARGET | {"v_head_dim": 16}), "config.json implies"),
        (
            lambda f: toy.write_config(f, toy.TARGET | {"num_hidden_layers": 4}),
            "layers.3.* is missing",
        ),
    ],
)
def test_a_bad_converted_checkpoint_is_named(damage, message, toy_target, tmp_path):
    damage(run(toy_target, tmp_path / "out"))
    with pytest.raises(UserError, match=message):
        load(tmp_path / "out")


def failure_of(*arguments, **options):
    """The exit status, and all that stderr shows besides the progress bar."""
    result = commands.finish(commands.start(*arguments, **options))
    lines = result.stderr.splitlines()
    return result.returncode, [line for line in lines if line and "%|" not in line]


def test_a_failed_read_among_many_gets_one_line(tmp_path):
    damaged = shutil.copytree(commands.ROOT / "checkpoints/target", tmp_path / "damaged")
    truncated_data(damaged)
    env = {"JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path)}
    status, [line] = failure_of("-m", "kdtree_jax.generate", "--model", damaged, "-p", "a", env=env)
    assert (tmp_path / "kdtree-jax").is_dir()  # a real command keeps its programs
    assert status == 2 and line.startswith(f"error: cannot read {damaged}")


def test_a_failed_write_among_many_gets_one_line_and_leaves_nothing(tmp_path):
    flags = "--hf-path", "demo", "--output", tmp_path / "out"
    status, [line] = failure_of("-c", CRAMPED, *flags)
    assert status == 1 and line.startswith("error: cannot write") and "File too large" in line
    assert not any(tmp_path.iterdir())
