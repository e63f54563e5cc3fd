"""The import rules, and the promise to change no global setting."""

import ast
import sys

import pytest

from tests.support import commands

# A module may import from its own group and from later ones.
ORDER = [
    {"__main__"},
    {"generate", "serve", "check", "convert", "train", "bench"},
    {"benchmarks"},
    {"cli", "training"},
    {"server", "checks"},
    {"__init__"},
    {"llm"},
    {"client"},
    {"config"},
    {"inputs"},
    {"image_inputs"},
    {"engine"},
    {"runner"},
    {"scheduler", "hosts"},
    {"loading"},
    {"decode", "text"},
    {"drafters"},
    {"targets"},
    {"layers"},
    {"images"},
    {"sharding", "fields", "options"},
    {"errors", "version"},
]
LEVEL = {name: level for level, names in enumerate(ORDER) for name in names}


def imports(package):
    """Yields each file's path inside `package` with each name that it imports, as parts."""
    for path in (commands.ROOT / package).rglob("*.py"):
        inside = path.relative_to(commands.ROOT / package).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((inside, (prefix + alias.name).split(".")) for alias in node.names)


def test_imports_run_one_way():
    upward = [
        (inside, name)
        for inside, name in imports("kdtree_jax")
        if name[0] == "kdtree_jax" and LEVEL[name[1]] < LEVEL[inside[0]]
    ]
    assert upward == []


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        ("ref", {"ref", "numpy"}),
        ("pallas_kernels", {"pallas_kernels", "jax", "jaxlib", "jaxtyping", "numpy"}),
    ],
)
def test_the_lowest_packages_stand_alone(package, allowed):
    assert {name[0] for _, name in imports(package)} - sys.stdlib_module_names == allowed


def test_one_module_reaches_into_jaxs_private_ones():
    packages = "kdtree_jax", "pallas_kernels"
    users = {path for each in packages for path, name in imports(each) if "_src" in name}
    assert users == {("hosts", "job")}


def test_the_product_imports_no_reference_or_oracle():
    # These time transformers, torch and vLLM.
    baselines = {
        ("benchmarks", "common", "transformers_baseline"),
        ("benchmarks", "kernels", "__init__"),
        ("benchmarks", "peer", "vllm_engine"),
    }
    used = {name[0] for inside, name in imports("kdtree_jax") if inside not in baselines}
    assert used.isdisjoint({"ref", "tests", "torch", "transformers", "dflash", "speculators"})


def test_the_library_changes_no_global_setting(toy_target):
    script = """
import os, sys, jax, numpy as np
jax.devices()
config, environment = dict(jax.config.values), dict(os.environ)
import kdtree_jax
kdtree_jax.load(sys.argv[1])
ids = np.zeros((1, 2, 2), np.int32)
kdtree_jax.build_tree(np.float32(ids), ids, ids[0, 0, :1], budget=3)
assert {name: jax.config.values[name] for name in config} == config
assert dict(os.environ) == environment
assert "generate" not in vars(kdtree_jax)
"""
    commands.python("-c", script, toy_target)
