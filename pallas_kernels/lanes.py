"""Per-thread operations, for kernels in which each thread follows its own addresses.

Pallas describes whole tiles, and cannot gather rows into a tensor core's fragments. Here a
value of shape [128] is one register in each of a block's threads, and each function is one or
a few PTX instructions. Control flow stays uniform: a `where` argument masks a thread's effect.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.launch import gpu_kernel
from pallas_kernels.layouts import THREADS
from pallas_kernels.ptx import PER_THREAD, ptx

Word = Int32[Array, "128"]  # also two bfloat16 values, the first in the low half
Real = Float32[Array, "128"]
Mask = Bool[Array, "128"]

# Undoes the shrinking in `unpack_int4`, which is exact for scales from 2^-105 up to 2^16.
INT4_GAIN = 2.0**21

NOTHING = -(2**31)  # an offset at which an optional copy does nothing, whatever is added to it

# Whole rows are read sooner or later, so L2 may as well fetch them in large pieces.
_LOAD = "ld.global.nc.L2::256B"


def kernel(body: Callable[..., None], **options: Any) -> Callable[..., Any]:
    """`plgpu.kernel`, with one register a value and no barriers but those of `synchronize`."""
    parameters = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        unsafe_no_auto_barriers=True,
        reduction_scratch_bytes=0,
        approx_math=True,
    )
    return gpu_kernel(body, compiler_params=parameters, **options)


def thread_ids() -> Word:
    return plgpu.broadcasted_iota(jnp.int32, (THREADS,), 0, layout=PER_THREAD)


def each(value: Any, dtype: DTypeLike = jnp.int32) -> Array:
    """A scalar in every thread."""
    return plgpu.layout_cast(jnp.full((THREADS,), value, dtype), PER_THREAD)


def as_integer(condition: Bool[Array, "*shape"]) -> Int32[Array, "*shape"]:
    """1 or 0. Mosaic starts a `ptxas` process to lower each `astype` of a bool, so this selects."""
    return lax.select(condition, *(jnp.full(condition.shape, bit, jnp.int32) for bit in (1, 0)))


def synchronize() -> None:
    ptx("bar.sync 0;", [], [], ordered=True)


def synchronize_cluster() -> None:
    """Waits for all blocks of the cluster, and for what they sent."""
    text = "barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned;"
    ptx(text, [], [], ordered=True)


def read(ref: Any, offsets: Word, *, plus: int = 0, words: int = 1) -> list[Word]:
    """Aligned words from an input, at `offsets + plus` of its elements, counted row by row."""
    suffix, registers = _vector(words, first=0)
    text = f"{_LOAD}{suffix}.b32 {registers}, {_address(ref, words, plus)};"
    return ptx(text, [jnp.int32] * words, [], (ref, offsets))


def read_once(ref: Any, offsets: Word, *, plus: int = 0) -> list[Word]:
    """Four words, as from `read`, that push nothing out of L1."""
    load = "ld.global.nc.L1::no_allocate.L2::256B.v4.b32"
    text = f"{load} {{$0, $1, $2, $3}}, {_address(ref, 4, plus)};"
    return ptx(text, [jnp.int32] * 4, [], (ref, offsets))


def read_reals(ref: Any, offsets: Word, *, plus: int = 0, words: int = 1) -> list[Real]:
    bits = read(ref, offsets, plus=plus, words=words)
    return [lax.bitcast_convert_type(word, jnp.float32) for word in bits]


def read_twice(ref: Any, offsets: Word, *, plus: int = 0) -> Word:
    """One bfloat16 from an input, in both halves of a word."""
    load = f"{_LOAD}.b16 half, {_address(ref, 1, plus)};"
    text = f"{{ .reg .b16 half; {load} mov.b32 $0, {{half, half}}; }}"
    return ptx(text, [jnp.int32], [], (ref, offsets))[0]


def write(ref: Any, offsets: Word, words: Sequence[Word | Real], where: Mask) -> None:
    suffix, registers = _vector(len(words), first=2)
    text = _if(1, f"st.global{suffix}.b32 [$0], {registers};")
    ptx(text, [], [as_integer(where), *words], (ref, offsets), ordered=True)


def write_half(ref: Any, offsets: Word, value: Real, where: Mask) -> None:
    """Rounds to one bfloat16."""
    store = _if(1, "st.global.b16 [$0], half;")
    text = f"{{ .reg .b16 half; cvt.rn.bf16.f32 half, $2; {store} }}"
    ptx(text, [], [as_integer(where), value], (ref, offsets), ordered=True)


def read_shared(ref: Any, offsets: Word) -> Array:
    return ptx("ld.shared.b32 $0, [$1];", [ref.dtype], [], (ref, offsets), ordered=True)[0]


def write_shared(ref: Any, offsets: Word, value: Array, where: Mask) -> None:
    text = _if(1, "st.shared.b32 [$0], $2;")
    ptx(text, [], [as_integer(where), value], (ref, offsets), ordered=True)


def receive(ref: Any, offsets: Word, *, plus: int = 0, words: int) -> list[Array]:
    """Aligned values from this block's shared memory."""
    suffix, registers = _vector(words, first=0)
    text = f"ld.shared{suffix}.b32 {registers}, {_address(ref, words, plus)};"
    return ptx(text, [ref.dtype] * words, [], (ref, offsets), ordered=True)


