"""Reading a text that is still arriving.

A parser is a generator which reads as if it had the whole text, and is suspended wherever the
answer depends on what has not come yet. So where the text was cut cannot matter.

Where a parser puts what it finds in a reply.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from ...core.request import Chunk, ToolCall, are_whole_arguments
from ..tokenizer import Tokenizer

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_CODES = re.compile("[\ud800-\udfff]")
_CODE = re.compile("([\ud800-\udbff])([\udc00-\udfff])")
_SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """What was read since the last `settle` is not what it seemed, and so is text."""


def code_of(token: int) -> str:
    """A control token as two surrogates, which no decoded text can hold."""
    return chr(0xD800 + (token >> 10)) + chr(0xDC00 + (token & 1023))


def without_codes(text: str) -> str:
    return text if text.isascii() else _CODES.sub("", text)


class Scanner:
    """A mark, such as "<tool_call>", matches a control token if the vocabulary has it as one.

    Text that is read goes to the sink, if one is given. If not, it is kept until `settle`.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._spellings: dict[str, str] = {}
        self._kept: list[str] = []
        self._tape: list[str] | None = None  # all from where `look_ahead` began
        self.unread = ""
        self.has_ended = False
        self.is_cut = False  # it was ended by a limit, and not by the model

    def feed(self, text: str) -> None:
        self.unread += text
        if self._tape is not None:
            self._tape.append(text)

    def as_text(self, text: str) -> str:
        """With each control token spelled out."""

        def spell(code: re.Match[str]) -> str:
            token = (ord(code[1]) - 0xD800 << 10) + ord(code[2]) - 0xDC00
            return self._tokenizer.piece(token, special=True).decode(errors="replace")

        return text if text.isascii() else _CODE.sub(spell, text)

    def keep(self, text: str) -> None:
        self._kept.append(text)

    def put_back(self) -> None:
        """Make what was kept unread again."""
        self.unread = self.settle() + self.unread

    def look_ahead(self, reading: Reading[T]) -> Reading[T | None]:
        """What a reading would give, or None if it finds the text malformed. Nothing is read."""
        kept, outer = self._kept, self._tape
        self._kept, self._tape = [], [self.unread]
        try:
            return (yield from reading)
        except Malformed:
            return None
        finally:
            tape, self._kept, self._tape = self._tape, kept, outer
            self.unread = "".join(tape)
            if outer is not None:
                outer += tape[1:]

    def is_finished(self) -> Reading[bool]:
        """Whether the model has ended its reply here."""
        return not (yield from self.peek()) and not self.is_cut

    def settle(self) -> str:
        """Hand over what was kept."""
        kept, self._kept = self._kept, []
        return "".join(kept)

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters; fewer at the end."""
        while len(self.unread) < count and not self.has_ended:
            yield
        return self.unread[:count]

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Read as far as a pattern of the form `[...]*` goes."""
        start = len(self._kept)
        while (yield from self.peek()) and (match := characters.match(self.unread)) and match[0]:
            self.read(match.end(), sink)
        return "".join(self._kept[start:])

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def take(self, *marks: str, cut: bool = False) -> Reading[str | None]:
        """Read the first of the marks that comes next. With `cut`, the end may shorten it."""
        for mark in marks:
            spelled = self._spell(mark)
            while len(self.unread) < len(spelled) and spelled.startswith(self.unread):
                if self.has_ended:
                    spelled = self.unread if cut and self.unread else spelled
                    break
                yield
            if self.unread.startswith(spelled):
                self.read(len(spelled))
                return mark
        return None

    def expect(self, *marks: str, cut: bool = False) -> Reading[str]:
        """One of the marks, after any white space."""
        yield from self.space()
        if not (mark := (yield from self.take(*marks, cut=cut))):
            raise Malformed
        return mark

    def until(self, *marks: str, sink: Sink) -> Reading[str | None]:
        """Read up to and including the next mark, and return it; or else to the end."""
        starts = re.escape("".join(self._spell(mark)[0] for mark in marks))
        others = re.compile(f"[^{starts}]*" if marks else "(?s:.*)")
        while True:
            yield from self.run(others, sink)
            if not self.unread:
                return None
            if mark := (yield from self.take(*marks)):
                return mark
            self.read(1, sink)

    def before(self, mark: str) -> Reading[str]:
        """The text up to a mark, which must come. Both are kept."""
        start = len(self._kept)
        if not (yield from self.until(mark, sink=self._kept.append)):
            raise Malformed
        return "".join(self._kept[start:-1])

    def read(self, count: int = 1, sink: Sink | None = None) -> str:
        """Read characters that have arrived. A control token's two are never parted."""
        count += "\ud800" <= self.unread[count - 1 : count] < "\udc00"
        text, self.unread = self.unread[:count], self.unread[count:]
        (sink or self._kept.append)(text)
        return text

    def _spell(self, mark: str) -> str:
        if mark not in self._spellings:
            parts = self._tokenizer.special_pattern.split(mark)
            parts[1::2] = (code_of(self._tokenizer.special_tokens[part]) for part in parts[1::2])
            self._spellings[mark] = "".join(parts)
        return self._spellings[mark]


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
