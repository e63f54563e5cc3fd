"""How much more memory this process may take from its host, or from its container."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# For cgroup versions 2 and 1: the folder, the limit's and the usage's files, and the statistics
# of the page cache, which counts as used but gives way.
_VERSIONS = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}
# Reading Kimi's weights and compiling its programs take about this much.
_FOR_THE_REST = 16 * 2**30


def spare_bytes() -> int:
    """What is available now, less what the rest of the process may come to need."""
    available = max(min([psutil.virtual_memory().available, *_room_in_groups()]), 0)
    return available - min(_FOR_THE_REST, available // 2)


def _room_in_groups() -> Iterator[int]:
    """A limit may be on any group above ours. A container sees its own group as the root."""
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
    for _, controller, name in (line.split(":", 2) for line in lines):
        if controller not in _VERSIONS:
            continue
        limit_file, usage_file, cached = _VERSIONS[controller]
        own = Path(name.lstrip("/"))
        for group in own, *own.parents:
            folder = _GROUPS / controller / group
            with suppress(OSError, ValueError):  # it is hidden from us, or its limit is "max"
                room = int((folder / limit_file).read_text())
                room -= int((folder / usage_file).read_text())
                statistics = map(str.split, (folder / "memory.stat").read_text().splitlines())
                yield room + sum(int(size) for kind, size in statistics if kind in cached)
