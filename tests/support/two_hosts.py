"""What each of two processes runs for tests/engine/test_hosts.py. It prints one JSON object."""

import json
import os
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from queue import SimpleQueue
from unittest import mock

import jax
import numpy as np
from jax.experimental import multihost_utils

from kdtree_jax import LLM, SamplingParams
from kdtree_jax.client.call import Call
from kdtree_jax.client.output import OutputProcessor
from kdtree_jax.engine.auto.tuner import TreeChoice, Tuner
from tests.support import engines, toy

PROMPTS = [toy.prompt(length, seed=length) for length in (190, 120, 60, 3, 130, 190)]
EACH = [
    SamplingParams(max_tokens=limit, temperature=1, seed=limit, ignore_eos=True)
    for limit in (10, 90, 80, 20, 70, 30)
]
CONSTRAINED = SamplingParams(regex="[a-z]{9}-[0-9]{9}", temperature=1, seed=1)
THINKING = [1, toy.SPECIAL_IDS["<think>"]]
BRIEFLY = SamplingParams(max_tokens=8, thinking_token_budget=3, ignore_eos=True)


@contextmanager
def steps_in_flight_as_calls_end(engine):
    counts = []
    finish = engine.inbox.finish

    def counting(*arguments):
        counts.append(len(engine.loop._pipeline.steps))
        finish(*arguments)

    with mock.patch.object(engine.inbox, "finish", counting):
        yield counts


def same_calls(llm):
    """More than the slots and pages hold, with a dropped stream and a stop string."""
    seen = {}
    stream = llm.stream_generate(PROMPTS[3], replace(EACH[3], max_tokens=300))
    next(stream)
    with engines.counted_riders() as seen["riders"]:
        completions = llm.generate(PROMPTS, EACH)
    del stream
    seen["overload"] = [each.token_ids for each in completions]
    seen["preemptions"] = sum(each.stats.preemptions for each in completions)
    stop = replace(EACH[1], stop=completions[1].text[5:7])
    with steps_in_flight_as_calls_end(llm._client.engine) as seen["in flight"]:
        seen["stopped"] = llm.generate([PROMPTS[1]], stop)[0].token_ids
    seen["own collective"] = multihost_utils.process_allgather(np.int32(1)).tolist()
    seen["unseeded"] = llm.generate([[1]], replace(EACH[0], seed=None))[0].token_ids
    llm.pause("wait")
    llm.resume()
    seen["thought"] = llm.generate([THINKING], BRIEFLY)[0].token_ids
    return seen


def return_from_the_host(llm):
    """The longest prompt takes the whole pool. Under `auto`, a clock would decide the rounds."""
    params = replace(EACH[0], logprobs=True, cache_salt="cold")
    prompts = PROMPTS[0], toy.prompt(380), PROMPTS[0]
    with mock.patch.object(Tuner, "choose", return_value=TreeChoice(7)):
        cold, _, back = (llm.generate([prompt], params)[0] for prompt in prompts)
    runs = [(c.token_ids, c.stats.rounds, c.logprobs, c.stats.cached_tokens) for c in (cold, back)]
    return {"cold and back": runs}


def different_calls(llm, rank):
    errors = []
    for prompts, params in ([[1 + rank]], EACH[0]), ([[1]], EACH[rank]), ([[1]] * (1 + rank), None):
        try:
            llm.generate(prompts, params)
        except ValueError as error:
            errors.append(str(error))
    return {"errors": errors, "afterwards": llm.generate([PROMPTS[0]], EACH[0])[0].token_ids}


def first_process_alone(llm):
    """As a server does. Its callers give up at moments that the other process cannot know."""
    client = llm._client
    for patience in 0.0, 0.002, 0.02:
        impatient = Call(client.engine, lambda _: None, on_every_host=False)
        impatient.submit([client.config.inputs.request(PROMPTS[4], EACH[4])] * 3)
        time.sleep(patience)
        impatient.close()
    seen = {"alone": alone(client, EACH[0]), "constrained": alone(client, CONSTRAINED)}
    seen |= updates_alone(client)
    llm.close()
    return seen


def updates_alone(client):
    """As the control routes do. Only this process has the folder "mine"."""
    engine, updates = client.engine, client.weight_updates
    deliveries = SimpleQueue()
    engine.pause("keep", on_every_host=False).result()
    request = client.config.inputs.request(PROMPTS[0], EACH[0])
    Call(engine, deliveries.put, on_every_host=False).submit([request])
    refusal = updates.apply(updates.open("mine", None), on_every_host=False).result()
    version = updates.apply(updates.open("../floats", None), on_every_host=False).result()
    engine.resume(on_every_host=False).result()
    return {"refusal": str(refusal), "version": version, "updated": read(request, deliveries)}


def alone(client, params):
    deliveries = SimpleQueue()
    request = client.config.inputs.request(PROMPTS[0], params)
    Call(client.engine, deliveries.put, on_every_host=False).submit([request])
    return read(request, deliveries)


def read(request, deliveries):
    output = OutputProcessor(request, None)
    while output.finish_reason is None:
        output.add(*deliveries.get())
    return output.token_ids


def main(port, rank, target, drafter, folder):
    os.chdir(f"{folder}/{rank}")
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, rank)
    options = {"dtype": "float32", "max_num_seqs": 2, "max_cache_tokens": toy.CONTEXT}
    with engines.mixing():
        llm = LLM(target, drafter, tensor_parallel_size=2, kv_offloading_size=0.1, **options)
    seen = same_calls(llm) | return_from_the_host(llm) | different_calls(llm, rank)
    if rank == 0:
        seen |= first_process_alone(llm)
    llm._client.engine.join()
    print(json.dumps(seen))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
