"""The routes."""

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from kdtree_jax.errors import UserError, quote
from kdtree_jax.server.api.body import Body
from kdtree_jax.server.api.chat import ChatBody
from kdtree_jax.server.api.completions import CompletionBody
from kdtree_jax.server.api.messages import CountTokensBody, MessagesBody
from kdtree_jax.server.api.render import RenderChatBody, RenderCompletionBody
from kdtree_jax.server.api.responses import ResponsesBody
from kdtree_jax.server.api.tokens import DetokenizeBody, TokenizeBody, tokenizer_info
from kdtree_jax.server.auth import HEALTH_PATHS, METRICS_PATHS, RequireKey
from kdtree_jax.server.control.routes import control_routes
from kdtree_jax.server.endpoint import Endpoint
from kdtree_jax.server.errors import HttpError, as_http_error
from kdtree_jax.server.json_responses import ANTHROPIC_PATH, error_response, json_response
from kdtree_jax.server.openapi import describe_routes
from kdtree_jax.server.service import Service
from kdtree_jax.version import __version__

POSTS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/chat/completions/render": RenderChatBody,
    "/v1/completions": CompletionBody,
    "/v1/completions/render": RenderCompletionBody,
    "/v1/responses": ResponsesBody,
    ANTHROPIC_PATH: MessagesBody,
    f"{ANTHROPIC_PATH}/count_tokens": CountTokensBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}


def make_app(service: Service) -> FastAPI:
    model = service.model
    app = FastAPI(
        openapi_url=None,
        exception_handlers=dict.fromkeys([HTTPException, HttpError, UserError], _explain),
        # It would hand the messages of errors, which may quote prompts, to any installed exporter.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    controls = control_routes(service)
    app.router.routes += controls
    if service.options.api_keys:
        # The control routes ask for a key of their own.
        open_paths = [*HEALTH_PATHS, *(route.path for route in controls)]
        open_paths += METRICS_PATHS if service.options.open_metrics else ()
        app.add_middleware(RequireKey, keys=service.options.api_keys, open_paths=open_paths)
    for path, body_type in POSTS.items():
        app.add_route(path, Endpoint(service, body_type), ["POST"])  # type: ignore[arg-type]

    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.api_route("/ping", methods=["GET", "POST"])
    async def health() -> Response:
        """200 if a new request would be served, and otherwise 503. It needs no key."""
        try:
            service.check()
        except HttpError as error:  # this route needs no key, so it gives no details
            return json_response({"status": error.code}, error.status)
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        """For Prometheus, under vLLM's names."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/load")
    async def load() -> Response:
        """The outputs that are being prepared, wait or run."""
        return json_response({"server_load": service.places_taken})

    @app.get("/version")
    async def version() -> Response:
        """Of kdtree-jax."""
        return json_response({"version": __version__})

    @app.get("/server_info")
    @app.get("/model_info")
    async def info() -> Response:
        """What SGLang's router asks of a new replica."""
        shards = model.inputs.blueprint.target.runtime.shards
        return json_response(
            {
                "served_model_name": model.name,
                "is_generation": True,
                "tp_size": shards,
                "dp_size": 1,
            }
        )

    @app.get("/v1/models")
    async def models() -> Response:
        """The names that the model is served under."""
        return json_response({"object": "list", "data": list(map(model.card, model.names))})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        """One of those names."""
        model.check_name(name)
        return json_response(model.card(name or model.name))

    @app.get("/tokenizer_info")
    def tokenizer() -> Response:
        """The named tokens and the chat template."""
        return json_response(tokenizer_info(model))

    @app.get("/openapi.json")
    def openapi() -> Response:
        """These routes and their requests' schemas."""
        return json_response(describe_routes(app.routes))

    @app.get("/docs")
    async def docs() -> Response:
        """The same, as a page."""
        # A relative address also works behind a proxy that adds a prefix.
        return get_swagger_ui_html(openapi_url="openapi.json", title="kdtree-jax")

    return app


async def _explain(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        error = HttpError(error.status_code, f"there is no {request.method} {quote(path)}")
    return error_response(path, as_http_error(error))
