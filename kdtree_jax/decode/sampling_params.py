"""What a request asks of the decode loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax
import numpy as np
from jaxtyping import UInt32

from kdtree_jax.errors import UserError, python_scalar, quote, require_bool, require_int

MAX_STOPS = 256
MAX_STOP_LENGTH = 4096  # characters
_MAX_TEMPERATURE = 1e6
_INT32_MAX = 2**31 - 1
# Under jit these are arrays, as is the seed. The rest are static.
_NUMBERS = "max_tokens", "temperature", "top_p", "top_k", "min_p", "stop_token_ids", "ignore_eos"
_STATIC = "stop", "logprobs", "cache_salt", "_lacks_seed"


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Settings for one request. It is a pytree, so it can be an argument of a jitted function.

    Attributes:
        max_tokens: the most tokens to generate. None runs to the end of the context.
        temperature: 0 is greedy decoding, which ignores the next four.
        top_p: keep the likeliest tokens that make up this share of what `top_k` left.
        top_k: keep this many of the likeliest tokens. 0 or -1 keeps all.
        min_p: keep the tokens that are at least this share as likely as the likeliest.
        seed: makes the draws repeatable. The pure functions need one to sample.
        stop: strings that end the output and are left out of its text. Not for the pure functions.
        stop_token_ids: ids that end the output, besides the model's own.
        ignore_eos: go on past the model's own stop ids.
        logprobs: report the target's log-probability of each token, before temperature.
        cache_salt: requests share cached pages only under the same salt.
    """

    max_tokens: int | Any = 256  # None is taken too, and kept as the largest int32
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        max_tokens = _INT32_MAX if self.max_tokens is None else self.max_tokens
        top_k = 0 if _is_unset(self.top_k) else self.top_k
        ids = _as_tuple("stop_token_ids", self.stop_token_ids)
        if not (self.cache_salt is None or (isinstance(self.cache_salt, str) and self.cache_salt)):
            raise UserError(f"cache_salt must be a non-empty string, got {quote(self.cache_salt)}")
        # One type for each setting, since jit would trace 1 and 1.0 apart.
        vars(self).update(
            max_tokens=require_int("max_tokens", max_tokens, 1, _INT32_MAX),
            temperature=_require_number("temperature", self.temperature, _MAX_TEMPERATURE),
            top_p=_require_number("top_p", self.top_p, 1, allow_zero=False),
            top_k=require_int("top_k", top_k, 0, _INT32_MAX),
            min_p=_require_number("min_p", self.min_p, 1),
            seed=None if self.seed is None else require_int("seed", self.seed, 0, 2**64 - 1),
            stop=_require_stops(self.stop),
            stop_token_ids=tuple(
                require_int("each of stop_token_ids", i, 0, _INT32_MAX) for i in ids
            ),
            ignore_eos=require_bool("ignore_eos", self.ignore_eos),
            logprobs=_require_logprobs(self.logprobs),
        )
        vars(self)["_lacks_seed"] = self.temperature > 0 and self.seed is None

    def tree_flatten(self) -> tuple[list[Any], Any]:
        seed = tuple(seed_words(self.seed)) if isinstance(self.seed, int) else self.seed
        numbers, static = ([vars(self)[name] for name in names] for names in (_NUMBERS, _STATIC))
        return [seed, *numbers], tuple(static)

    @classmethod
    def tree_unflatten(cls, static: Any, values: Sequence[Any]) -> "SamplingParams":
        # The values may be tracers, which the constructor's checks cannot look at.
        params, (seed, *numbers) = object.__new__(cls), values
        if isinstance(seed, tuple) and all(isinstance(word, np.uint32) for word in seed):
            seed = int(seed[0]) | int(seed[1]) << 32
        vars(params).update(zip(_NUMBERS + _STATIC, (*numbers, *static), strict=True), seed=seed)
        return params

    def check_pure(self) -> None:
        """Refuses what needs a host. It works under jit too."""
        if self.stop:
            raise UserError("stop strings need a tokenizer, so use LLM; here, use stop_token_ids")
        if self.cache_salt is not None:
            raise UserError("cache_salt needs the prefix cache, so use LLM")
        if vars(self)["_lacks_seed"]:
            raise UserError("a temperature above 0 needs a seed in the pure functions; set one")


Sampling = SamplingParams | Sequence[SamplingParams]


def seed_words(seed: int) -> UInt32[np.ndarray, "2"]:
    """JAX has no 64-bit integers unless x64 is on."""
    return np.array([seed & 0xFFFFFFFF, seed >> 32], np.uint32)


def one_for_each(sampling: Sampling | None, count: int) -> list[SamplingParams]:
    sampling = SamplingParams() if sampling is None else sampling
    each = list(sampling) if isinstance(sampling, list | tuple) else [sampling] * count
    if not all(isinstance(params, SamplingParams) for params in each):
        raise UserError("the sampling settings must be a SamplingParams or a list of them")
    if len(each) != count:
        raise UserError(f"there are {count} prompts but {len(each)} SamplingParams")
    return each  # type: ignore[return-value]


def _is_unset(top_k: Any) -> bool:
    """vLLM and SGLang turn top-k off with -1, and transformers with None."""
    top_k = python_scalar(top_k)
    return top_k is None or (isinstance(top_k, int) and top_k == -1)


def _require_logprobs(value: Any) -> bool:
    """As in vLLM, None is off, and 0 asks for the token's own log-probability and no others."""
    value = python_scalar(value)
    if not (value is None or isinstance(value, bool) or (type(value) is int and value == 0)):
        raise UserError(f"logprobs must be True, False, None or 0, got {quote(value)}")
    return value is not None and value is not False


def _require_stops(value: Any) -> tuple[str, ...]:
    stops = _as_tuple("stop", [value] if isinstance(value, str) else value)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise UserError(f"stop must be a non-empty string or a list of them, got {quote(value)}")
    if len(stops) > MAX_STOPS:
        raise UserError(f"stop has {len(stops):,} strings, and the limit is {MAX_STOPS}")
    if (longest := max(map(len, stops), default=0)) > MAX_STOP_LENGTH:
        raise UserError(
            f"a stop string has {longest:,} characters, and the limit is {MAX_STOP_LENGTH:,}"
        )
    return stops


def _require_number(name: str, value: Any, high: float, *, allow_zero: bool = True) -> float:
    value = python_scalar(value)
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else -1
    if not 0 <= number <= high or (number == 0 and not allow_zero):
        wanted = "from 0 to" if allow_zero else "above 0 and at most"
        raise UserError(f"{name} must be a number {wanted} {high:,.0f}, got {quote(value)}")
    return float(number)


def _as_tuple(name: str, values: Any) -> tuple[Any, ...]:
    if values is None:
        return ()
    # Bytes would read as ids, and an array of no dimensions cannot be iterated.
    is_list = hasattr(values, "__iter__") and getattr(values, "ndim", 1) == 1
    if not is_list or isinstance(values, str | bytes | dict):
        raise UserError(f"{name} must be a list, got {quote(values)}")
    return tuple(values)
