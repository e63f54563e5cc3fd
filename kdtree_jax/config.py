"""Turns the user's options into a checked plan. Nothing loads."""

from dataclasses import dataclass, replace

from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.decode.weights import Weights
from kdtree_jax.errors import UserError, require_int
from kdtree_jax.inputs import InputProcessor
from kdtree_jax.layers.cache import pages_for
from kdtree_jax.layers.parameter import bytes_per_device, named_parameters
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.loading.memory_plan import MemoryPlan, Passes
from kdtree_jax.loading.offload_plan import OffloadPlan
from kdtree_jax.options import Options
from kdtree_jax.runner.all_reduce import plan_fast_all_reduce
from kdtree_jax.runner.buckets import CPU_BUDGETS, LONG_PASS, Buckets, gpu_budgets
from kdtree_jax.runner.model_runner import ModelRunner
from kdtree_jax.scheduler.pass_budget import LEAST_FILL
from kdtree_jax.sharding import make_mesh
from kdtree_jax.targets.protocol import Target

# With fewer experts on a device, reading them takes too little time to be worth avoiding.
_LEAST_EXPERT_BYTES = 2**30


@dataclass(frozen=True)
class EngineConfig:
    blueprint: Blueprint
    buckets: Buckets
    plan: MemoryPlan
    prefix_caching: bool = True
    capture_collectives: bool = False

    @classmethod
    def make(cls, options: Options, *, memory: DeviceMemory | None = None) -> "EngineConfig":
        """With `memory`, plans for devices that need not be here."""
        fixed = None if isinstance(options.tree_budget, str) else options.tree_budget
        draft_topk = options.draft_topk
        max_model_len = options.max_model_len
        max_num_seqs = options.max_num_seqs
        max_cache_tokens = options.max_cache_tokens

        blueprint = Blueprint.read(options, with_drafter=fixed != 0)
        config = blueprint.target.config
        if max_model_len is not None:
            require_int("max_model_len", max_model_len, 2, config.max_positions)
        if max_cache_tokens is not None and max_cache_tokens < (max_model_len or 0):
            raise UserError(
                f"max_cache_tokens ({max_cache_tokens}) must be at least max_model_len "
                f"({max_model_len}), so that the longest request fits"
            )
        is_here = memory is None
        if memory is None:
            blueprint.kernel_backends()  # a back end that cannot run should not cost a download
            memory = DeviceMemory.here(make_mesh(blueprint.target.runtime.shards).size)
        on_gpu = memory.fraction is not None
        budgets: tuple[int, ...] = CPU_BUDGETS if fixed is None else (fixed,)
        if on_gpu and fixed is None and blueprint.drafter is not None:
            budgets = gpu_budgets(blueprint.drafter.depth)
        buckets = Buckets.make(
            {TreeShape.fit(b, draft_topk, blueprint.drafter, config.vocab_size) for b in budgets},
            context=max_model_len or config.max_positions,
            max_num_seqs=max_num_seqs,
            on_gpu=on_gpu,
            shards=blueprint.target.runtime.shards,
        )
        bound_by_experts = on_gpu and _has_large_experts(blueprint.target)
        if bound_by_experts and fixed is None:
            buckets = replace(buckets, expert_share=config.expert_share)
        if bound_by_experts:
            buckets = buckets.with_riders()
        if blueprint.images is not None:
            buckets = buckets.with_images(blueprint.images.sizing.most_tokens)
        offloading = None
        if size := options.kv_offloading_size:
            tiles = buckets.usual_tiles
            offloading = OffloadPlan.make(size, blueprint, pass_pages=tiles, on_gpu=on_gpu)
            if is_here:
                offloading.require_room()
        plan = MemoryPlan.make(
            blueprint,
            memory,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_cache_tokens=max_cache_tokens,
            passes=Passes(
                largest=buckets.tokens_a_pass,
                round_nodes=sum(size.nodes for size in buckets.round_sizes),
                image_tokens=max(buckets.image_tokens, default=0),
                image_rows=buckets.image_rows,
                long=LONG_PASS,
                offloading=offloading,
            ),
        )
        has_long_prompts = plan.max_model_len > LEAST_FILL * LONG_PASS
        if bound_by_experts and has_long_prompts and plan.pages >= pages_for(LONG_PASS):
            plan = plan.with_long_pass(may_shrink=max_cache_tokens is None)
        if plan.has_long_pass:
            buckets = buckets.with_long_pass()
        if not options.capture_collectives:  # a graph cannot capture XLA's all-reduce kernel
            fast = plan_fast_all_reduce(blueprint, buckets, memory)
            buckets = replace(buckets, fast_all_reduce=tuple(fast))
            plan = replace(plan, scratch=sum(fast.values()))
        return cls(
            blueprint, buckets, plan, options.enable_prefix_caching, options.capture_collectives
        )

    @property
    def shape(self) -> TreeShape:
        """The largest tree."""
        return self.buckets.shapes[-1]

    def make_runner(self, weights: Weights, *, with_trees: bool = False) -> ModelRunner:
        return ModelRunner(
            weights,
            self.buckets,
            pages=self.plan.pages,
            max_model_len=self.plan.max_model_len,
            with_trees=with_trees,
            capture_collectives=self.capture_collectives,
            grammars=self.blueprint.grammars,
            offloading=self.plan.offloading,
        )

    @property
    def inputs(self) -> InputProcessor:
        return InputProcessor(self.blueprint, self.plan.max_model_len)


def _has_large_experts(target: Target) -> bool:
    experts = [weight for weight in named_parameters(target).values() if "experts" in weight.axes]
    return bytes_per_device(experts, target.runtime.shards) >= _LEAST_EXPERT_BYTES
