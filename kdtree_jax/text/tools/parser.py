"""Takes the tool calls out of an answer as it arrives."""

from collections.abc import Callable, Sequence

from kdtree_jax.text.tools.calls import ToolCall, read_calls
from kdtree_jax.text.tools.formats import CallFormat, Marker

_BARE_CALL_STARTS = '{"name":', '{"type":"function"'  # white space aside


class CallParser:
    """Each method returns the answer's text that is now final. Whole calls go to `emit`.

    Markers are never text. What stood between them is text again if it was no whole call.
    """

    def __init__(
        self, form: CallFormat, declared: Sequence[str], emit: Callable[[list[ToolCall]], None]
    ) -> None:
        self._emit = emit
        self._form = form
        self._declared = declared
        self._fields: list[list[str]] | None = None  # of the open call, each in pieces
        self._held = ""  # a separator, which is framing if a call follows
        self._after_marker = False
        # The answer's visible characters, for as long as it may be a call without markers.
        self._opening: str | None = None
        if form.optional_markers:
            self._opening = ""
            self._fields = [[]]

    def text(self, piece: str) -> str:
        if self._fields is not None:
            self._fields[-1].append(piece)
            return "" if self._may_be_a_call(piece) else self._abandon_call()
        if self._after_marker:
            piece = piece.lstrip()
            self._after_marker = not piece
        piece = self._held + piece
        final = piece.removesuffix(self._form.separator)
        self._held = piece[len(final) :]
        return final

    def marker(self, marker: Marker) -> str:
        begin, end = self._form.delimiters
        if self._fields is not None and marker in self._form.call[1:-1]:
            self._fields.append([])
            return ""
        # A call without an end of its own is whole as soon as its JSON is.
        whole = marker == end or self._form.optional_markers is not None
        text = self._finish_call() if whole else self._abandon_call()
        self._held = ""
        self._after_marker = True
        if marker == begin:
            self._fields = [[]]
        return text

    def close(self) -> str:
        text = self._finish_call() if self._form.optional_markers else self._abandon_call()
        text += self._held
        self._held = ""
        return text

    def _may_be_a_call(self, piece: str) -> bool:
        if self._opening is None:
            return True
        opening = self._opening + "".join(piece.split())
        if opening.startswith(_BARE_CALL_STARTS):
            self._opening = None
            return True
        self._opening = opening
        return any(start.startswith(opening) for start in _BARE_CALL_STARTS)

    def _finish_call(self) -> str:
        fields = ["".join(pieces) for pieces in self._fields or ()]
        if calls := read_calls(self._form, fields, self._declared):
            self._emit(calls)
            self._fields = None
        return self._abandon_call()

    def _abandon_call(self) -> str:
        text = " ".join("".join(pieces) for pieces in self._fields or ())
        self._fields = None
        self._opening = None
        return text
