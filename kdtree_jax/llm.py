"""`LLM` and `load`."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import wraps
from textwrap import fill
from typing import Any, Concatenate, Self

from kdtree_jax.client.client import EngineClient
from kdtree_jax.client.completion import Completion
from kdtree_jax.config import EngineConfig
from kdtree_jax.decode.sampling_params import Sampling, SamplingParams, one_for_each
from kdtree_jax.decode.weights import Weights
from kdtree_jax.errors import UserError, blaming
from kdtree_jax.inputs import Prompt, is_list_of_conversations, prompt_list
from kdtree_jax.loading.new_weights import WeightSource
from kdtree_jax.options import DECLARATIONS, DEMO, ModelName, Options
from kdtree_jax.text.grammar.tool_choice import ToolChoice
from kdtree_jax.text.messages import Message
from kdtree_jax.text.tools.declarations import Tool
from kdtree_jax.text.transcript import Piece

_LOAD_OPTIONS = [name for name, declared in DECLARATIONS.items() if declared.shapes_weights]


def _document(summary: str, names: Iterable[str]) -> str:
    """A docstring that lists these options."""
    entries = (f"{name}: {DECLARATIONS[name].meaning}." for name in names)
    lines = (fill(entry, initial_indent=" " * 4, subsequent_indent=" " * 8) for entry in entries)
    return "\n".join([summary, "", "Args:", *lines])


def _taking_the_fields_of[**P](
    make: Callable[P, Options],
) -> Callable[[Callable[[Any, Options], None]], Callable[Concatenate[Any, P], None]]:
    """Gives `__init__(self, options)` the signature of `make`, for callers, help() and editors."""

    def decorate(init: Callable[[Any, Options], None]) -> Callable[Concatenate[Any, P], None]:
        @wraps(init)
        def with_fields(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> None:
            init(self, make(*args, **kwargs))

        vars(with_fields)["__signature__"] = inspect.signature(vars(make)["__init__"])
        return with_fields

    return decorate


class LLM:
    __doc__ = _document(
        "A target model and its drafter, loaded and ready to generate.", DECLARATIONS
    )

    @_taking_the_fields_of(Options)
    def __init__(self, options: Options) -> None:
        self._config = EngineConfig.make(options)
        self._client = EngineClient(self._config)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Sampling | None = None,
        *,
        allow_special: bool = False,
        sampling_params: Sampling | None = None,
    ) -> list[Completion]:
        """Continues each prompt as it stands, with no chat template.

        Args:
            prompts: a list of strings, of lists of token ids, or of vLLM's `{"prompt": ...}` and
                `{"prompt_token_ids": ...}`. A bare string or dict is one prompt.
            params: one `SamplingParams` for all prompts, or a list with one each.
            allow_special: read control strings such as `<|im_end|>` as control tokens, as a prompt
                that is already templated needs.
            sampling_params: vLLM's name for `params`.

        With `n`, a prompt's samples come next to each other in the list.
        If a prompt fails, the others still finish. The error has them in `completions`.
        """
        prompts = prompt_list(prompts)
        each = one_for_each(_either(params, sampling_params), len(prompts))
        requests = [
            self._config.inputs.request(*pair, f"prompt {index}", allow_special=allow_special)
            for index, pair in enumerate(zip(prompts, each, strict=True))
        ]
        return self._client.gather(requests, "prompt")

    def stream_generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        allow_special: bool = False,
        sampling_params: SamplingParams | None = None,
    ) -> Iterator[str]:
        """Yields `generate`'s text in pieces as rounds finish. Dropping it ends the request."""
        self._config.inputs.require_tokenizer()
        params = _for_a_stream(_either(params, sampling_params))
        request = self._config.inputs.request(prompt, params, allow_special=allow_special)
        return (event.text for event in self._client.stream([request]) if isinstance(event, Piece))

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        params: Sampling | None = None,
        thinking: bool = True,
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        sampling_params: Sampling | None = None,
    ) -> Any:
        """Answers a conversation. Reasoning and tool calls come apart from the answer's text.

        Returns a `Completion`, or a flat list of them for a list of conversations or with `n`.

        Args:
            messages: the conversation, as OpenAI's clients write it, or a list of them.
            tools: the functions that the model may call, in OpenAI's form.
            tool_choice: "auto" (the default), "none", "required", OpenAI's `allowed_tools`, or
                `{"type": "function", "function": {"name": ...}}`. A call always fits its tool.
            parallel_tool_calls: False allows at most one call.
            chat_template_kwargs: variables for the template, such as Kimi's `preserve_thinking`.
            continue_final_message: the model goes on with the last message, which is the
                assistant's; `partial` or `prefix` on that message does the same. The result holds
                only the new text.
        """
        batched = is_list_of_conversations(messages)
        conversations: Any = messages if batched else [messages]
        each = one_for_each(_either(params, sampling_params), len(conversations))
        options: Any = {
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "chat_template_kwargs": chat_template_kwargs,
            "continue_final_message": continue_final_message,
        }
        requests = []
        for index, pair in enumerate(zip(conversations, each, strict=True)):
            with blaming(f"conversation {index}") if batched else nullcontext():
                requests.append(self._config.inputs.chat_request(*pair, thinking, **options))
        completions = self._client.gather(requests, "conversation")
        return completions if batched or each[0].n > 1 else completions[0]

    def stream_chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams | None = None,
        thinking: bool = True,
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        sampling_params: SamplingParams | None = None,
    ) -> Iterator[Piece]:
        """Yields `chat`'s answer as deltas, each with `text`, `reasoning` and whole `tool_calls`.

        Dropping it ends the request.
        """
        if is_list_of_conversations(messages):
            raise UserError("stream_chat takes one conversation; use chat for several")
        params = _for_a_stream(_either(params, sampling_params))
        request = self._config.inputs.chat_request(
            messages,
            params,
            thinking,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
            continue_final_message=continue_final_message,
        )
        return (event for event in self._client.stream([request]) if isinstance(event, Piece))

    def update_weights(
        self,
        source: WeightSource | None = None,
        *,
        draft: WeightSource | None = None,
        version: str | None = None,
    ) -> None:
        """Replaces weights of the target, the drafter or both, and empties the prefix cache.

        It waits for the requests that are under way, unless they are paused. If it fails midway,
        requests are refused until another update has replaced all that this one meant to.

        Args:
            source, draft: a folder, or a mapping from some of the model's Hugging Face tensor
                names to numpy, JAX or PyTorch arrays.
            version: the new weights' name in `Completion.weight_versions`. By default it is the
                count of the target's updates.
        """
        updates = self._client.weight_updates
        updates.apply(updates.open(source, draft, version)).result()

    def pause(self, mode: str = "keep") -> None:
        """Returns once the devices are at rest. Other threads' later calls wait for `resume`.

        Args:
            mode: for the requests that are under way. "keep" holds them, and they go on after
                `resume`, with the weights of that time. "wait" lets them finish first. "abort"
                ends them with what they have, and the `finish_reason` "abort".
        """
        self._client.engine.pause(mode).result()

    def resume(self) -> None:
        """Ends a pause. After an update that failed midway it raises, and the pause goes on."""
        self._client.engine.resume().result()

    def warm_up(self) -> None:
        """Compiles and runs every program that requests can need, so that none waits later."""
        self._client.engine.warm_up()

    def reset_prefix_cache(self) -> None:
        """Waits for the requests that are under way, and then forgets every cached page."""
        self._client.engine.reset_prefix_cache()

    def close(self) -> None:
        """Ends unfinished requests with an error, and frees the devices' memory."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _for_a_stream(sampling: Sampling | None) -> SamplingParams:
    [params] = one_for_each(sampling, 1)
    if params.n > 1:
        raise UserError(f"n is {params.n}, but a stream is one sample; open one for each")
    return params


def _either(params: Sampling | None, sampling_params: Sampling | None) -> Sampling | None:
    if params is not None and sampling_params is not None:
        raise UserError("params and sampling_params are one argument; give only one")
    return sampling_params if params is None else params


def load(model: ModelName = DEMO, draft_model: ModelName | None = None, **options: Any) -> Weights:
    if unknown := sorted(options.keys() - _LOAD_OPTIONS):
        raise TypeError(f"load() got an unexpected keyword argument {unknown[0]!r}")
    # Planning for one request refuses weights that cannot fit before any is read.
    config = EngineConfig.make(Options(model, draft_model, max_num_seqs=1, **options))
    return config.blueprint.load()


load.__doc__ = _document(
    "Loads a target and its drafter as one pytree, for the pure functions.", _LOAD_OPTIONS
)
