"""Where a parser puts what it finds in a reply."""

from __future__ import annotations

import json
from collections.abc import Callable

from ..core.request import Chunk, ToolCall, are_whole_arguments
from .scanner import without_codes


class LastCall(Exception):
    """The reply has made the one call that it may."""


class Parts:
    """Control tokens are dropped here, and so is white space that only sets the parts apart."""

    def __init__(self, new_id: Callable[[], str], may_call: bool, may_call_again: bool) -> None:
        self._new_id, self._may_call, self._may_call_again = new_id, may_call, may_call_again
        self._text, self._reasoning = _Trimmer(trims=False), _Trimmer(trims=True)
        self._calls = 0
        self._ends_in_text = False
        self.found: list[Chunk] = []
        self._arguments: list[list[str]] = []  # of each call
        self.is_reasoning = False

    def text(self, text: str) -> None:
        shown = self._text.push(without_codes(text))
        self._ends_in_text |= bool(shown)
        if not self._may_call:
            shown += self._text.flush()
        if shown:
            self.found.append(Chunk(shown))

    def reasoning(self, text: str) -> None:
        if shown := self._reasoning.push(without_codes(text)):
            self.found.append(Chunk("", reasoning=shown))

    def end_reasoning(self) -> None:
        self.is_reasoning, self._text.trims = False, True

    def call(self, name: str) -> None:
        if self._calls and not self._may_call_again:
            raise LastCall
        self._text.trims |= not self._ends_in_text and not self._calls
        self._ends_in_text = False
        self.found.append(Chunk("", tool_calls=(ToolCall(self._calls, self._new_id(), name),)))
        self._calls += 1
        self._arguments.append([])

    def arguments(self, text: str) -> None:
        if text:
            self._arguments[-1].append(text)
            self.found.append(Chunk("", tool_calls=(ToolCall(self._calls - 1, arguments=text),)))

    def string(self, text: str) -> None:
        """A piece of the inside of a string among the arguments."""
        self.arguments(quoted(text)[1:-1])

    def has_unfinished_call(self) -> bool:
        return not all(are_whole_arguments("".join(pieces)) for pieces in self._arguments)

    def end_call(self) -> None:
        if not self._may_call_again:
            raise LastCall

    def end(self) -> None:
        if (self._ends_in_text or not self._calls) and (space := self._text.flush()):
            self.found.append(Chunk(space))


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Trimmer:
    """Holds white space back until more follows. While `trims`, it drops it instead."""

    def __init__(self, trims: bool) -> None:
        self.trims = trims
        self._held: list[str] = []

    def push(self, text: str) -> str:
        if not (words := text.rstrip()):
            self._held.append(text)
            return ""
        shown = words.lstrip() if self.trims else self.flush() + words
        self._held, self.trims = [text[len(words) :]], False
        return shown

    def flush(self) -> str:
        held, self._held = self._held, []
        return "" if self.trims else "".join(held)
