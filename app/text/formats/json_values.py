"""Reading the JSON that a model writes, and mending the slips that have only one reading."""

from __future__ import annotations

import json
import re

from ..scanner import Malformed, Reading, Scanner, Sink

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them

_IN_STRING = re.compile(r'[^"\\]*')
_WORD = re.compile(r"[\w.+-]*")
_UNICODE_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}")


def read_json(scanner: Scanner, sink: Sink | None = None) -> Reading[str]:
    """A JSON value's text, or its pieces as they come if there is a `sink`.

    Only its strings and brackets are checked. Trailing commas are dropped, and Python's words and
    strings are mended.
    """
    pieces: list[str] = []

    def write(text: str) -> None:
        if sink:
            scanner.settle()
        (sink or pieces.append)(text)

    depth = 0
    while True:
        match (yield from scanner.peek()):
            case '"':
                yield from _read_string(scanner, write)
            case "{" | "[":
                depth += 1
                write(scanner.read())
            case "}" | "]" if depth:
                depth -= 1
                write(scanner.read())
            case "," if depth:
                comma = scanner.read() + (yield from scanner.space())
                write("" if (yield from scanner.peek()) in ("}", "]") else comma)
            case ":" | " " | "\n" | "\r" | "\t" if depth:
                write(scanner.read())
            case _:
                if not (word := (yield from scanner.run(_WORD))):
                    raise Malformed
                write(PYTHON_WORDS.get(word, word))
        if not depth:
            return "".join(pieces)


def _read_string(scanner: Scanner, write: Sink) -> Reading[None]:
    r"""A raw newline stands for itself, and so does a backslash that begins no escape, as in "\d".

    But in "C:\dir\new", nothing tells whether the second backslash is meant as an escape.
    """

    def write_plain(text: str) -> None:
        scanner.keep(text)
        write(json.dumps(scanner.as_text(text), ensure_ascii=False)[1:-1])

    has_escape = has_stray = False
    write(scanner.read())
    while True:
        yield from scanner.run(_IN_STRING, write_plain)
        if (yield from scanner.peek()) == '"' and not (has_escape and has_stray):
            return write(scanner.read())
        pair = yield from scanner.peek(2)
        if len(pair) < 2 or pair[0] != "\\" or pair == "\\'":
            raise Malformed
        is_unicode = pair[1] == "u" and _UNICODE_ESCAPE.match((yield from scanner.peek(6)))
        if is_unicode or pair[1] in '"\\/bfnrt':
            has_escape |= pair[1] != '"'
            write(scanner.read(2))
        else:
            has_stray = True
            write(2 * scanner.read())
