"""Turns the user's options into a checked plan, and checks prompts against it. Nothing loads."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.tree_shape import TreeShape
from kdtree_jax.decode.weights import Weights
from kdtree_jax.engine.buckets import CPU_BUDGETS, GPU_BUDGETS, Buckets
from kdtree_jax.engine.engine import Engine, RoundObserver
from kdtree_jax.errors import UserError, require_int
from kdtree_jax.llm.job import Task
from kdtree_jax.loading.blueprint import Blueprint, ModelOptions
from kdtree_jax.loading.device_memory import DeviceMemory
from kdtree_jax.loading.memory_plan import MemoryPlan
from kdtree_jax.sharding import make_mesh
from kdtree_jax.text import Tokenizer
from kdtree_jax.text.chat import Message, text_messages
from kdtree_jax.text.files import NO_TOKENIZER
from pallas_kernels.tree_build.frontier import MAX_BUDGET

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Setup:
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
    ) -> "Setup":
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

    def require_tokenizer(self) -> Tokenizer:
        if self.blueprint.tokenizer is None:
            raise UserError(
                f"{self.blueprint.target_source.folder} {NO_TOKENIZER}, "
                "so prompts and stops must be given as token ids"
            )
        return self.blueprint.tokenizer

    def task(self, prompt: Prompt, params: SamplingParams, label: str = "the prompt") -> Task:
        self._token_ids(params.stop_token_ids, "each of stop_token_ids")
        if params.stop:
            self.require_tokenizer()
        return Task(self._prompt_ids(prompt, label), params)

    def chat_task(
        self, messages: Sequence[Message], params: SamplingParams, thinking: bool
    ) -> Task:
        label, messages = "the conversation", text_messages(messages)
        for index, role in enumerate(message["role"] for message in messages):
            # Templates take a role that they do not know for the system's, or drop its message.
            if not re.fullmatch("[a-z_]+", role):
                raise UserError(f"message {index} has the role {role!r}; write it like 'user'")
        # A template may leave out most of an assistant's turn.
        shown = (m.get("content") or "" for m in messages if m["role"] != "assistant")
        self._refuse_far_too_long(sum(map(len, shown)), label)
        ids = self.require_tokenizer().apply_chat_template(messages, thinking=thinking)
        return self.task(ids, params, label)._replace(chat=True)

    def _prompt_ids(self, prompt: Prompt, label: str) -> list[int]:
        ids: Any = prompt
        if isinstance(prompt, str):
            self._refuse_far_too_long(len(prompt), label)
            ids = self.require_tokenizer().encode(prompt)
        if hasattr(ids, "__array__"):
            ids = np.asarray(ids).tolist()
        if not isinstance(ids, list | tuple | range):
            raise UserError(f"{label} must be a string or a list of token ids, got {prompt!r}")
        if not ids:
            raise UserError(f"{label} is empty; give at least one token")
        if len(ids) >= (context := self.plan.max_model_len):
            raise UserError(
                f"{label} has {len(ids)} tokens, which leaves no room for output in the context "
                f"of {context} (max_model_len); shorten it"
            )
        return self._token_ids(ids, f"each token id of {label}")

    def _refuse_far_too_long(self, characters: int, label: str) -> None:
        """Spares the time that it takes to encode a huge text."""
        context = self.plan.max_model_len
        if characters > context * self.require_tokenizer().longest_token:
            raise UserError(
                f"{label} has {characters:,} characters, more than the context of {context} tokens "
                "(max_model_len) can hold; shorten it"
            )

    def _token_ids(self, ids: Sequence[int], label: str) -> list[int]:
        highest = self.blueprint.target.config.vocab_size - 1
        return [require_int(label, token_id, 0, highest) for token_id in ids]
