"""Compiles for GPUs that are not here. It needs the `cuda` extra, and runs nothing.

Mosaic refuses a kernel that needs more shared memory than the card has, and the assembler refuses
an instruction that it lacks. Use a process of its own: this changes what JAX believes about the
hardware.
"""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
