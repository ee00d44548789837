"""Reading a text that is still arriving.

A parser is a generator which reads as if it had the whole text, and is suspended wherever the
answer depends on what has not come yet. So where the text was cut cannot matter.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from .tokenizer import Tokenizer

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_CODES = re.compile("[\ud800-\udfff]")
_SPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\]*')
_SCALAR = re.compile(r"[\w.+-]*")
_BETWEEN = re.compile(r"[\w\s.+,:-]*")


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
        self.unread = ""
        self.has_ended = False

    def settle(self) -> str:
        """Hand over what was kept."""
        kept, self._kept = self._kept, []
        return "".join(kept)

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while not self.unread and not self.has_ended:
            yield
        return self.unread[:1]

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Read as far as a pattern of the form `[...]*` goes."""
        start = len(self._kept)
        while (yield from self.peek()) and (match := characters.match(self.unread)) and match[0]:
            self._read(match.end(), sink)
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
                self._read(len(spelled))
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
            self._read(1, sink)

    def before(self, mark: str) -> Reading[str]:
        """The text up to a mark, which must come. Both are kept."""
        start = len(self._kept)
        if not (yield from self.until(mark, sink=self._kept.append)):
            raise Malformed
        return "".join(self._kept[start:-1])

    def json(self, sink: Sink | None = None) -> Reading[str]:
        """A JSON value's text. Only its strings and brackets are checked."""
        start, depth = len(self._kept), 0
        while True:
            match (yield from self.peek()):
                case '"':
                    yield from self._string(sink)
                case "{" | "[":
                    depth += 1
                    self._read(1, sink)
                case "}" | "]" if depth:
                    depth -= 1
                    self._read(1, sink)
                case other:
                    pattern = _BETWEEN if depth else _SCALAR
                    if not other or not pattern.fullmatch(other):
                        raise Malformed
                    yield from self.run(pattern, sink)
            if not depth:
                return "".join(self._kept[start:])

    def _string(self, sink: Sink | None) -> Reading[None]:
        self._read(1, sink)
        while True:
            yield from self.run(_IN_STRING, sink)
            if not (last := self.unread[:1]):
                raise Malformed
            self._read(1, sink)
            if last == '"':
                return
            yield from self.peek()
            self._read(1, sink)

    def _read(self, count: int, sink: Sink | None = None) -> None:
        text, self.unread = self.unread[:count], self.unread[count:]
        (sink or self._kept.append)(text)

    def _spell(self, mark: str) -> str:
        if mark not in self._spellings:
            parts = self._tokenizer._control_pattern.split(mark)
            parts[1::2] = (code_of(self._tokenizer._controls[part]) for part in parts[1::2])
            self._spellings[mark] = "".join(parts)
        return self._spellings[mark]
