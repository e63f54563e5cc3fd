"""Runs a kernel written with `pallas_kernels.lanes` on numpy, block by block.

Pallas cannot interpret inline PTX, so each function here follows the PTX manual instead. Every
access is checked for bounds and alignment, and memory starts as NaN or as a wild index.
"""

import itertools
from contextlib import contextmanager, suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import lanes
from pallas_kernels.experts import wgmma

BF16 = jnp.bfloat16
QUAD, IN_QUAD = np.divmod(np.arange(32), 4)


class Ref:
    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.at = self

    def __getitem__(self, index):
        if isinstance(index, pl.Slice):
            assert 0 <= index.start <= len(self.array) - index.size
            return Ref(self.array[index.start : index.start + index.size])
        index = tuple(map(int, index if isinstance(index, tuple) else [index]))
        assert min(index) >= 0
        item = self.array[index]
        return Ref(item) if item.ndim else item

    def words(self, offsets, count):
        """This array as int32, and the [count, threads] indices of aligned words in it."""
        starts = np.asarray(offsets, np.int64) * self.dtype.itemsize
        assert (starts >= 0).all()
        assert not (starts % (4 * count)).any()
        return self.array.reshape(-1).view(np.int32), starts // 4 + np.arange(count)[:, None]


class _AtClusterBarrier(Exception):
    pass


def _poisoned(kind):
    poison = np.iinfo(kind.dtype).min // 2 if jnp.issubdtype(kind.dtype, jnp.integer) else np.nan
    return Ref(np.full(kind.shape, poison, kind.dtype))


def _input_ref(value):
    """Only a `jax.Ref` may be written."""
    return Ref(np.array(value[...]) if isinstance(value, jax.Ref) else np.asarray(value))


def _halves(word):
    return np.ascontiguousarray(word).view(BF16).reshape(-1, 2).astype(np.float32)


def pack(low, high):
    return np.stack([low, high], 1).astype(BF16).view(np.int32)[:, 0]


def read(ref, offsets, *, plus=0, words=1):
    memory, indices = ref.words(offsets + plus, words)
    return list(memory[indices])


def read_twice(ref, offsets, *, plus=0):
    value = ref.array.reshape(-1)[np.asarray(offsets) + plus]
    return pack(value, value)


def write(ref, offsets, words, where):
    where = np.asarray(where)
    memory, indices = ref.words(np.asarray(offsets)[where], len(words))
    memory[indices] = np.stack(words).view(np.int32)[:, where]


def write_half(ref, offsets, value, where):
    where = np.asarray(where)
    assert (np.asarray(offsets) >= 0).all()
    ref.array.reshape(-1)[np.asarray(offsets)[where]] = np.asarray(value)[where]


def receive(ref, offsets, *, plus=0, words):
    return [word.view(ref.dtype) for word in read(ref, offsets, plus=plus, words=words)]


def exchange(value, distance):
    assert distance < 32
    return np.asarray(value)[np.arange(128) ^ distance]


def unpack(word):
    return list(_halves(word).T)


def add_pairs(first, second):
    return pack(*(_halves(first) + _halves(second)).T)


def multiply_pairs(first, second):
    return pack(*(_halves(first) * _halves(second)).T)


def take_ticket(ref, offsets, where):
    tickets = np.zeros(128, np.int32)
    for thread in np.flatnonzero(where)[::-1]:  # a GPU promises no order
        tickets[thread] = ref.array[offsets[thread]]
        ref.array[offsets[thread]] += 1
    return tickets


def interleave(first, second):
    return list(map(pack, _halves(first).T, _halves(second).T))


def int4_factors(scales):
    return [pack(*(_halves(scales) * factor).T) for factor in (2.0**112, 2.0**108, -(2.0**-18))]


def unpack_int4(word, factors):
    def pair(bits, factor):
        with np.errstate(invalid="ignore"):
            return pack(*(np.float64(_halves(bits)) * _halves(factor) + _halves(factors[2])).T)

    masks = 0x000F000F, 0x00F000F0
    return [pair(half & masks[i], factors[i]) for half in (word, word >> 8) for i in (0, 1)]


