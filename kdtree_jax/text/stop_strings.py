"""Finds stop strings in a text that arrives in pieces, in time linear in the text."""

from bisect import bisect_right
from collections.abc import Sequence


class StopFilter:
    """Lets text through once no stop string can start in it."""

    def __init__(self, stops: Sequence[str], *, keeps_stop: bool = False) -> None:
        self.found: str | None = None  # the stop string that ended the text
        self.armed = True  # if not, a stop string that ends now is ordinary text
        self._keeps_stop = keeps_stop
        self._stops = sorted(stops)
        self._longest = max(map(len, stops), default=0)
        self._held = ""  # the longest end of the text that a stop string starts with

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def feed(self, piece: str) -> str:
        """The text that is now final. It ends for good at the first stop string."""
        if self.stopped:
            return ""
        if not self._stops:
            return piece
        searched = len(self._held)
        window = self.flush() + piece
        found = ((window.find(s, max(searched - len(s) + 1, 0)), s) for s in self._stops)
        if self.armed and (matches := [match for match in found if match[0] >= 0]):
            start, self.found = min(matches)
            return window[: start + (len(self.found) if self._keeps_stop else 0)]
        starts = range(max(len(window) - self._longest, 0), len(window) + 1)
        final = next(i for i in starts if self._starts_a_stop(window[i:]))
        self._held = window[final:]
        return window[:final]

    def flush(self) -> str:
        """The text that was held back, when no more can follow it."""
        held = self._held
        self._held = ""
        return held

    def _starts_a_stop(self, text: str) -> bool:
        index = bisect_right(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
