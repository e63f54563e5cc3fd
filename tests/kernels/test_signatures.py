"""Argument checks, and lowering for CUDA at the largest shapes. Nothing here runs a kernel."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import Tree, accept_tree, build_tree, verify_attention
from pallas_kernels.attention import grouped_attention


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


f32, bf16, i32, boolean = (partial(array, t) for t in ("float32", jnp.bfloat16, "int32", "bool"))


def build_arguments(budget=8):
    arrays = {"top_log_probs": f32(2, 31, 64), "top_token_ids": i32(2, 31, 64)}
    return build_tree, arrays | {"root_token_ids": i32(2), "budget": budget}


def conditioned_arguments(budget=8):
    return build_tree, build_arguments(budget)[1] | {"child_rows": i32(2, 31, 64)}


def accept_arguments(nodes=9):
    return accept_tree, {"tree": Tree(*[i32(2, nodes)] * 8), "target_token_ids": i32(2, nodes)}


def context(nodes, width, floats=bf16):
    pages = {"cache": floats(99, 64, width), "page_table": i32(2, 40), "lengths": i32(2)}
    return pages | {"visibility": boolean(2, nodes, nodes)}


def verify_arguments(nodes=9, floats=bf16, width=576):
    arrays = {"q": floats(2, nodes, 8, width), "tree_kv": floats(2, nodes, width), "scale": 0.1}
    return verify_attention, arrays | context(nodes, width, floats)


def grouped_arguments():
    arrays = {"q": bf16(2, 8, 8, 128), "new_kv": bf16(2, 8, 256), "depths": i32(2, 8)}
    return grouped_attention, arrays | context(8, 256) | {"window": 2048}


def trace(case, **changes):
    op, arguments = case[0], case[1] | changes
    static = {k: v for k, v in arguments.items() if isinstance(v, int | float | str)}
    traced = {k: v for k, v in arguments.items() if k not in static}
    return jax.jit(partial(op, **static)).trace(**traced)


@pytest.mark.parametrize(
    "case",
    [
        *map(build_arguments, [0, 1, 31, 32, 512]),
        *map(conditioned_arguments, [7, 512]),
        *map(accept_arguments, [1, 513]),
        *map(verify_arguments, [1, 513]),
        grouped_arguments(),
    ],
)
def test_lowers_for_cuda(case, pretend_hopper):
    lowered = trace(case, backend="mosaic").lower(lowering_platforms=("cuda",))
    assert "custom_call @mosaic_gpu" in lowered.as_text()


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        (build_arguments(), "top_log_probs", bf16(2, 31, 64)),
        (build_arguments(), "top_log_probs", f32(31, 64)),
        (build_arguments(), "top_log_probs", f32(2, 0, 64)),
        (build_arguments(), "top_token_ids", i32(2, 31, 5)),
        (build_arguments(), "top_token_ids", f32(2, 31, 64)),
        (build_arguments(), "root_token_ids", i32(3)),
        (conditioned_arguments(), "child_rows", i32(2, 31, 5)),
        (conditioned_arguments(), "child_rows", f32(2, 31, 64)),
        (build_arguments(), "budget", -1),
        (build_arguments(), "budget", 513),
        (build_arguments(), "budget", i32()),
        (build_arguments(), "backend", "triton"),
        (accept_arguments(), "target_token_ids", i32(2, 8)),
        (accept_arguments(), "target_token_ids", f32(2, 9)),
        (accept_arguments(), "tree", i32(2, 9)),
        (verify_arguments(), "q", bf16(2, 9, 576)),
        (verify_arguments(), "q", i32(2, 9, 8, 576)),
        (verify_arguments(), "tree_kv", f32(2, 9, 576)),
        (verify_arguments(), "cache", bf16(99, 32, 576)),
        (verify_arguments(), "page_table", i32(3, 40)),
        (verify_arguments(), "lengths", f32(2)),
        (verify_arguments(), "visibility", i32(2, 9, 9)),
        (verify_arguments(), "visibility", boolean(2, 9, 8)),
        (verify_arguments(), "value_dim", 640),
        (verify_arguments(), "scale", f32()),
    ],
)
def test_a_wrong_argument_is_named_at_trace_time(case, name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} must"):
        trace(case, **{name: value})


@pytest.mark.parametrize(
    ("case", "reason"),
    [(verify_arguments(floats=f32), "takes bfloat16"), (verify_arguments(width=520), "tiles")],
)
def test_mosaic_refuses_what_auto_gives_to_xla(case, reason, pretend_hopper):
    with pytest.raises(ValueError, match=reason):
        trace(case, backend="mosaic")
    assert "mosaic_gpu" not in trace(case).lower(lowering_platforms=("cuda",)).as_text()
