"""OpenAI's /v1/completions."""

from collections.abc import Iterator
from typing import Any

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.decode.setting_checks import require_logprobs
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError, quote
from kdtree_jax.server.api.logprobs import Speller, scored
from kdtree_jax.server.api.openai import ChoicesReply, SamplingBody, limit_repeats
from kdtree_jax.server.api.prompt_logprobs import prompt_logprobs, require_few_scores
from kdtree_jax.server.api.reply import Json, to_json_in_pieces
from kdtree_jax.server.api.tokens import without_leading_ids
from kdtree_jax.server.choice import Update
from kdtree_jax.server.model import ServedModel
from kdtree_jax.text.messages import mend_unicode

MAX_OUTPUTS = 2048  # prompts times n


class CompletionBody(SamplingBody):
    NEUTRAL = SamplingBody.NEUTRAL | {"suffix": [""]}

    prompt: Any
    max_tokens: Any = 16
    echo: bool = False
    logprobs: Any = None
    add_special_tokens: bool = True

    def prepare(self, model: ServedModel) -> "CompletionReply":
        model.check_text(self.prompt)
        prompts = self._prompts()
        params = self._params(model)
        if (count := len(prompts) * params.n) > MAX_OUTPUTS:
            raise UserError(f"prompts times n is {count:,}, and the limit is {MAX_OUTPUTS:,}")
        requests: list[Request] = []
        for index, prompt in enumerate(prompts):
            label = f"prompt {index}" if len(prompts) > 1 else "the prompt"
            if isinstance(prompt, str) and not self.add_special_tokens:
                ids = model.inputs.encode(prompt, params, label, allow_special=True)
                prompt = without_leading_ids(model, prompt, ids)
            ids = model.inputs.prompt_ids(prompt, params, label, allow_special=True)
            # The settings are checked, and their grammar is built, once for all the prompts.
            first = requests[0] if requests else model.inputs.request(ids, params, label)
            requests.append(model.inputs.with_thought_limit(first._replace(prompt_ids=ids)))
        if self.echo or self.return_token_ids or model.tokenizer is None:
            limit_repeats(requests, 1 + params.prompt_top_logprobs)
        if self.prompt_logprobs is not None:
            require_few_scores(requests, self.prompt_logprobs, copies=params.n)
        if params.truncate_prompt_tokens:  # an echo shows what the model saw
            prompts = [request.prompt_ids for request in requests]
        return CompletionReply(model, requests, self, prompts)

    def _params(self, model: ServedModel) -> SamplingParams:
        settings = self.settings()
        logprobs = require_logprobs("logprobs", self.logprobs)
        # An echo alone is the one thing that needs no new token.
        if self.echo and (logprobs or self.max_tokens == 0):
            echoed = 0 if isinstance(logprobs, bool) else logprobs
            settings["prompt_logprobs"] = max(echoed, self.prompt_logprobs or 0)
        return model.sampling(**settings, max_tokens=self.max_tokens, logprobs=logprobs)

    def _prompts(self) -> list[Any]:
        prompt = self.prompt
        is_many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if is_many else [prompt]
        if not all(isinstance(each, str | list) for each in prompts):
            wanted = "a string, a list of token ids, or a list of those"
            raise UserError(f"prompt must be {wanted}, got {quote(prompt)}")
        return [mend_unicode(each) if isinstance(each, str) else each for each in prompts]


class CompletionReply(ChoicesReply):
    ID_PREFIX = "cmpl-"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(
        self, model: ServedModel, requests: list[Request], body: CompletionBody, prompts: list[Any]
    ) -> None:
        super().__init__(model, requests, body)
        self._speller = Speller(model.tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._offsets = [0] * len(self.choices)
        self._echo = body.echo
        self._prompt_alternatives = body.prompt_logprobs
        echoes = [self._as_text(prompt) if body.echo else "" for prompt in prompts]
        self._echoes = [echo for echo in echoes for _ in range(requests[0].params.n)]

    def opening_events(self) -> Iterator[Json]:
        """None: this protocol has no such event, and load tests time a stream's first chunk."""
        return iter(())

    def no_content(self) -> Json:
        return {"text": "", "logprobs": None}

    def content(self, update: Update) -> Json | None:
        choice = update.choice
        if not (update.piece.text or self.must_send(update)):
            return None
        echo = self._echoes[choice.index] if update.is_first else ""
        content: Json = {"text": echo + update.piece.text, "logprobs": None}
        if choice.request.params.logprobs:
            content["logprobs"] = self._logprobs(update)
        if (alternatives := self._prompt_alternatives) is not None:
            content["prompt_logprobs"] = prompt_logprobs(choice.output, self._speller, alternatives)
        if self.gives_ids and update.is_first:
            content["prompt_token_ids"] = choice.request.prompt_ids
        return content

    def encode(self, event: Json) -> str:
        if self._echo and self.is_bulky:  # the chunk may hold a whole prompt's scores
            return f"data: {to_json_in_pieces(event)}\n\n"
        return super().encode(event)

    def _logprobs(self, update: Update) -> Json:
        choice = update.choice
        tokens = list(scored(choice.output.token_ids, choice.output.scores, update.tokens))
        if self._echo and update.is_first:
            scores = choice.output.first_sample.prompt_scores
            alternatives = choice.request.params.top_logprobs
            tokens[:0] = scored(choice.request.prompt_ids, scores, slice(None), alternatives)
        offset = self._offsets[choice.index]
        logprobs, self._offsets[choice.index] = self._speller.for_text(tokens, offset)
        return logprobs

    def _as_text(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return "" if self.model.tokenizer is None else self.model.tokenizer.decode(prompt)
