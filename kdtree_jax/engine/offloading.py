"""Makes the copies to and from host memory that the scheduler plans, and sees them arrive."""

from collections import deque
from itertools import takewhile

import jax

from kdtree_jax.hosts.agreement import Decide
from kdtree_jax.loading.offload_plan import LOADS_A_STEP, MOST_FETCHES, OffloadPlan
from kdtree_jax.runner import pinned
from kdtree_jax.runner.block_steps import LoadStep, SaveStep
from kdtree_jax.runner.model_runner import ModelRunner
from kdtree_jax.scheduler.host_pages import Copies, HostPages
from pallas_kernels.attention.geometry import PAGE_SIZE


class Offloader:
    """Any thread may read its counts, which are since the engine started."""

    def __init__(self, runner: ModelRunner, plan: OffloadPlan, decide: Decide) -> None:
        self.pages = HostPages(plan.blocks, block_pages=plan.block_pages, most_fetches=MOST_FETCHES)
        self.saved_bytes = self.fetched_bytes = 0  # on this host
        self.loaded_tokens = 0
        self._runner = runner
        self._plan = plan
        self._decide = decide
        self._saving = deque[list[jax.Array]](maxlen=plan.most_saves)
        if plan.on_gpu:
            pinned.reserve(plan.regions, runner.weights.mesh)

    def note_arrivals(self, *, wait: bool) -> None:
        """Process 0's copies decide, since all hosts must plan the same steps. Another host's were
        sent at the same time. If one is late, its device waits for it before the load."""
        if not (oldest := [each.contents for each in self.pages.on_their_way[:LOADS_A_STEP]]):
            return
        if wait:
            jax.block_until_ready(oldest)
        [count] = self._decide(lambda: [len(list(takewhile(lambda a: a.is_ready(), oldest)))])
        self.pages.arrive(count)

    def send(self, copies: Copies) -> jax.Array:
        """Returns an array that is ready when the device has run their steps."""
        runner = self._runner
        save, load = SaveStep(self._plan.block_pages), LoadStep(self._plan.block_pages)
        report = runner.state.block
        for block, pages in copies.saves.items():
            if len(self._saving) == self._saving.maxlen:  # the plan has no memory for more
                jax.block_until_ready(self._saving.popleft())
            report = runner.run(save, save.inputs(dict(enumerate(pages))))
            block.contents = pinned.to_host(report)
            self._saving.append(block.contents)
        for fetch in copies.fetches:
            fetch.contents = pinned.to_devices(fetch.block.contents, like=runner.state.block)
        for fetch in copies.loads:
            runner.state = runner.state._replace(block=fetch.contents)
            report = runner.run(load, load.inputs(fetch.pages))
            self.loaded_tokens += len(fetch.pages) * PAGE_SIZE
        block_bytes = self._plan.block_bytes * self._plan.devices
        self.saved_bytes += len(copies.saves) * block_bytes
        self.fetched_bytes += len(copies.fetches) * block_bytes
        return report

    def clear(self) -> None:
        """Also after a failed step, whose error would be in the blocks that were saved after it."""
        self.pages.clear()
        self._saving.clear()
