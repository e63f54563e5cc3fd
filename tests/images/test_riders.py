from kdtree_jax import SamplingParams
from tests.support import engines, seeing
from tests.support.seeing import picture, prompt


def test_a_stream_rides_along_in_passes_with_images(folder):
    prompts = [prompt(3, picture(50, 130), 2), prompt(130, picture(300, 190, 1), 9)]
    params = SamplingParams(max_tokens=20, logprobs=0, ignore_eos=True)
    with engines.mixing():
        llm = seeing.engine(folder, tensor_parallel_size=1, tree_budget=3, max_cache_tokens=640)
    with llm, engines.counted_riders() as riders:
        completions = llm.generate(prompts, params)
    assert sum(riders) > 1
    for given, completion in zip(prompts, completions, strict=True):
        seeing.assert_right(given, completion)
