"""A conversation's images, held apart while its text is fitted to a template and rendered.

Each leaves a mark in its message's text. Marks are random, so no user can type one, and they
keep their images wherever a turn is moved or joined to another.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Attachment(NamedTuple):
    source: Any  # a URL, a path, a Pillow image, or None if the part has none of those
    where: str | None  # names it in an error. None in a tool's result, where it becomes a note


class Album:
    def __init__(self) -> None:
        self.attachments: list[Attachment] = []
        self.printed: list[int] = []  # the attachments that the prompt shows, in its order
        self._prefix = f"image{secrets.token_hex(16)}x"

    def add(self, source: Any, where: str | None) -> str:
        """Returns its mark."""
        self.attachments.append(Attachment(source, where))
        return self._mark(len(self.attachments) - 1)

    def with_notes(
        self, messages: Sequence[Mapping[str, Any]], notes: Mapping[int, str]
    ) -> list[Mapping[str, Any]]:
        """Puts a note in the place of each attachment that `notes` has, by its index."""
        marks = re.compile(rf"{self._prefix}(\d+)x")
        # `result_text` put line breaks between parts. A note keeps them. An image loses them,
        # since the template writes its own.
        between_lines = re.compile(rf"\n?{marks.pattern}\n?")

        def note_or_mark(mark: re.Match[str]) -> str:
            return notes.get(int(mark[1]), mark[0])

        def close_up(mark: re.Match[str]) -> str:
            in_a_result = self.attachments[int(mark[1])].where is None
            return mark[0].strip() if in_a_result else mark[0]

        def edited(text: str) -> str:
            if self._prefix not in text:
                return text
            return between_lines.sub(close_up, marks.sub(note_or_mark, text))

        return [{**message, "content": edited(message["content"])} for message in messages]

    def print(self, prompt: str, image_text: str) -> str:
        """Replaces the marks in a rendered prompt by what its template writes for an image."""
        pieces = re.split(rf"{self._prefix}(\d+)x", prompt)
        self.printed = list(map(int, pieces[1::2]))
        return image_text.join(pieces[::2])

    def _mark(self, index: int) -> str:
        return f"{self._prefix}{index}x"
