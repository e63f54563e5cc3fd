"""Our settings for llguidance, which is imported only once a grammar is used."""

import re
from functools import cache
from typing import TYPE_CHECKING

from kdtree_jax.text.grammar import limits

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Without no_forcing, fixed text must be spelled in the tokenizer's own way, and other drafts of it
# are lost. ignore_once lets an embedded %json share the lexer of the grammar around it.
_OPTIONS = '%llguidance {"no_forcing": true, "ignore_once": true}\n'
# What a string of limited length is made of. `counted_strings.py` has a second definition.
COUNTED = "COUNTED_CHAR: CHAR\nCOUNTED_END: QUOTE\n"
NO_TOKEN = 2**31  # consuming it ruins a matcher


def matcher(vocabulary: "LLTokenizer", lark: str, counted: str = COUNTED) -> "LLMatcher":
    """A failure shows as the matcher's error state.

    Each output needs its own: copies share a lexer, so one's failure would be the others' too.
    """
    from llguidance import LLMatcher, LLParserLimits

    # A state has an entry for each byte, and a bit for each lexeme: one in 50 characters at most.
    state_bytes = 1200 + len(lark) // 400
    allowed = LLParserLimits(
        max_items_in_row=limits.PARSER_ALTERNATIVES,
        initial_lexer_fuel=limits.OUTPUT_FUEL // 4,
        step_lexer_fuel=limits.MASK_FUEL,
        step_max_items=limits.MASK_ITEMS,
        max_lexer_states=limits.OUTPUT_STATE_BYTES // state_bytes,
        precompute_large_lexemes=False,  # so compiling costs the same with any vocabulary
    )
    return LLMatcher(vocabulary, _OPTIONS + counted + lark, log_level=0, limits=allowed)


def byte_matcher(lark: str) -> "LLMatcher":
    """Its tokens are the 256 bytes, and then a few special ones."""
    return matcher(_bytes(), lark)


def fuel_spent(matcher: "LLMatcher") -> int:
    """llguidance gives its counters only in an error message, so this makes a copy fail."""
    copy = matcher.deep_copy()
    copy.consume_token(NO_TOKEN)
    counter = re.search(r'^ *"lexer_cost": (\d+)', copy.get_error(), re.MULTILINE)
    return int(counter[1]) if counter else 0  # a finished matcher gives none, and does no more work


def brief(message: str) -> str:
    """llguidance's message, without its state and its places in a grammar that no user saw."""
    lines = re.split("<state>|<backtrace>", message)[0].splitlines()
    text = " ".join(line for line in lines if not re.match(r"\s*(\d* \||\^+$)", line))
    return " ".join(re.sub(r"at \d+\(\d+\): ", "", text).split())


@cache
def _bytes() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte", slices=[])
