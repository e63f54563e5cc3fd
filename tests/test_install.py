"""The package as a new user gets it: built, and installed with its dependencies resolved afresh."""

import importlib.util
import os
import subprocess
import sys

import pytest
import tokenizers

from kdtree_jax import __version__
from tests.support import toy
from tests.support.commands import ROOT
from tests.support.hub import serving

pytestmark = pytest.mark.skipif(
    not os.environ.get("CI") and not (importlib.util.find_spec("uv") and (ROOT / ".git").exists()),
    reason="needs uv and git",
)
UV = sys.executable, "-m", "uv"


def call(*command, cwd=None, **variables):
    """Runs a program that cannot see this checkout."""
    env = os.environ | {"PYTHONPATH": "", "JAX_NUM_CPU_DEVICES": "1"} | variables
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env)
    assert result.returncode == 0, result.stderr
    return result


def chain_model(folder):
    """A Llama with a tokenizer.json, whose greedy token after "a" is "b", and after "b", "c"."""
    config = toy.LLAMA | {"num_hidden_layers": 1, "tie_word_embeddings": False}
    toy.write_checkpoint(folder, config, toy.chain_tensors(config, [0, 1, 2]))
    library = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 2}, []))
    library.decoder = tokenizers.decoders.ByteLevel()
    library.save(str(folder / "tokenizer.json"))
    return folder


def test_a_fresh_install_runs_the_demo_and_a_hub_model_with_a_json_tokenizer(tmp_path, monkeypatch):
    call(*UV, "build", "--out-dir", tmp_path, ROOT)  # from the sdist, so that is tested too
    [wheel] = tmp_path.glob("*.whl")
    venv = tmp_path / "venv"
    call(*UV, "venv", "--python", sys.executable, venv, cwd=tmp_path)
    call(*UV, "pip", "install", "--python", venv, wheel, cwd=tmp_path)
    script = venv / "bin" / "kdtree-jax"
    assert call(script, "--version").stdout == f"kdtree-jax {__version__}\n"

    flags = "--max-tokens", "8", "--tree-budget", "15", "--show-tree"
    result = call(script, "generate", *flags, cwd=tmp_path)
    assert result.stdout.strip()
    assert "round 1: emitted" in result.stderr and "acceptance length" in result.stderr

    # Converting it runs the newest huggingface_hub and Orbax as well.
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.publish("toy/chain", chain_model(tmp_path / "chain"))
        hub.is_mirror = True
        convert = "convert", "--hf-path", "toy/chain", "--output", "converted"
        call(script, *convert, cwd=tmp_path, **hub.environment)
    flags = "--model", "converted", "-p", "a", "--max-tokens", "2", "--tree-budget", "0"
    assert call(script, "generate", *flags, cwd=tmp_path).stdout == "bc\n"


def test_a_git_install_holds_the_packages_and_the_demo(tmp_path):
    site = tmp_path / "site"
    install = "pip", "install", "--no-deps", "--python", sys.executable, "--target", site
    call(*UV, *install, f"git+{ROOT.as_uri()}")
    installed = {path.name for path in site.iterdir() if path.is_dir() and "." not in path.name}
    assert installed == {"bin", "kdtree_jax", "pallas_kernels"}

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*")}

    assert files(site / "kdtree_jax" / "checkpoints") == files(ROOT / "checkpoints")