def send(
    ref: Any, offsets: Word, values: Sequence[Real], where: Mask, block: Word | None = None
) -> None:
    """Writes to the shared memory of a `block` of the cluster, or else to this block's own."""
    suffix, registers = _vector(len(values), first=2)
    operands = [as_integer(where), *values]
    text = _if(1, f"st.shared{suffix}.b32 [$0], {registers};")
    if block is not None:
        operands.append(block)
        store = _if(1, f"st.shared::cluster{suffix}.b32 [there], {registers};")
        text = (
            f"{{ .reg .b32 there; mapa.shared::cluster.u32 there, $0, ${len(operands)}; {store} }}"
        )
    ptx(text, [], operands, (ref, offsets), ordered=True)


def start_copy(
    shared: Any, places: Word, ref: Any, offsets: Word, *, plus: int = 0, optional: bool = False
) -> None:
    """Starts to copy four aligned words from an input to shared memory.

    If `optional`, a thread whose offset is negative copies nothing.
    """
    text = f"cp.async.cg.shared.global.L2::128B [$1], {_address(ref, 0, plus)}, 16;"
    if optional:
        text = f"{{ .reg .pred live; setp.ge.s32 live, $2, 0; @live {text} }}"
    ptx(text, [], [shared_address(shared, places), offsets], (ref, offsets), ordered=True)


def commit_copies() -> None:
    """Makes a group of the copies that this thread has started since the last call."""
    ptx("cp.async.commit_group;", [], [], ordered=True)


def wait_for_copies(pending: int) -> None:
    """Waits for all but this thread's latest `pending` groups."""
    ptx(f"cp.async.wait_group {pending};", [], [], ordered=True)


def show_to_wgmma() -> None:
    """Lets `wgmma` see what this thread has put in shared memory."""
    ptx("fence.proxy.async.shared::cta;", [], [], ordered=True)


def exchange(value: Real, distance: int) -> Real:
    """The value of the lane whose index differs from this one's by the bit `distance`."""
    text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
    return ptx(text, [jnp.float32], [value], ordered=True)[0]


def take_ticket(ref: Any, offsets: Word, where: Mask) -> Word:
    """Adds one to a counter in shared memory, and returns what it held before."""
    text = "mov.b32 $0, 0; " + _if(2, "atom.shared.add.s32 $0, [$1], 1;")
    return ptx(text, [jnp.int32], [as_integer(where)], (ref, offsets), ordered=True)[0]


def add_to_counter(ref: Any, offsets: Word, value: Word) -> None:
    """The counter is in shared memory."""
    ptx("red.shared.add.s32 [$0], $1;", [], [value], (ref, offsets), ordered=True)


def reciprocal(value: Real) -> Real:
    """Within one unit of the last place. A true division has branches, which take longer."""
    return ptx("rcp.approx.ftz.f32 $0, $1;", [jnp.float32], [value])[0]


