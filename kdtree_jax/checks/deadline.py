"""Waits for work on a device that may never end."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from kdtree_jax.errors import HangError

# Generous, since NCCL can take tens of seconds to connect and a false alarm stops a good machine.
DEADLINE_SECONDS = 120.0


def within[T](seconds: float, work: Callable[[], T]) -> T:
    """A device cannot be interrupted, so after a `HangError` its thread is left behind."""
    result = Future[T]()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="kdtree-check", daemon=True).start()
    if not wait([result], seconds).done:
        raise HangError(f"did not finish in {seconds:g} s")
    return result.result()
