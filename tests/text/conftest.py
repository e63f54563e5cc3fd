import os
from functools import cache
from pathlib import Path

import pytest

from kdtree_jax import load_tokenizer
from tests.support import families


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Makes a small tokenizer of a family, with our template for it or another."""

    @cache
    def family(name, template=None):
        folder = tmp_path_factory.mktemp(name)
        families.write_tokenizer(folder, name, template)
        return load_tokenizer(folder)

    return family


@pytest.fixture(scope="session")
def real_template(request):
    """Reads a family's own template, which we do not ship."""

    def real_template(name):
        if name == "kimi":
            return (request.getfixturevalue("kimi_files") / "chat_template.jinja").read_text()
        if not (folder := os.environ.get("KDTREE_TEMPLATES")):
            pytest.skip("set KDTREE_TEMPLATES to a folder with qwen3.jinja and llama3_1.jinja")
        return (
            Path(folder) / {"qwen3": "qwen3.jinja", "llama": "llama3_1.jinja"}[name]
        ).read_text()

    return real_template


@pytest.fixture(params=["ours", "real"])
def templated(request, family, real_template):
    """Like `family`, once with our template and once with the family's own."""
    return lambda name: family(name, real_template(name) if request.param == "real" else None)
