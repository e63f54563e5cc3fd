"""One caller's unfinished outputs. It fills them from the engine's deltas."""

from collections.abc import Callable, Sequence
from itertools import count

from kdtree_jax.client.call import Call
from kdtree_jax.client.output import OutputProcessor
from kdtree_jax.engine.delta import Delta

Delivery = list[Delta] | BaseException  # a step's deltas, or the error that ended the engine
# Called with an output, the delta that it just took, and how many of the delta's tokens it kept.
Observer = Callable[[OutputProcessor, Delta, int], None]


class Submission:
    def __init__(self, call: Call, observe: Observer) -> None:
        """Whatever `call` delivers must be passed to `receive`, in the caller's own thread."""
        self.unfinished: dict[int, OutputProcessor] = {}  # by their numbers in the call
        self._call = call
        self._observe = observe
        self._numbers = count()

    def submit(self, outputs: Sequence[OutputProcessor]) -> None:
        self._call.submit([output.request for output in outputs])
        self.unfinished |= {next(self._numbers): output for output in outputs}

    def receive(self, delivery: Delivery) -> None:
        if isinstance(delivery, BaseException):
            raise delivery
        for delta in delivery:
            if (output := self.unfinished.get(delta.request)) is None:
                continue
            kept_tokens = output.add(delta)
            if output.finish_reason is not None:
                del self.unfinished[delta.request]
                if delta.finish_reason is None:  # a stop string, which the engine cannot see
                    self._call.abort(delta.request)
            self._observe(output, delta, kept_tokens)
