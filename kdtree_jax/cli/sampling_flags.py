"""The flags that mirror `SamplingParams`."""

import argparse
import json
from typing import Any

from kdtree_jax.cli.prompts import token_ids


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--max-tokens", type=int, default=256, help="the most new tokens (default: 256)")
    add("--temperature", type=float, default=0.0, help="0 (default) is greedy")
    add("--top-p", type=float, default=1.0, help="keep the likeliest tokens up to this share")
    add("--top-k", type=int, default=0, help="keep this many tokens (default: 0, which is all)")
    add("--min-p", type=float, default=0.0, help="drop tokens below this share of the likeliest")
    add("--seed", type=int, help="makes sampling repeatable")
    scores: Any = {"type": int, "nargs": "?", "const": True, "default": False, "metavar": "K"}
    add("--logprobs", **scores, help="report each token's log-probability, and the K likeliest")
    add("--prompt-logprobs", **scores, help="the same for the prompt; allows --max-tokens 0")
    add("--n", type=int, default=1, help="samples of each prompt")
    add("--presence-penalty", type=float, default=0.0, help="on tokens that the output has")
    add("--frequency-penalty", type=float, default=0.0, help="the same, for each time")
    add("--repetition-penalty", type=float, default=1.0, help="counts the prompt too; 1 is off")
    add("--logit-bias", type=json_object, metavar='{"ID": BIAS}', help="added to those logits")
    add("--min-tokens", type=int, default=0, help="nothing stops the output sooner")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--stop-token-ids", type=token_ids, default=(), metavar="1,2,3")
    add("--ignore-eos", action="store_true", help="go on past the model's own stop tokens")
    add("--cache-salt", help="requests share cached pages only under the same salt")
    add("--json-schema", type=json_object, metavar="JSON", help="the answer is JSON that fits this")
    add("--regex", help="the answer matches this, as a whole")
    add("--choice", action="append", metavar="TEXT", help="the answer is one of these; repeat it")
    add("--thinking-token-budget", type=int, metavar="N", help="close a thought at this length")
    add("--include-stop-str-in-output", action="store_true", help="keep the stop string's text")
    add("--truncate-prompt-tokens", type=int, metavar="N", help="keep the prompt's last N tokens")


def json_object(text: str) -> Any:
    """argparse names this function in its error."""
    return json.loads(text)
