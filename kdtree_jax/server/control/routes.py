"""The control routes. They exist only on a server with an admin key, and take no other key."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from kdtree_jax.errors import MixedModelError, UserError
from kdtree_jax.fields import parse_json
from kdtree_jax.server.auth import Keys
from kdtree_jax.server.control import calls
from kdtree_jax.server.errors import HttpError, as_http_error
from kdtree_jax.server.json_responses import json_response
from kdtree_jax.server.open_request import OpenRequest
from kdtree_jax.server.request_log import record_of
from kdtree_jax.server.service import Service

_GET, _POST = ["GET"], ["POST"]
_ROUTES: dict[str, tuple[list[str], type[calls.Call]]] = {
    "/pause": (_POST, calls.Pause),
    "/pause_generation": (_POST, calls.PauseGeneration),
    "/resume": (_POST, calls.Resume),
    "/continue_generation": (_POST, calls.ContinueGeneration),
    "/is_paused": (_GET, calls.IsPaused),
    "/update_weights_from_disk": (_POST, calls.UpdateWeightsFromDisk),
    "/weight_info": (_GET, calls.WeightInfo),
    "/reset_prefix_cache": (_POST, calls.ResetPrefixCache),
    "/flush_cache": (_GET + _POST, calls.ResetPrefixCache),
    "/abort_request": (_POST, calls.AbortRequest),
    "/abort_requests": (_POST, calls.AbortRequests),
}


def control_routes(service: Service) -> list[Route]:
    if (key := service.options.admin_key) is None:
        return []
    return [
        Route(path, _ControlEndpoint(service, call, Keys([key])), methods=methods)
        for path, (methods, call) in _ROUTES.items()
    ]


class _ControlEndpoint:
    """It takes no place in the queue, and works on a server that is unhealthy or drains."""

    def __init__(self, service: Service, body_type: type[calls.Call], admin: Keys) -> None:
        self.body_type = body_type
        self._service = service
        self._admin = admin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if not self._admin.admit(scope):
                raise HttpError(401, "the admin key is missing or wrong", "invalid_api_key")
            async with self._service.track(record_of(scope)) as request:
                call = await self._read(request, Request(scope, receive))
                response = json_response(await call.run(self._service))
        except Exception as failure:
            response = self._failure(scope, failure)
        await response(scope, receive, send)

    async def _read(self, request: OpenRequest, http: Request) -> calls.Call:
        data = await self._service.uploads.read(request, http.stream())
        body = parse_json(bytes(data), "the body") if data.strip() else {}
        if not isinstance(body, dict):
            raise UserError("the body must be a JSON object")
        if twice := sorted(body.keys() & http.query_params.keys()):
            raise UserError(f"{twice[0]} is in both the query and the body; give it once")
        return self.body_type.read(body | dict(http.query_params), strict=False)

    def _failure(self, scope: Scope, failure: Exception) -> Response:
        """In the shape of our other errors, and in SGLang's."""
        if isinstance(failure, MixedModelError):  # not a 503, which a trainer would only retry
            error = HttpError(409, str(failure), "mixed_model")
        else:
            error = as_http_error(failure)
        record_of(scope).fail(error)
        refusal = self._service.client.status().refusal
        if refusal is not None and error.status not in (401, 409):
            error.message += f"; {refusal}"  # so that the trainer knows what the failure left
        shapes = error.as_openai() | {"success": False, "message": error.message}
        return json_response(shapes, error.status)
