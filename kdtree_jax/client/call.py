"""A caller's line to the engine."""

import hashlib
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from dataclasses import asdict
from typing import Any

from kdtree_jax.engine.commands import Abort, Submit, Submitted
from kdtree_jax.engine.engine import PATIENCE_SECONDS, Engine
from kdtree_jax.engine.inbox import Deliver, Outbox
from kdtree_jax.engine.request import Request


class Call:
    """One caller's requests, which get a fair share of the slots together.

    They are numbered from 0 in the order of submission.
    """

    def __init__(
        self,
        engine: Engine,
        deliver: Deliver,
        *,
        on_every_host: bool = True,
        tenant: str | None = None,
    ) -> None:
        """Without `on_every_host`, process 0 makes the call alone, and the others only `join`.

        Calls of different tenants share no cached pages, whatever their `cache_salt`.
        """
        self._tenant = tenant
        self._engine = engine
        self._outbox = Outbox(deliver)
        self._on_every_host = on_every_host
        self._caller: int | None = None
        self._submitted = 0

    def submit(self, requests: Sequence[Request]) -> None:
        """Each is one sample, as `Request.samples` gives them."""

        def describe() -> Any:
            return [
                (each.prompt_ids, asdict(each.params), each.grammar, each.images)
                for each in requests
            ]

        def command(caller: int) -> Submit:
            self._caller = caller
            return Submit(caller, self._submitted, list(self._settled(requests)))

        what = "prompts or settings" if self._on_every_host else None
        self._engine.send(self._caller, self._outbox, what, describe, command)
        self._submitted += len(requests)

    def abort(self, index: int) -> None:
        if self._caller is not None and self._engine.hosts.leads:
            self._engine.inbox.put(Abort(self._caller, index))

    def close(self, *, settle: bool = True) -> None:
        """Aborts what is unfinished. A finaliser may call it.

        With `settle`, several hosts wait until the call's last step has run, since the caller's
        own collectives must not come between the engine's on one host and after them on another.
        """
        engine = self._engine
        if self._caller is None:
            return
        if engine.hosts.leads:
            engine.inbox.put(Abort(self._caller, None))
        if settle and self._on_every_host and engine.hosts.job and not engine.in_engine_thread:
            wait([self._outbox.done], PATIENCE_SECONDS)

    def _settled(self, requests: Sequence[Request]) -> Iterator[Submitted]:
        """Draws missing seeds, and gives each request the salt that its pages are shared under."""
        for index, request in enumerate(requests, self._submitted):
            params = request.params
            if params.seed is None and params.temperature > 0:
                params = params.unchecked_copy(seed=secrets.randbits(64))
            if not self._engine.prefix_caching:  # only a prompt's samples share pages
                prompt = f"{self._caller}/{index - request.sample}"
                params = params.unchecked_copy(cache_salt=prompt)
            elif self._tenant is not None:
                both = ascii((self._tenant, params.cache_salt)).encode()
                params = params.unchecked_copy(cache_salt=hashlib.sha256(both).hexdigest())
            yield request.prompt_ids, params, request.grammar, request.images
