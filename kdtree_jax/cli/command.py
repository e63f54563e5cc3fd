"""Runs a command so that a user's mistake gets one line, exit status 2 and no traceback."""

import argparse
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import jax
from tqdm import tqdm

from kdtree_jax.cli import hosts, process
from kdtree_jax.engine.delta import NonFiniteLogitsError
from kdtree_jax.errors import HangError, MachineError, UserError
from kdtree_jax.hosts.job import HostError, Job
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


def run(main: Callable[[], int | None]) -> NoReturn:
    """`main` may return an exit status."""
    warnings.showwarning = _show_warning
    process.configure()
    try:
        status = main()
        sys.stdout.flush()
        hosts.finish_together()
    except BrokenPipeError:
        _discard_output()
        _end_other_hosts("its output was closed", 141)
        sys.exit(141)
    except KeyboardInterrupt:
        _fail("interrupted", 130)
    except hosts.Terminated:
        _fail("terminated", 143)
    except (UserError, BackendError) as error:
        _fail(error, 2)
    except HangError as error:
        _fail(error, 1, os._exit)
    except MachineError as error:
        _fail(error, 1)
    except (NonFiniteLogitsError, HostError, OSError) as error:
        _discard_output()
        _fail(error, 1)
    except Exception as error:
        if Job.of_several_hosts() is not None:
            traceback.print_exc()
            _end_other_hosts(f"{type(error).__name__}: {error}", 1)
        raise
    sys.exit(status or 0)


def say(text: str, end: str = "\n") -> None:
    """Prints a result on process 0's stdout."""
    if jax.process_index() == 0:
        print(text, end=end, flush=True)


def note(text: str, end: str = "\n") -> None:
    """Prints progress or statistics on process 0's stderr."""
    if not jax.distributed.is_initialized() or jax.process_index() == 0:
        with tqdm.external_write_mode(sys.stderr):  # or it would share a line with a progress bar
            print(text, end=end, file=sys.stderr, flush=True)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    note(f"warning: {message}")


def _fail(problem: object, status: int, leave: Callable[[int], NoReturn] = sys.exit) -> NoReturn:
    line = " ".join(str(problem).splitlines())
    _end_other_hosts(line, status)
    print("error:", line, file=sys.stderr, flush=True)
    leave(status)


def _end_other_hosts(problem: str, status: int) -> None:
    """Returns only on a single host."""
    if (job := Job.of_several_hosts()) is not None:
        hosts.end_all(job, problem, status)


def _discard_output() -> None:
    """Python would otherwise report the same failure again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
