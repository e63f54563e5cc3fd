"""The driver, the cards and their links, as NVIDIA's management library and JAX see them."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jax
import pynvml

from kdtree_jax.checks.finding import Finding, brief, gigabytes
from pallas_kernels import backends

_CUDA_MAJOR = 13  # of the `cuda` extra
_LEAST_DRIVER = 580  # that runs it


def check_machine() -> Iterator[Finding]:
    """The cards are all of this host's, even those that CUDA_VISIBLE_DEVICES hides from JAX."""
    cuda_major = None
    try:
        pynvml.nvmlInit()
        cuda_major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
        version = pynvml.nvmlSystemGetDriverVersion()
        yield Finding("ok", "driver", f"{version}, for CUDA up to {cuda_major}.{rest // 10}")
        yield from _cards()
    except pynvml.NVMLError_LibraryNotFound:
        advice = "if this host has GPUs, install the driver, or start the container with --gpus all"
        yield Finding("note", "driver", f"NVIDIA's is not here; {advice}")
    except pynvml.NVMLError as error:  # whether it matters shows in what JAX finds
        cuda_major = cuda_major or _CUDA_MAJOR
        yield Finding("note", "driver", f"it does not answer ({error}); nvidia-smi says more")
    yield _jax_devices(cuda_major)


def _cards() -> Iterator[Finding]:
    cards = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    for name, describe in ("cards", _describe_card), ("links", _describe_links):
        kinds = Counter(map(describe, cards))
        lines = "\n".join(f"{count} x {kind}" for kind, count in kinds.items())
        if len(kinds) > 1:
            yield Finding("note", name, f"{lines}\nThey differ, and the slowest sets the pace.")
        elif kinds:
            yield Finding("ok", name, lines)


def _describe_card(card: Any) -> str:
    memory = gigabytes(pynvml.nvmlDeviceGetMemoryInfo(card).total)
    return f"{pynvml.nvmlDeviceGetName(card)}, {memory}"


def _describe_links(card: Any) -> str:
    active = 0
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        with suppress(pynvml.NVMLError):  # the card has no such link
            active += pynvml.nvmlDeviceGetNvLinkState(card, link) == pynvml.NVML_FEATURE_ENABLED
    links = f"{active} NVLinks up" if active else "no NVLink"
    with suppress(pynvml.NVMLError):  # a virtual machine may hide the bus
        # An idle card lowers its generation, but keeps its width.
        generation = pynvml.nvmlDeviceGetMaxPcieLinkGeneration(card)
        links += f", PCIe {generation} x{pynvml.nvmlDeviceGetCurrPcieLinkWidth(card)}"
    return links


def _jax_devices(cuda_major: int | None) -> Finding:
    """`cuda_major` is the newest that the driver runs, or None without a driver."""
    fix = "install the cuda extra (uv sync --extra cuda), or set JAX_PLATFORMS=cpu to use no GPU"
    if cuda_major is not None and cuda_major < _CUDA_MAJOR:
        fix = f"upgrade the driver to {_LEAST_DRIVER} or later, which CUDA {_CUDA_MAJOR} needs"
    try:
        kinds = Counter(device.device_kind for device in jax.devices())
    except RuntimeError as error:
        return Finding("FAIL", "devices", f"JAX does not start ({brief(error)})", fix)
    found = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    found = f"JAX {jax.__version__} has {found}"
    if jax.default_backend() == "cpu" and cuda_major is not None and not _asked_for_the_cpu():
        return Finding("FAIL", "devices", f"{found}, and does not use this host's GPUs", fix)
    if len(kinds) > 1:
        fix = "choose cards of one kind with CUDA_VISIBLE_DEVICES"
        return Finding("FAIL", "devices", f"{found}, but one program must run on all", fix)
    if (backends.gpu_generation() or backends.HOPPER) < backends.HOPPER:
        return Finding("note", "devices", f"{found}, older than Hopper, so no kernel of ours runs")
    return Finding("ok", "devices", found)


def _asked_for_the_cpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return hidden or jax.config.jax_platforms == "cpu"
