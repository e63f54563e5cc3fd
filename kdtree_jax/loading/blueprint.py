"""Everything that can be known and checked about a model before any weight is read."""

import warnings
from dataclasses import dataclass
from functools import cached_property

import jax

from kdtree_jax.decode.weights import Weights, kernel_backends
from kdtree_jax.drafters import build_drafter, read_drafter_config
from kdtree_jax.drafters.dflash import DFlash
from kdtree_jax.drafters.dflash_variants import warn_of_unread_files
from kdtree_jax.drafters.ngram import NGRAM, NgramConfig
from kdtree_jax.drafters.protocol import Drafter, DrafterConfig
from kdtree_jax.errors import UserError
from kdtree_jax.fields import Fields
from kdtree_jax.images.reader import ImageReader
from kdtree_jax.images.sizing import Sizing
from kdtree_jax.layers.runtime import Runtime
from kdtree_jax.loading.dummy import random_arrays
from kdtree_jax.loading.fingerprint import Fingerprint
from kdtree_jax.loading.locate import Source, locate
from kdtree_jax.loading.transfer import filled, load_onto, open_checkpoint
from kdtree_jax.loading.vision import lacks_tower
from kdtree_jax.options import DEMO, Options
from kdtree_jax.sharding import choose_shards, make_mesh
from kdtree_jax.targets import read_target_config
from kdtree_jax.targets.protocol import Target, TargetConfig
from kdtree_jax.text import Tokenizer, read_tokenizer
from kdtree_jax.text.grammar.compiler import GrammarCompiler
from pallas_kernels import backends
from pallas_kernels.backends import Fallback
from pallas_kernels.fp8 import rows as fp8_rows

_HEAVY_OPS = ("verify_attention", "grouped_attention", "routed_experts")


