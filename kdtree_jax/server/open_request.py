"""A POST request between its first byte and the end of its reply."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kdtree_jax.client.async_submission import AsyncSubmission
from kdtree_jax.server.errors import HttpError
from kdtree_jax.server.request_log import Record


class OpenRequest:
    """Any part of the server may end it with an error, whatever it is waiting for."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.ids = [record.id]  # by any of which an admin may abort it
        self.is_uploaded = False
        self.submission: AsyncSubmission | None = None
        self._interrupt: asyncio.Timeout | None = None
        self._error: HttpError | None = None

    @property
    def places(self) -> int:
        """In the queue: one while it is prepared, and then one for each unfinished output."""
        return int(self.is_uploaded) if self.submission is None else len(self.submission.unfinished)

    def end(self, error: HttpError) -> None:
        """Makes the `running` block raise `error`. The first call counts."""
        if self._interrupt is not None and self._error is None:
            self._error = error
            self._interrupt.reschedule(0)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as self._interrupt:
                yield
        except TimeoutError as timeout:
            raise self._error or timeout from None
        finally:
            # A raised error refers to the body and the reply, which may be large.
            self._interrupt = self._error = None
