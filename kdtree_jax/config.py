"""Turns the user's options into a checked plan. Nothing loads."""

from dataclasses import dataclass

from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.decode.weights import Weights
from kdtree_jax.engine.buckets import CPU_BUDGETS, GPU_BUDGETS, Buckets
from kdtree_jax.engine.engine import Engine, RoundObserver
from kdtree_jax.errors import require_int
from kdtree_jax.inputs import InputProcessor
from kdtree_jax.loading.blueprint import Blueprint, ModelOptions
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.loading.memory_plan import MemoryPlan
from kdtree_jax.sharding import make_mesh
from pallas_kernels.tree_build.frontier import MAX_BUDGET


@dataclass(frozen=True)
class EngineConfig:
    blueprint: Blueprint
    buckets: Buckets
    plan: MemoryPlan

    @classmethod
    def make(
        cls,
        options: ModelOptions,
        *,
        tree_budget: int | str = "auto",
        draft_topk: int | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = 32,
        memory: DeviceMemory | None = None,
    ) -> "EngineConfig":
        """With `memory`, plans for devices that need not be here."""
        fixed = (
            None
            if tree_budget == "auto"
            else require_int("tree_budget", tree_budget, 0, MAX_BUDGET)
        )
        if draft_topk is not None:
            require_int("draft_topk", draft_topk, 1)
        require_int("max_num_seqs", max_num_seqs, 1)

        blueprint = Blueprint.read(options, with_drafter=fixed != 0)
        config = blueprint.target.config
        if max_model_len is not None:
            require_int("max_model_len", max_model_len, 2, config.max_positions)
        if memory is None:
            blueprint.kernel_backends()  # a back end that cannot run should not cost a download
            memory = DeviceMemory.here(make_mesh(blueprint.target.runtime.shards).size)
        on_gpu = memory.fraction is not None
        budgets = (GPU_BUDGETS if on_gpu else CPU_BUDGETS) if fixed is None else (fixed,)
        buckets = Buckets.make(
            {TreeShape.fit(b, draft_topk, blueprint.drafter, config.vocab_size) for b in budgets},
            context=max_model_len or config.max_positions,
            max_num_seqs=max_num_seqs,
            on_gpu=on_gpu,
        )
        plan = MemoryPlan.make(
            blueprint,
            memory,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            tokens_a_pass=buckets.tokens_a_pass,
        )
        return cls(blueprint, buckets, plan)

    @property
    def shape(self) -> TreeShape:
        """The largest tree."""
        return self.buckets.shapes[-1]

    def make_engine(self, weights: Weights, observer: RoundObserver | None = None) -> Engine:
        return Engine(
            weights,
            self.buckets,
            pages=self.plan.pages,
            max_model_len=self.plan.max_model_len,
            observer=observer,
        )

    @property
    def inputs(self) -> InputProcessor:
        return InputProcessor(self.blueprint, self.plan.max_model_len)
