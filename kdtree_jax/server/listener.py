"""The socket that the server listens on."""

import ipaddress
import socket
import warnings

from kdtree_jax.errors import UserError, require_int


def bind(host: str, port: int, *, has_key: bool = False) -> socket.socket:
    """Takes the port, but does not listen yet."""
    require_int("--port", port, 0, 65_535)
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        listener.close()
        raise UserError(f"cannot listen on {host}:{port}: {error.args[-1]}") from None
    if not has_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        warnings.warn(f"anyone who can reach {host} may use the model; set --api-key", stacklevel=1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
