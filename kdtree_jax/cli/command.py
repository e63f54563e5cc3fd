"""Runs a command so that a user's mistake gets one line, exit status 2 and no traceback."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import jax

from kdtree_jax.cli import program_cache
from kdtree_jax.engine.engine import NonFiniteLogitsError
from kdtree_jax.errors import UserError
from kdtree_jax.loading.device_memory import raise_memory_fraction
from kdtree_jax.version import __version__
from pallas_kernels.backends import BackendError

SCRIPT = "kdtree-jax"


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, **options: Any) -> None:
        if Path(sys.argv[0]).name == SCRIPT:
            prog = prog.replace("python -m kdtree_jax.", f"{SCRIPT} ")
        # An abbreviation would stop working as soon as another flag shared its prefix.
        super().__init__(prog, **options, allow_abbrev=False)
        self.add_argument("--version", action="version", version=f"{SCRIPT} {__version__}")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def run(main: Callable[[], None]) -> NoReturn:
    raise_memory_fraction()
    warnings.showwarning = _show_warning
    program_cache.turn_on()
    try:
        main()
        sys.stdout.flush()
    except BrokenPipeError:
        _discard_output()
        sys.exit(141)
    except KeyboardInterrupt:
        _fail("interrupted", 130)
    except (UserError, BackendError) as error:
        _fail(error, 2)
    except (NonFiniteLogitsError, OSError) as error:
        _discard_output()
        _fail(error, 1)
    sys.exit(0)


def reserve_stdout() -> None:
    """Sends what native code prints, such as Gloo's and NCCL's greetings, to stderr."""
    descriptor = sys.stdout.fileno()
    sys.stdout = os.fdopen(os.dup(descriptor), "w", encoding=sys.stdout.encoding)
    os.dup2(sys.stderr.fileno(), descriptor)


def say(text: str, end: str = "\n") -> None:
    """Prints a result on process 0's stdout."""
    if jax.process_index() == 0:
        print(text, end=end, flush=True)


def note(text: str, end: str = "\n") -> None:
    """Prints progress or statistics on process 0's stderr."""
    if not jax.distributed.is_initialized() or jax.process_index() == 0:
        print(text, end=end, file=sys.stderr, flush=True)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if removed := program_cache.remove_damaged(str(message)):
        message = f"{removed[0]} was damaged, so it is compiled again"
    note(f"warning: {message}")


def _fail(problem: object, status: int) -> NoReturn:
    print("error:", " ".join(str(problem).splitlines()), file=sys.stderr)
    sys.exit(status)


def _discard_output() -> None:
    """Python would otherwise report the same failure again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
