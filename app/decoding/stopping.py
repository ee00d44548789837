"""Stop strings, which may arrive cut anywhere."""

from __future__ import annotations

from collections.abc import Iterable


class StopFinder:
    """Passes text through, except for an end that may turn out to begin a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        text, self._held = self._held + text, ""
        # The first to be complete wins, as it would if the text came a character at a time.
        hits = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            end, at = min(hits)
            self.found = text[at:end]
            return text[:at]
        cut = min((_possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def _possible_start(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
