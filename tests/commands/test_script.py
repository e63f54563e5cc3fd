"""The `kdtree-jax` script, and the cache of compiled programs that every command turns on."""

import sys

import pytest

from kdtree_jax import __main__ as script
from kdtree_jax import __version__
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


def test_jaxs_own_cache_has_a_limit_and_a_damaged_entry_costs_only_a_compile(tmp_path):
    env = {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_COMPILATION_CACHE_DIR": "",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert commands.python("-c", DOUBLE, env=env).stdout == f"{4 * 2**30}\n"
    cut, emptied, _ = (tmp_path / "kdtree-jax").glob("jit_double-*-cache")
    cut.write_bytes(cut.read_bytes()[:100])
    emptied.write_bytes(b"")
    assert "warning: Error reading" in commands.python("-c", DOUBLE, env=env).stderr
