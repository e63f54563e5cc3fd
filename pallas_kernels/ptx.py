"""Inline PTX in a Pallas kernel, on values that are one register in each of a block's threads."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector
from jaxtyping import Array

from pallas_kernels.layouts import THREADS

PER_THREAD = plgpu.Layout.WG_STRIDED((THREADS,), 1)
_LOWERED_LAYOUT = PER_THREAD.to_mgpu()


def ptx(
    text: str,
    dtypes: Sequence[DTypeLike],
    values: Sequence[Array],
    place: tuple[Any, Array] | tuple[()] = (),
    *,
    ordered: bool = False,
    in_place: bool = False,
) -> list[Array]:
    """Runs `text`, whose operands are the results, then `place`'s address, then `values`.

    The compiler may move or merge instructions that are not `ordered`. If `in_place`, the
    results start as the first values.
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
        tied = [str(index) for index in range(len(dtypes) if in_place else 0)]
        constraints += tied + ["r"] * (len(values) - len(tied)) + ["~{memory}"] * ordered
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
        arg_types=(place and (plgpu.RefType(), PER_THREAD), [PER_THREAD] * len(values)),
        return_type=[
            plgpu.ShapeDtypeStruct((THREADS,), jnp.dtype(dtype), PER_THREAD) for dtype in dtypes
        ],
    )(emit)(place, list(values))


def _register(value: Any) -> ir.Value:
    return vector.extract(value.registers.item(), [], [0])


def _value(register: ir.Value) -> Any:
    kind = register.type
    registers = np.empty(1, object)  # `np.array` would first probe the value for a sequence
    registers[0] = vector.broadcast(ir.VectorType.get((1,), kind), register)
    signed = True if isinstance(kind, ir.IntegerType) else None
    return mgpu.FragmentedArray(_registers=registers, _layout=_LOWERED_LAYOUT, _is_signed=signed)
