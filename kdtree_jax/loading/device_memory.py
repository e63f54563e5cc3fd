"""How much memory JAX may use on one device, here or on a card that is only named."""

import os
import re
from dataclasses import dataclass

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

from kdtree_jax.errors import UserError

FRACTION_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
_OLD_FRACTION_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_FRACTION = 0.75
# Kimi K2.6 does not fit JAX's default share of an RTX PRO 6000. The rest is left to NCCL and CUDA.
COMMAND_FRACTION = 0.92
# As nvidia-smi reports them, in MiB.
_CARDS = {"h100": 81_559, "h200": 143_771, "b200": 183_359, "rtx-pro-6000": 97_887}


@dataclass(frozen=True)
class DeviceMemory:
    limit: int  # bytes that the allocator may still hand out
    fraction: float | None  # the limit's share of the card; None for a CPU

    @property
    def outside_the_pool(self) -> int:
        """The bytes of a card that JAX leaves to others."""
        return 0 if self.fraction is None else int(self.limit / self.fraction) - self.limit

    @classmethod
    def here(cls, shards: int) -> "DeviceMemory":
        stats = [device.memory_stats() or {} for device in jax.local_devices()[:shards]]
        fraction: float | None = _fraction()
        if all("bytes_limit" in each for each in stats):
            limit = min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)
        else:
            limit, fraction = psutil.virtual_memory().total // len(stats), None
        if jax.distributed.is_initialized():
            # All hosts must allocate the same cache. MiB, because the exchange is in int32.
            limit = int(multihost_utils.process_allgather(np.int32(limit >> 20)).min()) << 20
        return cls(limit, fraction)

    @classmethod
    def named(cls, name: str) -> "DeviceMemory":
        """A card such as h200, or a size such as 96GiB or 141GB."""
        card = re.sub(r"[\s_]+", "-", name.strip().lower())
        if card in _CARDS:
            size = float(_CARDS[card] << 20)
        elif match := re.fullmatch(r"(\d+(?:\.\d+)?)-?([gm])(i?)b", card):
            size = float(match[1]) * (1024 if match[3] else 1000) ** (3 if match[2] == "g" else 2)
        else:
            raise UserError(
                f"--device-memory must be a size such as 96GiB or 141GB, or one of "
                f"{', '.join(_CARDS)}; got {name!r}"
            )
        return cls(int(size * _fraction()), _fraction())


def raise_memory_fraction() -> None:
    """For commands, before JAX starts. A user's own setting stands."""
    if not (os.environ.get(FRACTION_VARIABLE) or os.environ.get(_OLD_FRACTION_VARIABLE)):
        os.environ[FRACTION_VARIABLE] = str(COMMAND_FRACTION)


def fraction_variable() -> str:
    """The variable that a user should change. JAX refuses to start with both set."""
    return _OLD_FRACTION_VARIABLE if os.environ.get(_OLD_FRACTION_VARIABLE) else FRACTION_VARIABLE


def _fraction() -> float:
    setting = os.environ.get(fraction_variable()) or _JAX_FRACTION
    try:
        if (fraction := float(setting)) > 0:
            return fraction
    except ValueError:
        pass
    raise UserError(f"{fraction_variable()} must be a number such as 0.9, got {setting!r}")
