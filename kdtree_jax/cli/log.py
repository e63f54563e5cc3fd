"""The server's log, on stderr."""

import logging
import os
import threading
import time
from contextlib import suppress
from queue import Full, Queue

_MOST_UNWRITTEN_LINES = 10_000
_FLUSH_SECONDS = 1


class BackgroundHandler(logging.Handler):
    """Writes from a thread of its own, so that a pipe which nobody reads stops no request.

    Once too many lines wait, it drops new ones, and later says how many.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._descriptor = descriptor
        self._lines = Queue[str](_MOST_UNWRITTEN_LINES)
        self._dropped = 0
        threading.Thread(target=self._write, name="kdtree-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        gap = f"{self._dropped:,} lines were dropped: the log is not read\n" * bool(self._dropped)
        try:
            self._lines.put_nowait(f"{gap}{self.format(record)}\n")
            self._dropped = 0
        except Full:
            self._dropped += 1

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _write(self) -> None:
        while True:
            data = self._lines.get().encode(errors="backslashreplace")
            # Not `sys.stderr`: Python cannot exit while a blocked thread holds that one's lock.
            with suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]
            self._lines.task_done()


def flush() -> None:
    """For an exit that is not orderly, and before output that must come after the log's."""
    for handler in logging.getLogger("kdtree_jax.server").handlers:
        handler.flush()
