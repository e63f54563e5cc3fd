"""The cards, and a mesh of them."""

from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core as mosaic_core
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.sharding import Mesh

from kdtree_jax.sharding import MESH_AXIS
from pallas_kernels import backends


class Card(NamedTuple):
    major: int
    multiprocessors: int
    shared_bytes: int  # that a block may use
    threads: int  # in a multiprocessor
    nvlinks: int


CARDS = {
    "sm_90": Card(9, 132, 227 * 1024, 2048, 18),  # an H200
    "sm_100": Card(10, 148, 227 * 1024, 2048, 18),  # a B200
    "sm_120": Card(12, 188, 99 * 1024, 1536, 0),  # an RTX PRO 6000
}


def describe(card):
    """As XLA's target configuration. Rates and sizes of memory affect no kernel."""
    sizes = {
        "core_count": card.multiprocessors,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": card.shared_bytes,
        "shared_memory_per_core": card.shared_bytes + 1024,
        "threads_per_core_limit": card.threads,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "fpus_per_core": 128,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "thread_dim_limit_x": 1024,
        "thread_dim_limit_y": 1024,
        "thread_dim_limit_z": 64,
        "memory_bandwidth": 2**41,
        "device_memory_size": 2**36,
        "l2_cache_size": 2**27,
        "clock_rate_ghz": 2,
    }
    fields = " ".join(f"{name}: {value}" for name, value in sizes.items())
    fields += f" device_interconnect_info {{ active_links: {card.nvlinks} }}"
    capability = f"major: {card.major} minor: 0 feature_extension: ACCELERATED_FEATURES"
    return (
        f"gpu_device_info {{ {fields} cuda_compute_capability {{ {capability} }} }} "
        'platform_name: "CUDA" dnn_version_info { major: 9 }'
    )


def pretend(name, count):
    """Returns a mesh of `count` such cards, and has kernels traced for them from now on."""
    card = CARDS[name]
    jax.default_backend = lambda: "gpu"  # or products of a few rows would take their CPU form
    backends.gpu_generation = lambda: card.major
    backends._H100_MULTIPROCESSORS = card.multiprocessors
    mosaic_utils._infer_arch = lambda: (card.major, 0)
    mosaic_core._SMEM_SIZE_BOUND = card.shared_bytes
    jax.devices()  # which loads the plugin
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=describe(card), topology=f"1x1x{count}"
    )
    return Mesh(np.array(topology.devices), (MESH_AXIS,))
