"""The main script of a worker process. It answers one job a line, in JSON.

Its arguments are the parent's `sys.path`. A signal ends it when a job passes a limit, which works
even while llguidance's native code runs. It also ends as soon as its input does.
"""

import json
import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import ModuleType

_THREAD_STACK_IF_UNLIMITED = 2 * 2**20  # glibc's choice


def main() -> None:
    sys.path[:] = sys.argv[1:]
    _skip_package_imports()
    _limit_this_process()
    for line in sys.stdin.buffer:
        threading.Thread(target=_answer, args=[line]).start()
    os._exit(0)  # the parent has gone, so a running job is of no use


def _skip_package_imports() -> None:
    """These two packages' `__init__.py` would import JAX and the tokenizers."""
    text = Path(__file__).parents[1]
    for name, folder in ("kdtree_jax", text.parent), ("kdtree_jax.text", text):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]


def _limit_this_process() -> None:
    from kdtree_jax.text.grammar.limits import WORKER_BYTES

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(FileNotFoundError, ValueError):  # it is not Linux, or the limit is lower already
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + WORKER_BYTES, in_use + WORKER_BYTES))
    timers = signal.SIGPROF, signal.SIGALRM
    for timer in timers:
        signal.signal(timer, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, timers)
    # What compiles on half the usual stack cannot overflow that of the parent's threads.
    usual, _ = resource.getrlimit(resource.RLIMIT_STACK)
    usual = _THREAD_STACK_IF_UNLIMITED if usual == resource.RLIM_INFINITY else usual
    threading.stack_size(min(usual, 8 * 2**20) // 2)


def _answer(line: bytes) -> None:
    try:
        print(json.dumps(_reply(line)), flush=True)
    except MemoryError:
        os.abort()  # as llguidance does
    except BaseException:
        os._exit(1)  # or the parent would wait for ever


def _reply(line: bytes) -> dict[str, object]:
    cpu_seconds, deadline, job = json.loads(line)
    signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-3))

    from kdtree_jax.errors import UserError
    from kdtree_jax.text.grammar.job import Job, write

    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        return {"written": write(Job(*job))}
    except UserError as error:
        return {"refusal": str(error)}
    except MemoryError:
        raise
    except Exception as error:
        return {"failure": repr(error)}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    main()
