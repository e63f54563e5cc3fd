"""The `kdtree-jax` script, and the cache of compiled programs that every command turns on."""

import os
import sys

import jax
import pytest

from kdtree_jax import __main__ as script
from kdtree_jax import __version__
from kdtree_jax.runner import program_files
from tests.support import commands


@pytest.fixture
def run_script(monkeypatch, capsys):
    def run_script(*arguments):
        monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.75")
        monkeypatch.setattr(sys, "argv", ["/bin/kdtree-jax", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            script.main()
        return exit_info.value.code, *capsys.readouterr()

    return run_script


def test_every_command_is_a_subcommand():
    modules = (commands.ROOT / "kdtree_jax").glob("[a-z]*.py")
    runnable = {path.stem for path in modules if '__name__ == "__main__"' in path.read_text()}
    assert runnable == set(script.COMMANDS)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_script_has_help_a_version_and_one_line_errors(run_script):
    assert run_script("--version") == (0, f"kdtree-jax {__version__}\n", "")
    assert run_script("generate", "--version")[1] == f"kdtree-jax {__version__}\n"
    assert run_script("bench", "round", "--help")[1].startswith("usage: kdtree-jax bench round ")
    assert all(name in run_script("--help")[1] for name in script.COMMANDS)
    for arguments in [(), ("generat",), ("--model", "demo", "generate")]:
        status, out, err = run_script(*arguments)
        assert (status, out, err.count("\n")) == (2, "", 1)


DOUBLE = """
import jax, numpy as np
from kdtree_jax.cli import command
def double(x): return 2 * x
def main():
    print(jax.config.jax_compilation_cache_max_size)
    for size in (1, 2, 3):
        jax.jit(double)(np.ones(size))
command.run(main)
"""


def test_jaxs_own_cache_has_a_limit_and_heals(tmp_path):
    env = {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_COMPILATION_CACHE_DIR": "",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert commands.python("-c", DOUBLE, env=env).stdout == f"{4 * 2**30}\n"
    cut, emptied, whole = (tmp_path / "kdtree-jax").glob("jit_double-*-cache")
    written = whole.stat().st_mtime_ns
    cut.write_bytes(cut.read_bytes()[:100])
    emptied.write_bytes(b"")
    assert "was damaged, so it is compiled again" in commands.python("-c", DOUBLE, env=env).stderr
    assert min(cut.stat().st_size, emptied.stat().st_size) > 100
    assert whole.stat().st_mtime_ns == written
    assert "warning" not in commands.python("-c", DOUBLE, env=env).stderr


def test_the_least_recently_used_program_files_go_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(program_files.serialize_executable, "serialize", lambda program: program)
    used, stale, newest = (tmp_path / (digit * 64) for digit in "123")
    for age, path in enumerate((used, stale)):
        program_files.write(path, os.urandom(1000))
        os.utime(path, (age, age))
    (tmp_path / "notes.txt").write_bytes(bytes(5000))
    assert program_files.read(used)
    jax.config.update("jax_compilation_cache_max_size", 2500)
    try:
        program_files.write(newest, os.urandom(1000))
    finally:
        jax.config.update("jax_compilation_cache_max_size", -1)
    assert set(tmp_path.iterdir()) == {used, newest, tmp_path / "notes.txt"}
