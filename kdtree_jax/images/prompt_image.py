"""An image as a request carries it, and its place among the prompt's tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from kdtree_jax.errors import UserError
from kdtree_jax.images.sizing import Patches


@dataclass(frozen=True)
class PromptImage:
    digest: str  # SHA-256 of its grid and its patches, so of all that the model sees
    rows: int  # of tokens
    columns: int
    start: int = 0  # its first token's position in the prompt
    # It may have to decode the file again. Only the process that read the image has it.
    load: Callable[[], Patches] | None = field(default=None, compare=False, repr=False)

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens

    def as_json(self) -> list[str | int]:
        """The arguments that make it again, without its pixels."""
        return [self.digest, self.rows, self.columns, self.start]


def place_images(
    token_ids: list[int], placeholder: int, images: Sequence[PromptImage]
) -> tuple[list[int], tuple[PromptImage, ...]]:
    """Repeats each image's placeholder for each of its tokens, unless that has been done."""
    found = token_ids.count(placeholder)
    is_expanded = found == sum(image.tokens for image in images)
    mismatch = UserError(
        f"the prompt has {found} image placeholder(s) (token {placeholder}) for "
        f"{len(images)} image(s); give one for each"
    )
    if found != len(images) and not is_expanded:
        raise mismatch
    expanded: list[int] = []
    placed = []
    done = 0
    for image in images:
        at = token_ids.index(placeholder, done)
        expanded += token_ids[done:at]
        placed.append(replace(image, start=len(expanded)))
        run = [placeholder] * image.tokens
        expanded += run
        done = at + (image.tokens if is_expanded else 1)
        if is_expanded and token_ids[at:done] != run:
            raise mismatch
    return expanded + token_ids[done:], tuple(placed)


def after_cutting(images: Sequence[PromptImage], tokens: int) -> tuple[PromptImage, ...]:
    """For a prompt that has lost so many first tokens. An image may then start before it."""
    return tuple(replace(each, start=each.start - tokens) for each in images if each.end > tokens)
