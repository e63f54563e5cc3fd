"""Settings of the whole process. A command makes them; the library never does."""

import gc
import math
import os
import tempfile
import warnings
from pathlib import Path

import jax

from kdtree_jax.engine.engine import Engine
from kdtree_jax.loading.device_memory import raise_memory_fraction
from kdtree_jax.runner.program_files import size_limit

# Tracing makes millions of objects. With Python's default, collecting takes a fifth of its time.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def configure() -> None:
    """Call this before JAX starts. A user's own environment variables stand."""
    raise_memory_fraction()
    # XLA then launches kernels from a thread of its own, while Python prepares the next round.
    os.environ.setdefault("PJRT_GPU_ENABLE_ASYNC_DISPATCH", "1")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    _keep_compiled_programs()


def add_xla_flag(flag: str) -> None:
    """Call this before anything touches a device."""
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}"


def tune_alone() -> None:
    """By default XLA shares out the tuning of a program, and waits for the other processes to
    compile it too. One that finds the program in its own cache never does."""
    add_xla_flag("--xla_gpu_shard_autotuning=false")


def warm_up(engine: Engine) -> None:
    """Compiles all that a server can need, in a process that will run nothing else."""
    if engine.loop.runner.weights.on_gpu:
        # The engine keeps its own copy of a GPU's programs. JAX's would be a second one, and
        # saving each of Kimi's holds up all Python threads for a second.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)
    engine.warm_up()
    gc.freeze()  # or a full collection would walk all that compiling left, and pause every stream


def _keep_compiled_programs() -> None:
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kdtree-jax"
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:  # the latter if there is no home folder
        problem = f"compiled programs are not kept ({error}); set JAX_COMPILATION_CACHE_DIR"
        warnings.warn(problem, stacklevel=1)
    else:
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", size_limit())
