"""A thinking budget: where in an output the thought has to close."""

from collections.abc import Sequence

from kdtree_jax.text.grammar.grammar import ThoughtLimit
from kdtree_jax.text.tokenizer import END_THINK, THINK, Tokenizer


def thought_limit(
    tokenizer: Tokenizer, prompt_ids: list[int], budget: int, *, has_tools: bool
) -> ThoughtLimit | None:
    """None if the output can have no thought. As in vLLM, what the prompt holds of an open
    thought counts too, so an output that is sent back as a prompt closes at the same place."""
    opener = tokenizer.special_ids.get(THINK)
    closer = tokenizer.special_ids.get(END_THINK)
    if opener is None or closer is None or ends_in(tokenizer, prompt_ids, closer):
        return None
    enders = [closer]
    if has_tools and (form := tokenizer.require_call_format()).call_ends_thought:
        enders += sorted(tokenizer.special_ids[marker.name] for marker in form.markers)
    if not tokenizer.ends_in_open_thought(prompt_ids):
        return ThoughtLimit(1 + budget, closer, opener, enders)
    spent = prompt_ids[::-1].index(opener)
    return ThoughtLimit(max(budget - spent, 0), closer, None, enders)


def ends_in(tokenizer: Tokenizer, token_ids: Sequence[int], last: int) -> bool:
    """White space aside."""
    visible = (i for i in reversed(token_ids) if not tokenizer.token_bytes(i).isspace())
    return next(visible, None) == last