@dataclass(frozen=True)
class Blueprint:
    """The models here are empty: their weights are declared, not loaded."""

    target: Target
    drafter: Drafter | None
    tokenizer: Tokenizer | None
    stop_token_ids: tuple[int, ...]
    target_source: Source
    draft_source: Source | None  # None if no drafter is loaded, or it has no weights
    dummy: bool
    images: ImageReader | None = None  # if the target has its vision tower
    why_no_images: str = ""

    @classmethod
    def read(cls, options: Options, *, with_drafter: bool = True) -> "Blueprint":
        source = locate(options.model, revision=options.revision)
        config = read_target_config(source.config())
        if options.context_parallel and not config.has_latent_cache:
            raise UserError(
                f"context_parallel needs a model with MLA, and {source.name} has none; "
                "the devices already split its cache by key-value heads"
            )
        if (fp8 := options.kv_cache_dtype == "fp8") and not config.has_latent_cache:
            raise UserError(
                f"kv_cache_dtype fp8 needs a model with MLA, and {source.name} has none; use auto"
            )
        draft_source, draft_config = (
            _read_drafter(options, config) if with_drafter else (None, None)
        )

        tokenizer = read_tokenizer(source.folder, options.chat_template)
        generation = Fields.read(source.folder / "generation_config.json", optional=True)
        stop_ids = {*config.stop_token_ids, *generation.integers("eos_token_id", ())}
        if tokenizer is not None and tokenizer.eos_token_id is not None:
            stop_ids.add(tokenizer.eos_token_id)

        dtype = options.dtype
        if dtype == "auto":
            dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
        split_sizes = _split_sizes(config, draft_config)
        shards = choose_shards(options.tensor_parallel_size, jax.device_count(), split_sizes)
        runtime = Runtime(dtype, shards, options.kernel_backend, options.context_parallel, fp8)
        target = config.build(runtime)
        layout = target.cache_layout()
        if layout.fp8_rank is not None and not fp8_rows.can_hold(layout.width, layout.fp8_rank):
            raise UserError(
                "kv_cache_dtype fp8 needs an even kv_lora_rank and a qk_rope_head_dim of at least "
                f"{fp8_rows.EXPONENT_BITS}; use auto for {source.name}"
            )
        if why_no_images := _why_no_images(options, source, target):
            target = target.without_vision()
        images = None
        if (vision := target.config.vision) is not None:
            images = ImageReader(Sizing.read(source.folder, vision.patch_size))
        return cls(
            target=target,
            drafter=None if draft_config is None else build_drafter(draft_config, runtime),
            tokenizer=tokenizer,
            stop_token_ids=tuple(sorted(stop_ids)),
            target_source=source,
            draft_source=draft_source,
            dummy=options.load_format == "dummy",
            images=images,
            why_no_images=why_no_images,
        )

    @cached_property
    def grammars(self) -> GrammarCompiler | None:
        if self.tokenizer is None:
            return None
        return GrammarCompiler(self.tokenizer, self.target.config.vocab_size, self.stop_token_ids)

    def split_sizes(self) -> dict[str, int]:
        return _split_sizes(
            self.target.config, None if self.drafter is None else self.drafter.config
        )

    def check_context(self, tokens: int) -> None:
        """Warns if a request may grow longer than the drafter was made for."""
        limit = None if self.drafter is None else self.drafter.config.max_positions
        if limit is not None and tokens > limit:
            warnings.warn(
                f"a request may pass the drafter's max_position_embeddings of {limit:,} tokens; "
                "the output stays exact, but fewer drafts may be accepted from there on",
                stacklevel=1,
            )

    def kernel_backends(self) -> dict[str, str]:
        return kernel_backends(self.target, self.drafter)

    def warn_of_slow_ops(self) -> None:
        """On a GPU, attention and the experts take several times longer in XLA."""
        for op, backend in self.kernel_backends().items():
            if op in _HEAVY_OPS and isinstance(backend, Fallback) and backends.gpu_generation():
                problem = f"{op} runs in XLA, which is several times slower than its GPU kernel"
                warnings.warn(f"{problem}: {backend.reason}", stacklevel=1)

    def load(self, fingerprint: Fingerprint | None = None) -> Weights:
        """`fingerprint` is given the target's weights as they are read."""
        self.warn_of_slow_ops()
        mesh = make_mesh(self.target.runtime.shards)
        target = self.target
        drafter = self.drafter
        if self.dummy:
            models = target, drafter
            target, drafter = filled(models, random_arrays(models, mesh), mesh)
        else:
            # The drafter is small, so its faults show before the target's long download starts.
            if isinstance(drafter, DFlash) and self.draft_source is not None:
                reader = open_checkpoint(self.draft_source, drafter)
                drafter = load_onto(reader, mesh, "Loading the drafter")
            reader = open_checkpoint(self.target_source, target)
            target = load_onto(reader, mesh, "Loading the target", fingerprint)
        return Weights(target, drafter, mesh, self.stop_token_ids)


def _why_no_images(options: Options, source: Source, target: Target) -> str:
    if target.config.vision is None:
        return "this model has no vision tower"
    if options.language_model_only:
        return "language_model_only is set"
    if options.load_format != "dummy" and lacks_tower(source, target):
        return "this checkpoint lacks the vision tower; use or convert Moonshot's own files"
    return ""


def _split_sizes(target: TargetConfig, drafter: DrafterConfig | None) -> dict[str, int]:
    return target.split_sizes() | ({} if drafter is None else drafter.split_sizes())


def _read_drafter(options: Options, target: TargetConfig) -> tuple[Source | None, DrafterConfig]:
    if (name := options.draft_model) is None:
        name = DEMO if options.model == DEMO else NGRAM
    switches = options.draft_causal, options.draft_rope_amplitude
    if name == NGRAM:
        if options.draft_revision is not None:
            raise UserError("draft_revision needs a hub id as the draft_model")
        if switches != (None, None):
            raise UserError("draft_causal and draft_rope_amplitude need a DFlash draft_model")
        return None, NgramConfig()
    source = locate(name, demo_part="drafter", revision=options.draft_revision)
    config = read_drafter_config(source.config()).with_switches(*switches)
    config.check_fits(target)
    warn_of_unread_files(source.name, source.has)
    return source, config
