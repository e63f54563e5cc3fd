import pytest

from kdtree_jax.config import EngineConfig
from kdtree_jax.images import decoding
from kdtree_jax.options import Options
from tests.support import seeing
from tests.support.engines import assert_nothing_is_left


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return seeing.write(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="session")
def shared_llm(folder):
    """It drafts, and has too few pages for two long requests."""
    cache = {"max_cache_tokens": 640, "kv_offloading_size": 0.25}
    with seeing.engine(folder, tensor_parallel_size=1, tree_budget=3, **cache) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    shared_llm.reset_prefix_cache()
    yield shared_llm
    assert_nothing_is_left(shared_llm)


@pytest.fixture
def inputs(folder):
    """They need no weights and no engine, and remember no image yet."""
    return EngineConfig.make(Options(folder, tensor_parallel_size=1)).inputs


@pytest.fixture
def decodes(monkeypatch):
    """The size of each image that is decoded."""
    sizes, decode = [], decoding.as_on_screen
    monkeypatch.setattr(decoding, "as_on_screen", lambda i: sizes.append(i.size) or decode(i))
    return sizes
