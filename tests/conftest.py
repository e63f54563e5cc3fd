import gc
import os
import sys
import tempfile
from contextlib import nullcontext
from functools import cache
from pathlib import Path

# Both must be set before JAX starts. Subprocesses inherit them.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Workers and subprocesses share what one run compiles, which is most of its time.
SCRATCH = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{SCRATCH.name}/programs")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
gc.set_threshold(50_000)  # with Python's default, collecting takes a fifth of tracing's time
if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):  # or each would spend 10 s importing JAX
    os.environ["PYTHONPYCACHEPREFIX"] = f"{SCRATCH.name}/bytecode"
    sys.pycache_prefix, sys.dont_write_bytecode = os.environ["PYTHONPYCACHEPREFIX"], False

import jax
import pytest

from kdtree_jax import load
from kdtree_jax.runner import compiler
from pallas_kernels import backends
from tests.support import on_a_gpu, toy

# These run long, or compare the optimised models with the reference.
OPTIMISED = {"pretrained", "reference", "demo", "host_memory", "train", "docs"}

# These keep a GPU's own pass sizes, budgets and warnings.
GPU_AS_IT_IS = {"demo", "docs", "released", "pretrained", "gpu_benchmarks", "fallback_warning"}

# The quick tier: a path through every package, in under three minutes.
QUICK = {
    "test_architecture.py",
    "text",
    "ref",
    "kernels/test_accept.py",
    "kernels/test_signatures.py",
    "layers/test_layers.py",
    "loading/test_checkpoints.py",
    "loading/test_configs.py",
    "engine/test_llm.py",
    "engine/test_sampling.py",
    "engine/test_scheduler.py",
    "engine/test_streaming.py",
    "commands/test_batch_files.py",
    "commands/test_prompt_formats.py",
    "server/test_chat.py",
}

# Every compiled CPU kernel takes memory maps, and XLA crashes at Linux's limit of 65,530.
MAPS = Path("/proc/self/maps")
MAX_MAPS = 35_000


def subject_of(item):
    return item.path.stem.removeprefix("test_")


def pytest_unconfigure():
    SCRATCH.cleanup()


def pytest_report_header():
    return f"jax {jax.__version__} on {jax.devices()[0].device_kind}"


def pytest_itemcollected(item):
    file = item.path.relative_to(Path(__file__).parent)
    if QUICK & {file.as_posix(), file.parts[0]}:
        item.add_marker("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    as_it_is = jax.default_backend() == "cpu" or subject_of(item) in GPU_AS_IT_IS
    with nullcontext() if as_it_is else on_a_gpu.as_on_a_cpu():
        return (yield)


def pytest_runtest_logfinish():
    """This comes after a test's fixtures have undone their patches."""
    if MAPS.exists() and MAPS.read_bytes().count(b"\n") > MAX_MAPS:
        compiler._start.cache_clear()
        jax.clear_caches()
        gc.collect()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (backends.gpu_generation() or 0) < backends.HOPPER:
        pytest.skip("needs a Hopper GPU or later")
    # Most programs here are tiny, and a CPU compiles them in half the time unoptimised.
    twin = item.path.parent.name == "kernels" and "mosaic" not in item.name
    optimised = twin or subject_of(item) in OPTIMISED
    unoptimised = not optimised and jax.default_backend() == "cpu"
    jax.config.update("jax_disable_most_optimizations", unoptimised)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(unoptimised)


@pytest.fixture
def pretend_hopper(monkeypatch):
    """Lets a CPU trace the Mosaic kernels, to lower or to interpret them."""
    monkeypatch.setattr(backends, "gpu_generation", lambda: backends.HOPPER)


@pytest.fixture
def set_x64():
    """Switches x64 as a user would. The context manager does not reach interpreter threads."""
    yield lambda on: jax.config.update("jax_enable_x64", on)
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(scope="session")
def toy_target(tmp_path_factory):
    folder = toy.write_like_kimi(
        tmp_path_factory.mktemp("target"), toy.TARGET, toy.target_tensors()
    )
    return toy.write_tokenizer(folder)


@pytest.fixture(scope="session")
def toy_drafter(tmp_path_factory):
    return toy.write_checkpoint(
        tmp_path_factory.mktemp("drafter"), toy.DRAFTER, toy.drafter_tensors()
    )


@pytest.fixture(scope="session")
def load_on():
    """`load` in float32 on some number of devices. Skips the test where there are too few."""

    @cache
    def load_on(shards, *models, dtype="float32", **options):
        if shards > jax.device_count():
            pytest.skip(f"needs {shards} devices")
        return load(*models, tensor_parallel_size=shards, dtype=dtype, **options)

    return load_on


@pytest.fixture(scope="session")
def weights(load_on, toy_target, toy_drafter):
    return load_on(1, toy_target, toy_drafter)


@pytest.fixture(scope="session")
def kimi_files():
    """Moonshot's config.json, tokenizer_config.json and tiktoken.model, which we do not ship."""
    if not (folder := os.environ.get("KDTREE_KIMI_FILES")):
        pytest.skip("set KDTREE_KIMI_FILES to a folder with Kimi K2.6's config and tokenizer files")
    return Path(folder)
