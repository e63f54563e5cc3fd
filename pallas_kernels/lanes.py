"""Per-thread operations, for kernels in which each thread follows its own addresses.

Pallas describes whole tiles, and cannot gather rows into a tensor core's fragments. Here a
value of shape [128] is one register in each of a block's threads, and each function is one or
a few PTX instructions. Control flow stays uniform: a `where` argument masks a thread's effect.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.layouts import THREADS

Word = Int32[Array, "128"]  # also two bfloat16 values, the first in the low half
Real = Float32[Array, "128"]
Mask = Bool[Array, "128"]

# Undoes the shrinking in `unpack_int4`, which is exact for scales from 2^-105 up to 2^16.
INT4_GAIN = 2.0**21

_LAYOUT = plgpu.Layout.WG_STRIDED((THREADS,), 1)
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
    return plgpu.kernel(body, compiler_params=parameters, **options)


def thread_ids() -> Word:
    return plgpu.broadcasted_iota(jnp.int32, (THREADS,), 0, layout=_LAYOUT)


def each(value: Any, dtype: DTypeLike = jnp.int32) -> Array:
    """A scalar in every thread."""
    return plgpu.layout_cast(jnp.full((THREADS,), value, dtype), _LAYOUT)


def synchronize() -> None:
    _ptx("bar.sync 0;", [], [], ordered=True)


def read(ref: Any, offsets: Word, *, plus: int = 0, words: int = 1) -> list[Word]:
    """Aligned words from an input, at `offsets + plus` of its elements, counted row by row."""
    suffix, registers = _vector(words, first=0)
    text = f"{_LOAD}{suffix}.b32 {registers}, {_address(ref, words, plus)};"
    return _ptx(text, [jnp.int32] * words, [], (ref, offsets))


def read_twice(ref: Any, offsets: Word, *, plus: int = 0) -> Word:
    """One bfloat16 from an input, in both halves of a word."""
    load = f"{_LOAD}.b16 half, {_address(ref, 1, plus)};"
    text = f"{{ .reg .b16 half; {load} mov.b32 $0, {{half, half}}; }}"
    return _ptx(text, [jnp.int32], [], (ref, offsets))[0]


def write(ref: Any, offsets: Word, words: Sequence[Word], where: Mask) -> None:
    suffix, registers = _vector(len(words), first=2)
    text = _if(1, f"st.global{suffix}.b32 [$0], {registers};")
    _ptx(text, [], [where.astype(jnp.int32), *words], (ref, offsets), ordered=True)


def read_shared(ref: Any, offsets: Word) -> Array:
    return _ptx("ld.shared.b32 $0, [$1];", [ref.dtype], [], (ref, offsets), ordered=True)[0]


def write_shared(ref: Any, offsets: Word, value: Array, where: Mask) -> None:
    text = _if(1, "st.shared.b32 [$0], $2;")
    _ptx(text, [], [where.astype(jnp.int32), value], (ref, offsets), ordered=True)


def take_ticket(ref: Any, offsets: Word, where: Mask) -> Word:
    """Adds one to a counter in shared memory, and returns what it held before."""
    text = "mov.b32 $0, 0; " + _if(2, "atom.shared.add.s32 $0, [$1], 1;")
    return _ptx(text, [jnp.int32], [where.astype(jnp.int32)], (ref, offsets), ordered=True)[0]


def pack(low: Real, high: Real) -> Word:
    """Rounds both to bfloat16."""
    return _ptx("cvt.rn.bf16x2.f32 $0, $2, $1;", [jnp.int32], [low, high])[0]


def interleave(first: Word, second: Word) -> list[Word]:
    """The two low halves, and the two high halves."""
    text = "prmt.b32 $0, $2, $3, 0x5410; prmt.b32 $1, $2, $3, 0x7632;"
    return _ptx(text, [jnp.int32] * 2, [first, second])


def int4_factors(scales: Word) -> list[Word]:
    """What `unpack_int4` needs for a group: the scale times 2^112, 2^108 and -8 * 2^-21."""
    steps = [
        f"mov.b32 factor, {bits:#x}; mul.rn.bf16x2 ${index}, $3, factor;"
        for index, bits in enumerate((0x77807780, 0x75807580, 0xB680B680))
    ]
    return _ptx(f"{{ .reg .b32 factor; {' '.join(steps)} }}", [jnp.int32] * 3, [scales])


def unpack_int4(word: Word, factors: Sequence[Word]) -> list[Word]:
    """Four pairs of bfloat16. Pair i is `(nibble - 8) * scale / INT4_GAIN` of nibbles i, i + 4."""
    # A byte n, read as bfloat16, is n * 2^-133. So one fused multiply-add scales a nibble and
    # subtracts its offset, with a single rounding.
    steps = [
        f"and.b32 pair, {source}, {mask:#x}; fma.rn.bf16x2 ${2 * half + i}, pair, ${5 + i}, $7;"
        for half, source in enumerate(("$4", "upper"))
        for i, mask in enumerate((0x000F000F, 0x00F000F0))
    ]
    text = f"{{ .reg .b32 pair, upper; shr.u32 upper, $4, 8; {' '.join(steps)} }}"
    return _ptx(text, [jnp.int32] * 4, [word, *factors])


def mma(sums: Sequence[Real], left: Sequence[Word], right: Sequence[Word]) -> list[Real]:
    """Each warp's [16, 8] + [16, 16] @ [16, 8], the instruction behind `plgpu.mma`.

    Lane 4g + t holds, with c the pair 2t, 2t + 1: of `left`, [g, c], [g + 8, c], [g, c + 8] and
    [g + 8, c + 8]; of `right`, [c, g] and [c + 8, g]; of `sums`, [g, c] and then [g + 8, c].
    """
    text = (
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    return _ptx(text, [jnp.float32] * 4, [*left, *right, *sums])


def _vector(count: int, first: int) -> tuple[str, str]:
    registers = ", ".join(f"${first + index}" for index in range(count))
    return (f".v{count}", f"{{{registers}}}") if count > 1 else ("", registers)


def _address(ref: Any, operand: int, plus: int) -> str:
    return f"[${operand} + {plus * jnp.dtype(ref.dtype).itemsize}]"


def _if(operand: int, instruction: str) -> str:
    return f"{{ .reg .pred live; setp.ne.b32 live, ${operand}, 0; @live {instruction} }}"


def _ptx(
    text: str,
    dtypes: Sequence[DTypeLike],
    values: Sequence[Array],
    place: tuple[Any, Word] | tuple[()] = (),
    *,
    ordered: bool = False,
) -> list[Array]:
    """Runs `text`, whose operands are the results, then `place`'s address, then `values`.

    The compiler may move or merge instructions that are not `ordered`.
    """

    def emit(_: Any, place: Any, values: list[Any]) -> list[Any]:
        operands = [_register(value) for value in values]
        # A result may be written before the last operand is read.
        constraints = ["=&r"] * len(dtypes)
        if place:
            ref, offsets = place
            base, element = mgpu_utils.memref_ptr(ref), ir.MemRefType(ref.type).element_type
            if not mgpu_utils.is_smem_ref(ref):
                base = llvm.addrspacecast(llvm.PointerType.get(1), base)
            operands.insert(0, mgpu_utils.getelementptr(base, [_register(offsets)], element))
            constraints.append("r" if mgpu_utils.is_smem_ref(ref) else "l")
        constraints += ["r"] * len(values) + ["~{memory}"] * ordered
        types = [mgpu_utils.dtype_to_ir_type(jnp.dtype(dtype)) for dtype in dtypes]
        result_type = types[0] if types else ir.Type.parse("!llvm.void")
        if len(types) > 1:
            result_type = llvm.StructType.get_literal(types)
        result = llvm.inline_asm(
            result_type, operands, text, ",".join(constraints), has_side_effects=ordered
        )
        results = [result] * len(types)
        if len(types) > 1:
            results = [llvm.extractvalue(kind, result, [i]) for i, kind in enumerate(types)]
        return list(map(_value, results))

    return plgpu.inline_mgpu(
        arg_types=(place and (plgpu.RefType(), _LAYOUT), [_LAYOUT] * len(values)),
        return_type=[
            plgpu.ShapeDtypeStruct((THREADS,), jnp.dtype(dtype), _LAYOUT) for dtype in dtypes
        ],
    )(emit)(place, list(values))


def _register(value: Any) -> ir.Value:
    first = mgpu.c(0, ir.IntegerType.get_signless(32))
    return llvm.extractelement(value.registers.item(), first)


def _value(register: ir.Value) -> Any:
    empty = llvm.mlir_undef(ir.VectorType.get((1,), register.type))
    vector = llvm.insertelement(empty, register, mgpu.c(0, ir.IntegerType.get_signless(32)))
    return mgpu.FragmentedArray(
        _registers=np.array([vector], object),
        _layout=_LAYOUT.to_mgpu(),
        _is_signed=True if isinstance(register.type, ir.IntegerType) else None,
    )
