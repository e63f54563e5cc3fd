"""Only a GPU keeps program files, but nothing in them needs one."""

from dataclasses import replace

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
from kdtree_jax.runner import compiler, program_files, programs, steps
from kdtree_jax.runner.buckets import Batch, Buckets, Mode
from kdtree_jax.runner.model_runner import ModelRunner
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
    runner.compile([steps.PrefillStep(1)])
    runner.prefill([Tile(*direct.seated(runner, [Request([5, 6, 7], SamplingParams())]), 0)])
    assert before.target[0].is_deleted()
    return np.asarray(runner.state.caches.target[-1]).tolist()


def test_a_kept_program_is_not_traced_and_a_damaged_one_is_replaced(
    load_on, toy_target, folder, monkeypatch
):
    weights = load_on(2, toy_target)
    expected = prefilled(weights)
    for file in folder.iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    with pytest.warns(UserWarning, match="unreadable"):
        assert prefilled(weights) == expected
    monkeypatch.delattr(steps, "prefill_tiles")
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
    assert len(set(names) - {None}) == 6


def test_another_process_finds_the_same_name(weights, toy_target, toy_drafter):
    script = """
import sys, jax, kdtree_jax
from kdtree_jax.runner.program_files import path_for
weights = kdtree_jax.load(*sys.argv[1:], tensor_parallel_size=1, dtype="float32")
print(path_for((jax.tree.structure(weights),), weights.mesh))
"""
    assert str(name_of(weights)) in commands.python("-c", script, toy_target, toy_drafter).stdout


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
    devices, rows, budget, concurrent, load_on, toy_target, monkeypatch
):
    """Concurrent kernels cannot share buffers, which the memory plan counts on."""
    monkeypatch.setattr(Weights, "on_gpu", True)
    monkeypatch.setattr(programs, "start_compiling", lambda *_, gpu, **__: gpu.for_xla())
    step = steps.DecodeStep(Batch(rows, Mode.GREEDY), TreeShape(budget, 1, 8), 1, with_trees=False)
    compiling = programs.Programs(load_on(devices, toy_target), capture_collectives=False)
    options = compiling.start(step, state=(), inputs=np.zeros(1, np.int32))
    assert ("CONCURRENT" in options.values()) == concurrent
