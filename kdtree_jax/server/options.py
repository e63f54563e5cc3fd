"""The server's own settings."""

import re
from dataclasses import dataclass, field

from kdtree_jax.errors import UserError, require_int

# The engine thread gives up the interpreter several times in a step. At Python's default, a thread
# that renders a long prompt would keep it for 5 ms each time.
SWITCH_SECONDS = 0.0005


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    admin_key: str | None = field(default=None, repr=False)  # None: there are no control routes
    share_prefix_cache: bool = False  # between credentials and end users
    open_metrics: bool = False  # to callers without a key
    max_queued_requests: int = 1024  # besides those that run. Each sample of each prompt is one
    max_body_bytes: int = 16 * 2**20
    max_image_bytes: int = 64 * 2**20  # of base64 in a body, besides those
    drain_seconds: int = 25  # Kubernetes and Slurm send SIGKILL 30 seconds after SIGTERM
    stall_seconds: int = 120

    @property
    def secrets(self) -> tuple[str, ...]:
        return self.api_keys if self.admin_key is None else (*self.api_keys, self.admin_key)

    def __post_init__(self) -> None:
        # An empty key is most often a variable that was never set, and must not open the server.
        if not all(re.fullmatch("[!-~]+", key) for key in self.api_keys):
            raise UserError("each API key must be one or more ASCII characters, with no space")
        if self.admin_key is not None and not re.fullmatch("[!-~]+", self.admin_key):
            raise UserError("the admin key must be one or more ASCII characters, with no space")
        if self.admin_key in self.api_keys:
            raise UserError("the admin key is an API key too; give it a value of its own")
        require_int("--max-queued-requests", self.max_queued_requests, 0)
        require_int("--max-body-bytes", self.max_body_bytes, 1)
        require_int("--max-image-bytes", self.max_image_bytes, 0)
        require_int("--drain-seconds", self.drain_seconds, 0)
        require_int("--stall-seconds", self.stall_seconds, 1)
