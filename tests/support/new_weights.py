"""Other weights for the toy target, and a look at those that an engine holds."""

from collections import UserDict

import numpy as np

from kdtree_jax.layers.parameter import named_parameters
from tests.support import engines, toy

OLD = toy.target_tensors()
# Reversing each tensor's rows gives other weights of the same kind.
NEW = {name: a if name.endswith("_shape") else a[::-1].copy() for name, a in OLD.items()}
NORM, HEAD = "model.norm.weight", "lm_head.weight"


class FailingMidway(UserDict):
    """Both its arrays are checked, and one is replaced."""

    def __init__(self):
        super().__init__({name: NEW[name] for name in (HEAD, NORM)})
        self.reads = 0

    def __getitem__(self, name):
        self.reads += 1
        if self.reads == 4:
            raise OSError("the disk is gone")
        return super().__getitem__(name)


def arrays_of(llm):
    weights = engines.when_idle(llm, lambda loop: named_parameters(loop.runner.weights))
    return {name: weight[...] for name, weight in weights.items()}


def assert_same_weights(llm, other):
    ours, theirs = arrays_of(llm), arrays_of(other)
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
        assert array.dtype == theirs[name].dtype, name
        assert array.sharding.is_equivalent_to(theirs[name].sharding, array.ndim), name
        np.testing.assert_array_equal(array, theirs[name], name)
