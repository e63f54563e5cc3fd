"""A prompt's log-probabilities in vLLM's shape."""

from kdtree_jax.client.output import OutputProcessor
from kdtree_jax.engine.request import Request
from kdtree_jax.errors import UserError
from kdtree_jax.server.api.logprobs import Speller, finite, scored
from kdtree_jax.server.api.reply import Json

MAX_SCORES = 1_000_000  # in one reply. Each is an object of its own


def require_few_scores(requests: list[Request], alternatives: int, copies: int = 1) -> None:
    count = sum(len(request.prompt_ids) for request in requests) * (1 + alternatives) * copies
    if count > MAX_SCORES:
        raise UserError(
            f"prompt_logprobs would put {count:,} scores in the reply, and the limit is "
            f"{MAX_SCORES:,}; ask for fewer alternatives, samples or prompts"
        )


def prompt_logprobs(
    output: OutputProcessor, speller: Speller, alternatives: int
) -> list[Json | None]:
    """For each token, an object by id: the token itself first, and then the likeliest others."""

    def entry(token_id: int, logprob: float, rank: int | None) -> tuple[str, Json]:
        name = speller.name(token_id)
        return str(token_id), {"logprob": finite(logprob), "rank": rank, "decoded_token": name}

    scores = output.first_sample.prompt_scores
    tokens = scored(output.request.prompt_ids, scores, slice(None), alternatives)
    places: list[Json | None] = []
    for (token_id, logprob, top), rank in zip(tokens, scores.ranks, strict=True):
        others = (entry(*pair, place) for place, pair in enumerate((top or {}).items(), 1))
        places.append(None if logprob is None else dict([entry(token_id, logprob, rank), *others]))
    return places
