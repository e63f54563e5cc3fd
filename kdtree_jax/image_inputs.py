"""Reads the images of a prompt or a conversation, and gives each its run of tokens."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kdtree_jax.errors import UserError, quote
from kdtree_jax.images.limits import ImageError
from kdtree_jax.images.prompt_image import PromptImage, place_images
from kdtree_jax.images.reader import Outcome
from kdtree_jax.loading.blueprint import Blueprint
from kdtree_jax.text import Tokenizer
from kdtree_jax.text.album import Album
from kdtree_jax.text.messages import Message
from kdtree_jax.text.parts import note, refuse

Placed = tuple[list[int], tuple[PromptImage, ...]]


def given_images(prompt: Any, label: str) -> list[Any]:
    """Those of vLLM's `multi_modal_data`."""
    data = prompt.get("multi_modal_data") if isinstance(prompt, Mapping) else None
    if not isinstance(data, Mapping | None):
        raise UserError(f"{label}'s multi_modal_data must be like {{'image': [...]}}")
    for kind, value in (data or {}).items():
        if kind != "image" and value is not None:
            raise UserError(f"{label} has {quote(kind)} data, and only images are supported")
    images = (data or {}).get("image")
    return list(images) if isinstance(images, list | tuple) else [] if images is None else [images]


@dataclass(frozen=True)
class ImageInputs:
    """For one request. The other fields are `ImageReader.read`'s arguments."""

    blueprint: Blueprint
    scope: Hashable
    opens_paths: bool
    context: float

    def placeholder(self, label: str) -> int:
        if (vision := self.blueprint.target.config.vision) is None:
            refuse(f"{label}'s multi_modal_data", "an image", self.blueprint.why_no_images)
        return vision.placeholder_id

    def in_prompt(self, token_ids: list[int], sources: Sequence[Any], label: str) -> Placed:
        """`token_ids` have a placeholder for each image."""
        placeholder = self.placeholder(label)
        images = []
        for index, image in enumerate(self._read(sources)):
            if isinstance(image, ImageError):
                raise UserError(f"image {index} of {label} {image}")
            images.append(image)
        return place_images(token_ids, placeholder, images)

    def in_chat(
        self,
        messages: Sequence[Message],
        album: Album,
        tokenizer: Tokenizer,
        render: Callable[[Sequence[Message]], list[int]],
    ) -> Placed:
        """`messages` have the marks of `album`, and `render` prints those as placeholders."""
        if not album.attachments:
            return render(messages), ()
        if why_not := self._why_no_images(tokenizer):
            for _, where in album.attachments:
                if where is not None:
                    refuse(where, "an image", why_not)
            unread = dict.fromkeys(range(len(album.attachments)), note("an image"))
            return render(album.with_notes(messages, unread)), ()
        images = {}
        notes = {}
        for index, image in enumerate(self._read([each.source for each in album.attachments])):
            if isinstance(image, PromptImage):
                images[index] = image
            elif (where := album.attachments[index].where) is None:
                notes[index] = note("an image", f"it {image.cause}")
            else:
                raise UserError(f"{where} is an image that {image}")
        token_ids = render(album.with_notes(messages, notes))
        printed = [images[index] for index in album.printed]
        return place_images(token_ids, self.placeholder("the conversation"), printed)

    def _why_no_images(self, tokenizer: Tokenizer) -> str:
        if (vision := self.blueprint.target.config.vision) is None:
            return self.blueprint.why_no_images
        if tokenizer.image_ids().count(vision.placeholder_id) != 1:
            return "this model's chat template cannot show an image"
        return ""

    def _read(self, sources: Sequence[Any]) -> list[Outcome]:
        assert self.blueprint.images is not None
        return self.blueprint.images.read(
            sources, scope=self.scope, opens_paths=self.opens_paths, context=self.context
        )