def mma(sums, left, right):
    a, b = np.zeros((4, 16, 16), np.float32), np.zeros((4, 16, 8), np.float32)
    quad, pair = QUAD[:, None], 2 * IN_QUAD[:, None] + np.arange(2)
    for index, word in enumerate(left):
        a[:, quad + 8 * (index % 2), pair + 8 * (index // 2)] = _halves(word).reshape(4, 32, 2)
    for index, word in enumerate(right):
        b[:, pair + 8 * index, quad] = _halves(word).reshape(4, 32, 2)
    product = a @ b
    return [
        total + product[:, QUAD + 8 * (index // 2), 2 * IN_QUAD + index % 2].ravel()
        for index, total in enumerate(sums)
    ]


def multiply_chunk(sums, words, scales, tokens, count, sizes, unpacked):
    size = min(size for size in sizes if size >= count)
    [start] = set(np.asarray(tokens[1]).tolist())
    assert start % 256 == 0

    def right(first_slot, word):
        line = word // 32 * sizes[-1] + first_slot + np.tile(QUAD, 4)
        unswizzled = start + line * 32 + word % 32 + np.tile(IN_QUAD, 4)
        return tokens[0].array.reshape(-1)[unswizzled ^ (unswizzled >> 5 & 7) << 2]

    def pairs(row):
        factors = int4_factors(read_twice(*scales, plus=row * wgmma.SCALES_APART))
        group = read(*words, plus=row * wgmma.WORDS_APART, words=4)
        return [pair for word in group for pair in unpack_int4(word, factors)]

    sums = [list(tile) for tile in sums]
    for index, tile in enumerate(sums):
        upper, lower = pairs(2 * index), pairs(2 * index + 1)
        for slot, i in itertools.product(range(0, size, 8), range(0, 16, 2)):
            left = upper[i], lower[i], upper[i + 1], lower[i + 1]
            part = slice(slot // 2, slot // 2 + 4)
            tile[part] = mma(tile[part], left, [right(slot, 4 * i), right(slot, 4 * i + 4)])
    return sums


def _in_32_bits(function):
    def twin(*arguments):
        result = np.asarray(function(*arguments))
        return result.astype(jax.dtypes.canonicalize_dtype(result.dtype))

    return twin


def _fori_loop(lower, upper, body, carry, **_):
    for index in range(lower, upper):
        carry = body(np.int32(index), carry)
    return carry


@contextmanager
def _on_numpy():
    """Keeps a kernel's values in numpy, whose ops are far quicker than JAX's eager ones."""
    twins = {
        (jnp, "where"): np.where,
        (jnp, "minimum"): np.minimum,
        (jnp, "maximum"): np.maximum,
        (jnp, "exp"): np.exp,
        (jnp, "exp2"): np.exp2,
        (lax, "rem"): np.fmod,
        (lax, "div"): lambda x, y: (x - np.fmod(x, y)) // y,
        (lax, "rsqrt"): lambda x: 1 / np.sqrt(x),
        (lax, "bitcast_convert_type"): lambda x, dtype: np.asarray(x).view(dtype),
    }
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        for (module, name), function in twins.items():
            patch.setattr(module, name, _in_32_bits(function))
        patch.setattr(lax, "fori_loop", _fori_loop)
        patch.setattr(lanes, "as_integer", np.int32)
        yield


@contextmanager
def emulated():
    block = {}

    def kernel(body, *, out_type, scratch_types, grid, grid_names, cluster=(1,), **_):
        def run_cluster(refs):
            """Its blocks first run up to their barrier, and then once more from the start."""
            block["shared"] = [jax.tree.map(_poisoned, scratch_types) for _ in range(*cluster)]
            for all_arrived in [True] if cluster == (1,) else [False, True]:
                for member, shared in enumerate(block["shared"]):
                    block.update(member=member, all_arrived=all_arrived, copies=[[]])
                    with suppress(_AtClusterBarrier):
                        body(*refs, *shared)

        def launch(*inputs):
            originals = jax.tree.leaves(inputs)
            inputs = jax.tree.map(_input_ref, inputs)
            out = jax.tree.map(_poisoned, out_type)
            with _on_numpy():
                for place in np.ndindex(*grid):
                    block.update(zip(grid_names, np.int32(place), strict=True))
                    run_cluster([*inputs, *(out if isinstance(out, list) else [out])])
            for original, ref in zip(originals, jax.tree.leaves(inputs), strict=True):
                if isinstance(original, jax.Ref):
                    original[...] = ref.array
            return jax.tree.map(lambda ref: jnp.asarray(ref.array), out)

        return launch

    def synchronize_cluster():
        if not block["all_arrived"]:
            raise _AtClusterBarrier

    def send(ref, offsets, values, where, owners=None):
        owners = np.asarray(block["member"] if owners is None else owners)
        assert (owners < len(block["shared"])).all()
        index = jax.tree.leaves(block["shared"][block["member"]]).index(ref)
        for member, shared in enumerate(block["shared"]):
            target = jax.tree.leaves(shared)[index]
            write(target, offsets, values, np.asarray(where) & (owners == member))

    def start_copy(shared, places, ref, offsets, *, plus=0, optional=False):
        """Its target holds NaN until a wait completes it."""
        live = (offsets >= 0) | (not optional)
        store = partial(write, shared, places, where=live)
        store([np.full(128, -1, np.int32)] * 4)
        words = read(ref, np.where(live, offsets + plus, 0), words=4)
        block["copies"][-1].append(partial(store, words))

    def wait_for_copies(pending):
        while len(block["copies"]) > pending + 1:
            for finish in block["copies"].pop(0):
                finish()

    twins = {
        "commit_copies": lambda: block["copies"].append([]),
        "thread_ids": lambda: np.arange(128, dtype=np.int32),
        "read_once": partial(read, words=4),
        "add_to_counter": lambda ref, offsets, value: np.add.at(ref.array, offsets, value),
        "show_to_wgmma": lambda: None,
        "each": lambda value, dtype=np.int32: np.full(128, value, dtype),
        "reciprocal": np.reciprocal,
        "synchronize": lambda: None,
        "read_shared": lambda ref, offsets: read(ref, offsets)[0].view(ref.dtype),
        "write_shared": lambda ref, offsets, value, where: write(ref, offsets, [value], where),
    }
    named = kernel, pack, read, read_twice, write, take_ticket, interleave, mma
    named += int4_factors, unpack_int4, write_half, receive, exchange, unpack
    named += add_pairs, multiply_pairs, send, synchronize_cluster
    named += start_copy, wait_for_copies
    with pytest.MonkeyPatch.context() as patch, jax.disable_jit():
        for name, twin in (twins | {twin.__name__: twin for twin in named}).items():
            patch.setattr(lanes, name, twin)
        patch.setattr(wgmma, "multiply_chunk", multiply_chunk)
        patch.setattr(lax, "axis_index", block.__getitem__)
        yield
