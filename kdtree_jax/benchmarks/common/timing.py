"""Device times from JAX's profiler, which sees every library's kernels, and the card's ceilings."""

import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kdtree_jax.errors import UserError

_MARK = "benchmark window "
_QUIET_SECONDS = 0.002  # around a window, since the host's and the GPU's clocks differ a little
_COPY_BYTES = 2**30
_MATRIX_SIZE = 8192
_CEILING_CALLS = 7


class Kernel(NamedTuple):
    name: str
    start: float  # in microseconds, like the duration
    duration: float


class Window(NamedTuple):
    """What ran during one piece of work."""

    kernels: list[Kernel]
    host_events: Counter[str]

    def calls(self, count: int) -> list[list[Kernel]]:
        """The kernels of each of `count` equal calls."""
        each, rest = divmod(len(self.kernels), count)
        if rest or not each:
            raise RuntimeError(f"the profile holds {len(self.kernels)} kernels for {count} calls")
        return [self.kernels[start : start + each] for start in range(0, len(self.kernels), each)]

    def typical_call(self, count: int) -> list[Kernel]:
        """Each kernel's median over the calls."""
        return [
            same[0]._replace(duration=statistics.median(kernel.duration for kernel in same))
            for same in zip(*self.calls(count), strict=True)
        ]


class Ceilings(NamedTuple):
    bytes_a_microsecond: float  # read plus written, by a large copy
    flops_a_microsecond: float  # of a large bfloat16 product

    @classmethod
    def measure(cls) -> "Ceilings":
        data = jax.random.bits(jax.random.key(0), (_COPY_BYTES // 4,), jnp.uint32)
        matrix = jax.random.normal(jax.random.key(0), (_MATRIX_SIZE,) * 2, jnp.bfloat16)
        work = {
            "copy": repeating(jax.jit(jnp.invert), [(data,)], _CEILING_CALLS),
            "product": repeating(jax.jit(jnp.matmul), [(matrix, matrix)], _CEILING_CALLS),
        }
        copy, product = (busy(w.typical_call(_CEILING_CALLS)) for w in profile(work).values())
        return cls(2 * _COPY_BYTES / copy, 2 * _MATRIX_SIZE**3 / product)

    def floor(self, moved_bytes: float, flops: float = 0) -> float:
        """In microseconds."""
        return max(moved_bytes / self.bytes_a_microsecond, flops / self.flops_a_microsecond)

    def __str__(self) -> str:
        return (
            f"a copy moves {self.bytes_a_microsecond / 1e6:.2f} TB/s, "
            f"a product runs at {self.flops_a_microsecond / 1e6:.0f} TFLOP/s"
        )


def require_gpu() -> None:
    if jax.default_backend() != "gpu":
        raise UserError("this benchmark profiles a GPU, and JAX found none")


def busy(kernels: Iterable[Kernel]) -> float:
    """Microseconds in kernels, without the gaps between them."""
    return sum(kernel.duration for kernel in kernels)


def repeating(
    function: Callable[..., Any],
    inputs: Sequence[tuple[Any, ...]],
    calls: int,
    wait: Callable[[Any], Any] = jax.block_until_ready,
) -> Callable[[], None]:
    """Warms `function` up, and returns work that calls it on each of `inputs` in turn."""
    wait(function(*inputs[-1]))

    def work() -> None:
        for arguments in islice(cycle(inputs), calls):
            wait(function(*arguments))

    return work


def profile[Key](work: Mapping[Key, Callable[[], Any]]) -> dict[Key, Window]:
    """Runs each piece of work, which must wait for the device before it returns."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False  # each of Kimi's programs would add 100 MB, up to a 2 GB limit
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for index, run in enumerate(work.values()):
                with jax.profiler.TraceAnnotation(f"{_MARK}{index}"):
                    time.sleep(_QUIET_SECONDS)
                    run()
                    time.sleep(_QUIET_SECONDS)
        [file] = Path(folder).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_file(str(file))
    kernels, host = _kernels_and_host_events(list(data.planes))
    marks = {event.name: event for event in host if event.name.startswith(_MARK)}

    def window(index: int) -> Window:
        _, start, duration = marks[f"{_MARK}{index}"]
        names = Counter(event.name for event in host if 0 <= event.start - start < duration)
        return Window([each for each in kernels if 0 <= each.start - start < duration], names)

    return {key: window(index) for index, key in enumerate(work)}


def _kernels_and_host_events(planes: list[Any]) -> tuple[list[Kernel], list[Kernel]]:
    """The kernels are the first GPU's. The others run the same ones at the same time."""
    gpus = {plane.name: plane for plane in planes if plane.name.startswith("/device:GPU")}
    if not gpus:
        raise RuntimeError("the profiler recorded nothing on a GPU; its log above may say why")
    streams = [line for line in gpus[min(gpus)].lines if line.name.startswith("Stream")]
    threads = [line for plane in planes if plane.name not in gpus for line in plane.lines]
    return _events(streams), _events(threads)


def _events(lines: list[Any]) -> list[Kernel]:
    events = (event for line in lines for event in line.events)
    timed = (Kernel(e.name, e.start_ns / 1e3, e.duration_ns / 1e3) for e in events)
    return sorted(timed, key=lambda event: event.start)
