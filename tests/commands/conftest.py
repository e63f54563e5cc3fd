import io
import sys
import warnings

import pytest

from kdtree_jax import generate
from kdtree_jax.cli import command


@pytest.fixture
def run(monkeypatch, capfd):
    """Runs a command as `python -m` does, in this process. Gives status, stdout and stderr."""

    def run(*arguments, stdin=b"", main=generate.main):
        monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.75")
        monkeypatch.setattr(sys, "argv", ["command", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as exit_info, warnings.catch_warnings():
            command.run(main)
        return exit_info.value.code, *capfd.readouterr()

    return run
