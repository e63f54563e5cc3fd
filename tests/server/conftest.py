import copy
import time

import pytest

from kdtree_jax import LLM
from kdtree_jax.engine.engine import Engine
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
        # A lone request runs in a batch of two as well, which halves what there is to compile.
        vars(llm._config.buckets)["batch_for"] = lambda rows: 2
        llm.warm_up()
        yield llm


@pytest.fixture(scope="session")
def shared_server(llm):
    with serving(llm._client, api_keys=("secret", "another")) as remote:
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
    monkeypatch.setattr("kdtree_jax.client.async_submission._LEAST_SECONDS_BETWEEN_READS", 0)
    step = EngineLoop.step
    monkeypatch.setattr(EngineLoop, "step", lambda loop: time.sleep(0.03) or step(loop))


@pytest.fixture
def spare_client(llm, monkeypatch):
    """An engine that may die. It borrows the shared one's programs, and must not release them."""
    runner = llm._client.engine.loop.runner
    monkeypatch.setattr(runner, "on_progress", runner.on_progress)  # a new engine replaces it
    monkeypatch.setattr(runner, "release", lambda: None)
    client = copy.copy(llm._client)
    client._engine = Engine(runner)
    yield client
    client.engine.close()  # the copy may hold a `close` that is bound to the original
