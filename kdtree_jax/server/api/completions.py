"""OpenAI's /v1/completions."""

from collections.abc import Iterator
from typing import Any

from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError, quote
from kdtree_jax.server.api.logprobs import Speller, scored
from kdtree_jax.server.api.openai import ChoicesReply, SamplingBody, limit_repeats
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
        prompts = self._prompts()
        wants_scores = self.logprobs is not None and self.logprobs is not False
        # An echo alone is the one thing that needs no new token.
        scores_prompt = self.echo and (wants_scores or self.max_tokens == 0)
        params = model.sampling(
            **self.settings(),
            max_tokens=self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=(self.logprobs or True) if scores_prompt else None,
        )
        if (count := len(prompts) * params.n) > MAX_OUTPUTS:
            raise UserError(f"prompts times n is {count:,}, and the limit is {MAX_OUTPUTS:,}")
        requests: list[Request] = []
        for index, prompt in enumerate(prompts):
            label = f"prompt {index}" if len(prompts) > 1 else "the prompt"
            ids = model.inputs.prompt_ids(prompt, params, label, allow_special=True)
            if isinstance(prompt, str) and not self.add_special_tokens:
                ids = without_leading_ids(model, prompt, ids)
                ids = model.inputs.prompt_ids(ids, params, label)
            # The settings are checked, and their grammar is built, once for all the prompts.
            first = requests[0] if requests else model.inputs.request(ids, params, label)
            requests.append(first._replace(prompt_ids=ids))
        if self.echo or self.return_token_ids or model.tokenizer is None:
            limit_repeats(requests, 1 + params.prompt_top_logprobs)
        return CompletionReply(model, requests, self, prompts)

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
            tokens[:0] = scored(choice.request.prompt_ids, scores, slice(None))
        offset = self._offsets[choice.index]
        logprobs, self._offsets[choice.index] = self._speller.for_text(tokens, offset)
        return logprobs

    def _as_text(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return "" if self.model.tokenizer is None else self.model.tokenizer.decode(prompt)
