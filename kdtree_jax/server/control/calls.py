"""What each control route takes, does and answers, in vLLM's and SGLang's forms."""

import asyncio
from abc import abstractmethod
from collections.abc import Collection
from concurrent.futures import Future
from typing import Literal

from kdtree_jax.engine.engine import RESET_PREFIX_CACHE
from kdtree_jax.errors import UserError
from kdtree_jax.server.api.body import Section
from kdtree_jax.server.api.reply import Json
from kdtree_jax.server.service import Service

_SGLANGS_MODES = {"retract": "keep", "in_place": "keep"}


class Call(Section):
    """Its fields come from the query or the body. Process 0 makes it for all hosts."""

    @abstractmethod
    async def run(self, service: Service) -> Json: ...


class Pause(Call):
    """Stops all generation. New requests wait for /resume."""

    mode: Literal["abort", "wait", "keep", "retract", "in_place"] | None = None
    wait_for_inflight_requests: bool = False  # vLLM's older way to say "wait"
    clear_cache: bool = False  # an update clears it in any case

    async def run(self, service: Service) -> Json:
        mode = self.mode or ("wait" if self.wait_for_inflight_requests else "abort")
        if self.wait_for_inflight_requests and mode != "wait":
            raise UserError(f"wait_for_inflight_requests contradicts the mode {mode}; give one")
        engine = service.client.engine
        await _done(engine.pause(_SGLANGS_MODES.get(mode, mode), on_every_host=False))
        if self.clear_cache:
            await ResetPrefixCache().run(service)
        return {"status": "paused"}


class PauseGeneration(Pause):
    """SGLang's name for /pause."""

    async def run(self, service: Service) -> Json:
        await super().run(service)
        return {"status": "ok", "message": "paused"}


class Resume(Call):
    """Ends a pause."""

    IGNORED = {"torch_empty_cache", "control_id"}

    async def run(self, service: Service) -> Json:
        await _done(service.client.engine.resume(on_every_host=False))
        return {"status": "resumed"}


class ContinueGeneration(Resume):
    """SGLang's name for /resume."""

    async def run(self, service: Service) -> Json:
        await super().run(service)
        return {"status": "ok", "message": "resumed"}


class IsPaused(Call):
    """Whether generation is paused."""

    async def run(self, service: Service) -> Json:
        return {"is_paused": service.client.status().is_paused}


class WeightInfo(Call):
    """The version of the weights that are loaded."""

    async def run(self, service: Service) -> Json:
        return {"weight_version": service.client.status().weight_version}


class UpdateWeightsFromDisk(Call):
    """Loads new weights, once the running requests have ended or are paused."""

    IGNORED = {"flush_cache", "torch_empty_cache", "recapture_cuda_graph", "token_step"}
    NEUTRAL = {"load_format": ["auto", "safetensors"], "is_async": [False]}

    model_path: str | None = None
    draft_model_path: str | None = None
    weight_version: str | None = None
    abort_all_requests: bool = False
    keep_pause: bool = False

    async def run(self, service: Service) -> Json:
        if self.model_path is None and self.draft_model_path is None:
            raise UserError("give model_path, draft_model_path or both")
        client = service.client
        sources = self.model_path, self.draft_model_path
        updates = client.weight_updates
        try:  # first, so that a wrong path costs no request
            update = await asyncio.to_thread(updates.open, *sources, self.weight_version)
        except OSError as error:  # a 500 would suggest that the model is damaged
            raise UserError(f"cannot read the new weights: {error}") from None
        if self.abort_all_requests:
            _abort(service, None)
        if self.keep_pause:
            await Pause(mode="wait").run(service)
        version = await _done(updates.apply(update, on_every_host=False))
        if isinstance(version, UserError):
            raise version
        status = client.status()
        return {
            "success": True,
            "message": "the weights are updated",
            "num_paused_requests": status.waiting if status.is_paused else 0,
            "weight_version": version,
        }


class ResetPrefixCache(Call):
    """Forgets every cached page, once the running requests have ended or are paused."""

    IGNORED = {"reset_running_requests", "reset_external", "timeout"}

    async def run(self, service: Service) -> Json:
        await _done(service.client.engine.run_named(RESET_PREFIX_CACHE, on_every_host=False))
        return {"success": True}


class AbortRequest(Call):
    """Ends the requests with this id, or all, with the tokens that they have."""

    rid: str = ""
    abort_all: bool = False

    async def run(self, service: Service) -> Json:
        if not (self.rid or self.abort_all):
            raise UserError("give rid, or set abort_all to true")
        return _abort(service, None if self.abort_all else {self.rid})


class AbortRequests(Call):
    """vLLM's form of /abort_request. Without ids, it ends all."""

    request_ids: list[str] = []

    async def run(self, service: Service) -> Json:
        return _abort(service, set(self.request_ids) or None)


def _abort(service: Service, ids: Collection[str] | None) -> Json:
    """None ends every request that the engine has."""
    count = 0
    for request in service.open:
        is_meant = ids is None or any(each in ids for each in request.ids)
        if is_meant and request.submission is not None and request.submission.unfinished:
            request.submission.cut_short()
            count += 1
    return {"status": "aborted", "aborted": count}


async def _done[T](future: Future[T]) -> T:
    """The engine sets the result whether or not anybody waits, so it must not be cancelled."""
    return await asyncio.shield(asyncio.wrap_future(future))