def silu(value: Real) -> Real:
    return value * reciprocal(1 + jnp.exp(-value))


def pack(low: Real, high: Real) -> Word:
    """Rounds both to bfloat16."""
    return ptx("cvt.rn.bf16x2.f32 $0, $2, $1;", [jnp.int32], [low, high])[0]


def unpack(word: Word) -> list[Real]:
    return ptx("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", [jnp.float32] * 2, [word])


def add_pairs(first: Word, second: Word) -> Word:
    return ptx("add.rn.bf16x2 $0, $1, $2;", [jnp.int32], [first, second])[0]


def multiply_pairs(first: Word, second: Word) -> Word:
    return ptx("mul.rn.bf16x2 $0, $1, $2;", [jnp.int32], [first, second])[0]


def interleave(first: Word, second: Word) -> list[Word]:
    """The two low halves, and the two high halves."""
    text = "prmt.b32 $0, $2, $3, 0x5410; prmt.b32 $1, $2, $3, 0x7632;"
    return ptx(text, [jnp.int32] * 2, [first, second])


def int4_factors(scales: Word) -> list[Word]:
    """What `unpack_int4` needs for a group: the scale times 2^112, 2^108 and -8 * 2^-21."""
    return ptx(int4_factors_text(["$0", "$1", "$2"], "$3"), [jnp.int32] * 3, [scales])


def int4_factors_text(factors: Sequence[str], scales: str) -> str:
    steps = [
        f"mov.b32 constant, {bits:#x}; mul.rn.bf16x2 {factor}, {scales}, constant;"
        for factor, bits in zip(factors, (0x77807780, 0x75807580, 0xB680B680), strict=True)
    ]
    return f"{{ .reg .b32 constant; {' '.join(steps)} }}"


def unpack_int4(word: Word, factors: Sequence[Word]) -> list[Word]:
    """Four pairs of bfloat16. Pair i is `(nibble - 8) * scale / INT4_GAIN` of nibbles i, i + 4."""
    text = unpack_int4_text(["$0", "$1", "$2", "$3"], "$4", ["$5", "$6", "$7"])
    return ptx(text, [jnp.int32] * 4, [word, *factors])


def unpack_int4_text(pairs: Sequence[str], word: str, factors: Sequence[str]) -> str:
    # A byte n, read as bfloat16, is n * 2^-133. So one fused multiply-add scales a nibble and
    # subtracts its offset, with a single rounding.
    steps = [
        f"and.b32 pair, {source}, {mask:#x}; "
        f"fma.rn.bf16x2 {pairs[2 * half + i]}, pair, {factors[i]}, {factors[2]};"
        for half, source in enumerate((word, "upper"))
        for i, mask in enumerate((0x000F000F, 0x00F000F0))
    ]
    return f"{{ .reg .b32 pair, upper; shr.u32 upper, {word}, 8; {' '.join(steps)} }}"


def mma(sums: Sequence[Real], left: Sequence[Word], right: Sequence[Word]) -> list[Real]:
    """Each warp's [16, 8] + [16, 16] @ [16, 8], the instruction behind `plgpu.mma`.

    Lane 4g + t holds, with c the pair 2t, 2t + 1: of `left`, [g, c], [g + 8, c], [g, c + 8] and
    [g + 8, c + 8]; of `right`, [c, g] and [c + 8, g]; of `sums`, [g, c] and then [g + 8, c].
    """
    text = (
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    return ptx(text, [jnp.float32] * 4, [*left, *right, *sums])


def shared_address(ref: Any, offsets: Word) -> Word:
    return ptx("mov.b32 $0, $1;", [jnp.int32], [], (ref, offsets))[0]


def _vector(count: int, first: int) -> tuple[str, str]:
    registers = ", ".join(f"${first + index}" for index in range(count))
    return (f".v{count}", f"{{{registers}}}") if count > 1 else ("", registers)


def _address(ref: Any, operand: int, plus: int) -> str:
    return f"[${operand} + {plus * jnp.dtype(ref.dtype).itemsize}]"


def _if(operand: int, instruction: str) -> str:
    return f"{{ .reg .pred live; setp.ne.b32 live, ${operand}, 0; @live {instruction} }}"
