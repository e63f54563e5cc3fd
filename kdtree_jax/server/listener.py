"""The socket that the server listens on."""

import ipaddress
import socket
import threading
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import Receive, Scope, Send

from kdtree_jax.errors import UserError, require_int
from kdtree_jax.server.auth import HEALTH_PATHS
from kdtree_jax.server.connection import KEEP_ALIVE_SECONDS, http_config
from kdtree_jax.server.errors import HttpError
from kdtree_jax.server.json_responses import error_response, json_response
from kdtree_jax.server.request_log import LogRequests


def listen(host: str, port: int, *, has_key: bool = False) -> socket.socket:
    """A port that is only bound can still be taken by another server, so this listens at once."""
    require_int("--port", port, 0, 65_535)
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that has stopped reading
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, KEEP_ALIVE_SECONDS * 1000)
    try:
        listener.bind((host, port))
        listener.listen()
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        listener.close()
        raise UserError(f"cannot listen on {host}:{port}: {error.args[-1]}") from None
    if not has_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        warnings.warn(f"anyone who can reach {host} may use the model; set --api-key", stacklevel=1)
    return listener


@contextmanager
def answering_not_ready(listener: socket.socket, keys: Collection[str]) -> Iterator[None]:
    """Every request gets a 503 meanwhile, where it would otherwise wait for the whole load."""
    server = uvicorn.Server(http_config(LogRequests(_not_ready, keys)))
    thread = threading.Thread(target=server.run, args=([listener.dup()],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def _not_ready(scope: Scope, receive: Receive, send: Send) -> None:
    error = HttpError(503, "the model is still loading; try again later", "starting")
    if scope["path"] in HEALTH_PATHS:
        response = json_response({"status": error.code}, error.status)
    else:
        response = error_response(scope["path"], error)
    await response(scope, receive, send)
