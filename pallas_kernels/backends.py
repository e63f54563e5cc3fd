"""Chooses between an op's Mosaic GPU kernel and its XLA twin."""

from typing import Literal, NamedTuple, cast, get_args

import jax

Backend = Literal["auto", "mosaic", "xla"]
ChosenBackend = Literal["mosaic", "xla"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)
HOPPER = 9
_H100_MULTIPROCESSORS = 132  # for kernels that are traced where there is no GPU


class BackendError(ValueError):
    """The requested back end does not exist or cannot run this op here."""


class Fallback(str):
    """The back end "xla", where `auto` wanted Mosaic."""

    reason: str

    @classmethod
    def because(cls, reason: str) -> "Fallback":
        fallback = cls("xla")
        fallback.reason = reason
        return fallback


class Card(NamedTuple):
    """What the kernels adapt to."""

    multiprocessors: int  # work is split to fill this many
    wgmma: bool  # only Hopper has this instruction; other GPUs take the paths on `mma`


def current_card() -> Card:
    multiprocessors = getattr(_default_device(), "core_count", _H100_MULTIPROCESSORS)
    return Card(multiprocessors, wgmma=gpu_generation() == HOPPER)


def gpu_generation() -> int | None:
    """The default device's major compute capability, or None if it is no NVIDIA GPU."""
    major, dot, _ = str(getattr(_default_device(), "compute_capability", "")).partition(".")
    return int(major) if dot else None


def choose_backend(op: str, backend: Backend, *, unsupported: str | None = None) -> ChosenBackend:
    """Resolves `backend`. `unsupported` says why the kernel cannot take these arguments."""
    if backend not in BACKENDS:
        raise BackendError(f"backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    if backend == "xla":
        return "xla"
    obstacle = _device_obstacle() or unsupported
    if obstacle is None:
        return "mosaic"
    if backend == "mosaic":
        raise BackendError(f"the mosaic back end cannot run {op}: {obstacle}; use auto or xla")
    return cast(ChosenBackend, Fallback.because(obstacle))


def may_use_mosaic(backend: Backend, unsupported: str | None) -> bool:
    """For a faster way whose alternative is other ops, so that no back end demands it."""
    return backend != "xla" and (_device_obstacle() or unsupported) is None


def _default_device() -> jax.Device:
    device = jax.config.jax_default_device
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def _device_obstacle() -> str | None:
    generation = gpu_generation()
    if generation is None:
        return "JAX found no NVIDIA GPU"
    if generation < HOPPER:
        return f"it needs a Hopper GPU or later, and this one has compute capability {generation}.x"
    return None
