"""Chooses between an op's Mosaic GPU kernel and its XLA twin."""

from typing import Literal, get_args

import jax

Backend = Literal["auto", "mosaic", "xla"]
ChosenBackend = Literal["mosaic", "xla"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)
HOPPER = 9
MULTIPROCESSORS = 132  # an H100's or H200's; work is split to fill this many


class BackendError(ValueError):
    """The requested back end does not exist or cannot run this op here."""


def gpu_generation() -> int | None:
    """The default device's major compute capability, or None if it is no NVIDIA GPU."""
    device = jax.config.jax_default_device
    if not isinstance(device, jax.Device):
        device = jax.local_devices(backend=device)[0]
    major, dot, _ = str(getattr(device, "compute_capability", "")).partition(".")
    return int(major) if dot else None


def has_wgmma() -> bool:
    """Only Hopper has this instruction. Other GPUs take the kernels' paths on `mma`."""
    return gpu_generation() == HOPPER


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
    return "xla"


def _device_obstacle() -> str | None:
    generation = gpu_generation()
    if generation is None:
        return "JAX found no NVIDIA GPU"
    if generation < HOPPER:
        return f"it needs a Hopper GPU or later, and this one has compute capability {generation}.x"
    return None
