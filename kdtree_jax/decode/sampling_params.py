"""What a request asks of the decode loop."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from kdtree_jax.decode import setting_checks as checks
from kdtree_jax.decode.seeds import require_seed, seed_words
from kdtree_jax.decode.setting_checks import INT32_MAX, require_number
from kdtree_jax.errors import UserError, require_bool, require_int

MAX_SAMPLES = 1024
_LARGE = 1e6  # scaling a logit by this, or by its inverse, cannot overflow float32
_CONSTRAINTS = "json_schema", "regex", "choice"
# Under jit these are arrays, as is the seed. The rest are static.
_NUMBERS = (
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "stop_token_ids", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "min_tokens"),
)
_STATIC = (
    *("stop", "logprobs", "prompt_logprobs", "n", "cache_salt", "regex", "choice"),
    *("include_stop_str_in_output", "truncate_prompt_tokens", "thinking_token_budget"),
    *("_lacks_seed", "_edits_logits", "_top_logprobs", "_schema_text"),
)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Settings for one request. It is a pytree, so it can be an argument of a jitted function.

    Attributes:
        max_tokens: the most tokens to generate. None runs to the end of the context.
        temperature: 0 is greedy decoding, which ignores the next four.
        top_p: keep the likeliest tokens that make up this share of what `top_k` left. 0 keeps
            only the likeliest.
        top_k: keep this many of the likeliest tokens. 0 or -1 keeps all.
        min_p: keep the tokens that are at least this share as likely as the likeliest.
        seed: makes the draws repeatable. The pure functions need one to sample. It is an integer
            or a JAX key, and may be traced.
        stop: strings that end the output and are left out of its text. Not for the pure functions.
        stop_token_ids: ids that end the output, besides the model's own.
        ignore_eos: go on past the model's own stop ids.
        logprobs: True or 0 reports the target's log-probability of each token, before penalties
            and temperature. 1 to 20 adds that many of the likeliest tokens.
        prompt_logprobs: the same for the prompt's tokens. `max_tokens` may then be 0.
        n: samples of the prompt. Sample i has the seed `seed + i`.
        presence_penalty: is taken from the logit of each token that the output has.
        frequency_penalty: the same, once for each time that it has it.
        repetition_penalty: scales down the logits of the prompt's and the output's tokens.
        logit_bias: is added to the logits of some token ids.
        min_tokens: nothing stops the output before it has this many tokens.
        cache_salt: requests share cached pages only under the same salt.
        json_schema: the answer is JSON that fits this schema. A chat's reasoning is left free.
        regex: the answer matches this, as a whole.
        choice: the answer is one of these strings.
        thinking_token_budget: a thought that has this many tokens is closed, and the answer
            follows. None or -1 sets no limit.
        include_stop_str_in_output: the text ends with the stop string, not before it.
        truncate_prompt_tokens: keep only the prompt's last so many tokens. -1 keeps as many as
            leave room for `max_tokens`.
    """

    max_tokens: int | Any = 256  # None is taken too, and kept as the largest int32
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | Any = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: bool | int = False
    prompt_logprobs: bool | int = False
    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    min_tokens: int = 0
    cache_salt: str | None = None
    json_schema: Mapping[str, Any] | None = field(default=None, hash=False)
    regex: str | None = None
    choice: Sequence[str] | None = None
    thinking_token_budget: int | None = None
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None

    def __post_init__(self) -> None:
        scores = checks.require_logprobs("prompt_logprobs", self.prompt_logprobs)
        max_tokens = INT32_MAX if self.max_tokens is None else self.max_tokens
        max_tokens = require_int("max_tokens", max_tokens, 0 if scores else 1, INT32_MAX)
        # One type for each setting, since jit would trace 1 and 1.0 apart.
        vars(self).update(
            max_tokens=max_tokens,
            temperature=require_number("temperature", self.temperature, 0, _LARGE),
            top_p=require_number("top_p", self.top_p, 0, 1),
            top_k=checks.require_top_k(self.top_k),
            min_p=require_number("min_p", self.min_p, 0, 1),
            seed=require_seed(self.seed),
            stop=checks.require_stops(self.stop),
            stop_token_ids=checks.require_stop_ids(self.stop_token_ids),
            ignore_eos=require_bool("ignore_eos", self.ignore_eos),
            logprobs=checks.require_logprobs("logprobs", self.logprobs),
            prompt_logprobs=scores,
            n=require_int("n", self.n, 1, MAX_SAMPLES),
            presence_penalty=require_number("presence_penalty", self.presence_penalty, -2, 2),
            frequency_penalty=require_number("frequency_penalty", self.frequency_penalty, -2, 2),
            repetition_penalty=require_number(
                "repetition_penalty", self.repetition_penalty, 1 / _LARGE, _LARGE
            ),
            logit_bias=checks.require_logit_bias(self.logit_bias),
            min_tokens=require_int("min_tokens", self.min_tokens, 0, max_tokens),
            cache_salt=checks.require_salt(self.cache_salt),
            regex=checks.require_regex(self.regex),
            choice=checks.require_choices(self.choice),
            thinking_token_budget=checks.require_thinking_budget(self.thinking_token_budget),
            include_stop_str_in_output=require_bool(
                "include_stop_str_in_output", self.include_stop_str_in_output
            ),
            truncate_prompt_tokens=checks.require_truncation(self.truncate_prompt_tokens),
            _schema_text=checks.require_schema(self.json_schema),  # jit needs it hashable
        )
        self._copy_schema()
        constraints = [name for name in _CONSTRAINTS if vars(self)[name] is not None]
        if len(constraints) > 1:
            raise UserError(f"{constraints[0]} and {constraints[1]} cannot both be set; give one")
        if self.ignore_eos and constraints:
            raise UserError(f"ignore_eos would run past the end of a {constraints[0]}; drop it")
        # Under jit the numbers are tracers, so what depends on their values is settled here.
        penalties = self.presence_penalty, self.frequency_penalty, self.repetition_penalty - 1
        vars(self).update(
            _lacks_seed=self.temperature > 0 and self.seed is None,
            _edits_logits=any([*penalties, self.logit_bias, self.min_tokens]),
            _top_logprobs=_alternatives(self.logprobs),
        )

    def _copy_schema(self) -> None:
        vars(self)["json_schema"] = json.loads(vars(self)["_schema_text"])

    @property
    def constrains_answer(self) -> bool:
        return any(vars(self)[name] is not None for name in _CONSTRAINTS)

    @property
    def edits_logits(self) -> bool:
        return bool(vars(self)["_edits_logits"])

    @property
    def top_logprobs(self) -> int:
        """How many alternatives each new token gets."""
        return int(vars(self)["_top_logprobs"])

    @property
    def prompt_top_logprobs(self) -> int:
        return _alternatives(self.prompt_logprobs)

    def sample(self, index: int) -> "SamplingParams":
        """The settings of one of the `n` samples. Only the first scores the prompt."""
        if self.n == 1:
            return self
        seed = None if self.seed is None else (self.seed + index) % 2**64
        scores = self.prompt_logprobs if index == 0 or not self.max_tokens else False
        return self.unchecked_copy(n=1, seed=seed, prompt_logprobs=scores)

    def unchecked_copy(self, **changes: Any) -> "SamplingParams":
        """For a sample's own `n`, `seed`, `prompt_logprobs` and `cache_salt`.

        `dataclasses.replace` would check and copy all the other settings again, schema included.
        """
        params = object.__new__(SamplingParams)
        vars(params).update(vars(self), **changes)
        vars(params)["_lacks_seed"] = params.temperature > 0 and params.seed is None
        return params

    def tree_flatten(self) -> tuple[list[Any], Any]:
        seed = tuple(seed_words(self.seed)) if isinstance(self.seed, int) else self.seed
        numbers, static = ([vars(self)[name] for name in names] for names in (_NUMBERS, _STATIC))
        return [seed, *numbers], tuple(static)

    @classmethod
    def tree_unflatten(cls, static: Any, values: Sequence[Any]) -> "SamplingParams":
        # The values may be tracers, which the constructor's checks cannot look at.
        params = object.__new__(cls)
        seed, *numbers = values
        if isinstance(seed, tuple) and all(isinstance(word, np.uint32) for word in seed):
            seed = int(seed[0]) | int(seed[1]) << 32
        vars(params).update(zip(_NUMBERS + _STATIC, (*numbers, *static), strict=True), seed=seed)
        params._copy_schema()
        return params

    def check_pure(self) -> None:
        """Refuses what needs a host. It works under jit too."""
        if self.stop:
            raise UserError("stop strings need a tokenizer, so use LLM; here, use stop_token_ids")
        needs_a_host = {
            "logprobs above 0": self.top_logprobs,
            "prompt_logprobs": self.prompt_logprobs,
            "n above 1": self.n > 1,
            "cache_salt": self.cache_salt,
            **{name: vars(self)[name] is not None for name in _CONSTRAINTS},
            "thinking_token_budget": self.thinking_token_budget is not None,
            "truncate_prompt_tokens": self.truncate_prompt_tokens,
        }
        for name, is_set in needs_a_host.items():
            if is_set:
                raise UserError(f"{name} is not for the pure functions; use LLM")
        if vars(self)["_lacks_seed"]:
            raise UserError("a temperature above 0 needs a seed in the pure functions; set one")


Sampling = SamplingParams | Sequence[SamplingParams]


def one_for_each(sampling: Sampling | None, count: int) -> list[SamplingParams]:
    sampling = SamplingParams() if sampling is None else sampling
    each = list(sampling) if isinstance(sampling, list | tuple) else [sampling] * count
    if not all(isinstance(params, SamplingParams) for params in each):
        raise UserError("the sampling settings must be a SamplingParams or a list of them")
    if len(each) != count:
        raise UserError(f"there are {count} prompts but {len(each)} SamplingParams")
    return each  # type: ignore[return-value]


def _alternatives(logprobs: bool | int) -> int:
    return 0 if isinstance(logprobs, bool) else logprobs  # True equals 1, but asks for none
