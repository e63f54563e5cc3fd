"""Only a GPU keeps program files, but nothing in them needs one."""

import os
import pickle
import zlib
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from kdtree_jax import SamplingParams
from kdtree_jax.benchmarks.common import direct
from kdtree_jax.benchmarks.common.stand_ins import with_stand_ins
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.decode.weights import Weights
from kdtree_jax.engine.request import Request
from kdtree_jax.layers.moe import Router
from kdtree_jax.runner import compiler, program_files, programs, prompt_steps
from kdtree_jax.runner.buckets import Buckets, RoundSize
from kdtree_jax.runner.model_runner import ModelRunner
from kdtree_jax.runner.round_steps import VerifyStep
from kdtree_jax.scheduler.plan import Tile
from tests.support import commands


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(Weights, "on_gpu", True)
    monkeypatch.setattr(compiler, "_start", compiler._start.__wrapped__)  # as in a new process
    name = program_files.path_for
    monkeypatch.setattr(program_files, "path_for", lambda *request: tmp_path / name(*request).name)
    # A CPU cannot save a program again that came from JAX's own cache.
    setting = "jax_persistent_cache_min_compile_time_secs"
    before = jax.config.values[setting]
    jax.config.update(setting, 1e9)
    yield tmp_path
    jax.config.update(setting, before)


def prefilled(weights):
    runner = ModelRunner(weights, Buckets((), (1,), 1), pages=1, max_model_len=64)
    before = runner.state.caches
    runner.compile([prompt_steps.PrefillStep(1)])
    runner.prefill([Tile(*direct.seated(runner, [Request([5, 6, 7], SamplingParams())]), 0)])
    assert before.target[0].is_deleted()
    return np.asarray(runner.state.caches.target[-1]).tolist()


def test_a_kept_program_is_not_traced_and_one_that_fails_to_load_is_replaced(
    load_on, toy_target, folder, monkeypatch
):
    weights = load_on(2, toy_target)
    expected = prefilled(weights)
    [file] = folder.iterdir()
    _, *trees = pickle.loads(zlib.decompress(file.read_bytes()))
    refused_by_xla = zlib.compress(pickle.dumps((b"for another machine", *trees)))
    for contents in file.read_bytes()[:-1], refused_by_xla:
        file.write_bytes(contents)
        with pytest.warns(UserWarning, match="cannot be loaded .* so it is compiled again"):
            assert prefilled(weights) == expected
    monkeypatch.delattr(prompt_steps, "prefill_tiles")
    assert prefilled(weights) == expected


def name_of(weights):
    return program_files.path_for((jax.tree.structure(weights),), weights.mesh)


def test_whatever_shapes_a_program_is_in_its_name(weights, monkeypatch):
    names = [name_of(weights), name_of(weights.without_drafter())]
    other = with_stand_ins(weights, {})
    attention = other.target.layers[1].self_attn
    rope = replace(attention.config.rope, amplitude=1.0000001)
    attention.config = replace(attention.config, rope=rope)
    names.append(name_of(other))
    with jax.default_matmul_precision("highest"):
        names.append(name_of(weights))
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops")
    names.append(name_of(weights))
    monkeypatch.setattr(program_files, "_SOURCE", "edited")
    names.append(name_of(weights))
    other_links = SimpleNamespace(fingerprint=lambda: 1)
    monkeypatch.setattr(program_files.xla_client, "get_topology_for_devices", lambda _: other_links)
    names.append(name_of(weights))
    assert len(set(names) - {None}) == 7


def test_another_process_finds_the_same_name(weights, toy_target, toy_drafter):
    script = """
import sys, jax, kdtree_jax
from kdtree_jax.runner.program_files import path_for
weights = kdtree_jax.load(*sys.argv[1:], tensor_parallel_size=1, dtype="float32")
print(path_for((jax.tree.structure(weights),), weights.mesh))
"""
    theirs = commands.python("-c", script, toy_target, toy_drafter, devices=jax.device_count())
    assert str(name_of(weights)) in theirs.stdout


def test_an_editors_broken_link_is_no_source_file(tmp_path, monkeypatch):
    monkeypatch.setattr(program_files.pallas_kernels, "__file__", str(tmp_path / "__init__.py"))
    before = program_files._source_digest()
    (tmp_path / ".#lanes.py").symlink_to("nowhere")
    assert program_files._source_digest() == before
    (tmp_path / "lanes.py").write_text("edited")
    assert program_files._source_digest() != before


def test_a_users_own_module_is_never_kept(weights):
    class Theirs(Router):
        pass

    assert name_of(with_stand_ins(weights, {Router: Theirs})) is None


@pytest.mark.parametrize(
    ("devices", "rows", "budget", "concurrent"),
    [(1, 1, 7, True), (1, 8, 7, True), (1, 16, 7, False), (1, 1, 0, False), (2, 1, 7, False)],
)
def test_only_a_small_round_on_one_gpu_is_concurrent(
    devices, rows, budget, concurrent, load_on, toy_target
):
    """Concurrent kernels cannot share buffers, which the memory plan counts on."""
    weights = load_on(devices, toy_target)
    compiling = programs.Programs(weights, Buckets((), (1,), 1), capture_collectives=False)
    options = compiling._gpu_options(VerifyStep(RoundSize(rows, TreeShape(budget, 1, 8))))
    assert ("CONCURRENT" in options.for_xla().values()) == concurrent


def test_the_least_recently_used_files_go_at_the_limit(weights, tmp_path, monkeypatch):
    serializer = program_files.serialize_executable
    monkeypatch.setattr(serializer, "serialize", lambda program: (program, None, None))
    monkeypatch.setattr(serializer, "deserialize_and_load", lambda program, *_: program)
    monkeypatch.setattr(program_files, "size_limit", lambda: 2500)
    used, stale, newest = (tmp_path / (digit * 64) for digit in "123")
    for age, path in enumerate((used, stale)):
        program_files.write(path, os.urandom(1000))
        os.utime(path, (age, age))
    (tmp_path / "notes.txt").write_bytes(bytes(5000))
    assert len(program_files.load(used, weights.mesh)) == 1000
    program_files.write(newest, os.urandom(1000))
    assert set(tmp_path.iterdir()) == {used, newest, tmp_path / "notes.txt"}
