import time

import pytest

from kdtree_jax import LLM
from kdtree_jax.engine.loop import EngineLoop
from tests.support import scripted_model
from tests.support.engines import assert_nothing_is_left
from tests.support.servers import serving


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    return scripted_model.write(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def llm(scripted_folder):
    options = {"dtype": "float32", "tensor_parallel_size": 1, "tree_budget": 3, "max_num_seqs": 2}
    with LLM(scripted_folder, **options) as llm:
        llm.warm_up()
        yield llm


@pytest.fixture(scope="session")
def shared_server(llm):
    with serving(llm._client, api_key="secret") as remote:
        yield remote


@pytest.fixture
def remote(shared_server, llm):
    """Each test starts with an empty prefix cache, and must compile nothing and leave nothing."""
    llm.reset_prefix_cache()
    programs = len(llm._client.engine.loop.runner.programs.compiled)
    yield shared_server
    assert_nothing_is_left(llm)
    assert len(llm._client.engine.loop.runner.programs.compiled) == programs


@pytest.fixture
def slow_steps(monkeypatch):
    """An endless output then outlasts any wait of a test, and each step is a chunk of its own."""
    step = EngineLoop.step
    monkeypatch.setattr(EngineLoop, "step", lambda loop: time.sleep(0.03) or step(loop))
