"""Stop strings, which may arrive cut anywhere."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable


class StopFinder:
    """Passes text through, except for an end that may turn out to begin a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(sorted(filter(None, stops)))
        self._held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        """The first stop string to be complete wins. A character costs about two bisections."""
        if not self._stops:
            return text
        shown: list[str] = []
        held = self._held
        for character in text:
            held += character
            if held.endswith(self._stops):
                self.found = max(filter(held.endswith, self._stops), key=len)
                self._held = ""
                return "".join(shown) + held.removesuffix(self.found)
            while held and not self._begins_one(held):
                shown.append(held[0])
                held = held[1:]
        self._held = held
        return "".join(shown)

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text

    def _begins_one(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)
