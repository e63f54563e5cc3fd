"""The engine thread's record of one request. No other thread sees it."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from operator import attrgetter

from kdtree_jax.decode.sampling_params import SamplingParams
from kdtree_jax.images.prompt_image import PromptImage
from kdtree_jax.layers.cache import pages_for
from kdtree_jax.scheduler.prefix_cache import first_hash, next_hash
from kdtree_jax.text.grammar.grammar import GrammarError
from kdtree_jax.text.grammar.matcher import Matcher
from pallas_kernels.attention.geometry import PAGE_SIZE


@dataclass(eq=False)
class Sequence:
    caller: int
    index: int  # among its caller's requests
    params: SamplingParams  # with a seed
    token_ids: list[int]  # the prompt, then the output that the host has read
    prompt_length: int
    max_length: int  # of `token_ids`
    arrival: int = 0
    images: tuple[PromptImage, ...] = ()  # in the prompt's order

    # If it has a grammar:
    matcher: Matcher | None = None  # it catches up with `token_ids` when a mask is due
    mask_seconds: float = 0.0  # the CPU time that it has left for masks
    grammar_error: GrammarError | None = None

    # While it runs:
    slot: int | None = None
    pages: list[int] = field(default_factory=list)
    published_pages: int = 0  # the first ones, which are full and never written again
    decoding: bool = False  # all its prefill has been sent to the device
    passes_in_flight: int = 0  # sent but not read; each gives a token or more

    rounds: int = 0
    scored_pages: int = 0  # whose log-probabilities the host has read
    cached_tokens: int = 0
    preemptions: int = 0
    scheduled_at: float | None = None
    prefill_seconds: float = 0.0
    _hashes: list[bytes] = field(default_factory=list)

    @classmethod
    def of(
        cls, caller: int, index: int, prompt_ids: list[int], params: SamplingParams, context: int
    ) -> "Sequence":
        max_length = min(len(prompt_ids) + params.max_tokens, context)
        return cls(caller, index, params, list(prompt_ids), len(prompt_ids), max_length)

    @property
    def held_slot(self) -> int:
        assert self.slot is not None
        return self.slot

    @property
    def output_length(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def tokens_left(self) -> int:
        return self.max_length - len(self.token_ids)

    @property
    def needs_another_round(self) -> bool:
        """Whether it is likely to outlast the passes in flight. If not, a round may be wasted."""
        tokens_a_round = (self.output_length - 1) / self.rounds if self.rounds else 1
        return int(tokens_a_round * self.passes_in_flight) < self.tokens_left

    @property
    def last_page(self) -> int:
        """Prefill always computes this one, since the next token comes from its last state."""
        return (len(self.token_ids) - 1) // PAGE_SIZE

    def pages_lacking(self, new_tokens: int) -> int:
        """To cache its tokens and this many more. The very last token is never cached."""
        entries = len(self.token_ids) + max(min(new_tokens, self.tokens_left - 1), 0)
        return max(pages_for(entries) - len(self.pages), 0)

    def page_tokens(self, page: int) -> list[int]:
        return self.token_ids[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]

    def page_images(self, page: int) -> tuple[PromptImage, ...]:
        """Those with a token in this page."""
        first = bisect_right(self.images, page * PAGE_SIZE, key=attrgetter("end"))
        last = bisect_left(self.images, (page + 1) * PAGE_SIZE, key=attrgetter("start"))
        return self.images[first:last]

    def tokens_to_score(self, page: int) -> list[int]:
        """The prompt tokens that this page's states predict, if their scores are still wanted.

        The cache holds no states, so such a page must be computed.
        """
        if not self.params.prompt_logprobs or page < self.scored_pages:
            return []
        first = page * PAGE_SIZE + 1
        return self.token_ids[first : min(first + PAGE_SIZE, self.prompt_length)]

    def page_hash(self, page: int) -> bytes:
        """Of its salt, tokens and images up to the end of its `page`th page, which may be short."""
        chain = self._hashes
        if not chain:
            chain.append(first_hash(self.params.cache_salt))
        while len(chain) <= min(page + 1, len(self.token_ids) // PAGE_SIZE):
            chain.append(self._hash_after(len(chain) - 1))
        if page + 1 < len(chain):
            return chain[page + 1]
        return self._hash_after(page)

    def _hash_after(self, page: int) -> bytes:
        return next_hash(self._hashes[page], self.page_tokens(page), self.page_images(page))
