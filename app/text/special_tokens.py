"""Finding control tokens in text.

Keeps control tokens as text when they come from a user or a tool.

A template may cut, join, re-case or quote what it is given, so searching its input for control
tokens proves nothing. Instead it is run a second time, on input whose brackets (the "<" and ">" of
<|im_end|>) are swapped for stand-ins. Whatever it then does, no control token can come of that
input, and those in the output are the template's own.
"""

from __future__ import annotations

import json
import re
from collections.abc import Container, Iterable, Sequence
from itertools import groupby
from os.path import commonprefix
from typing import Any

from ..core.errors import RequestError
from ..core.request import Json

_MAX_NESTING = 20
_HEADER_GAP = 4  # tokens between two control tokens of one header, such as a role and a newline
_TRUSTED_ROLES = ("system", "developer", "assistant")
_TRUSTED_FIELDS = ("content", "reasoning_content", "thinking", "reasoning")
# Rare ideographs: they have no case and are printable, so filters and `repr` leave them alone.
_STAND_INS = range(0x20000, 0x2A6D0)
_PUNCTUATION = re.compile(r"[^\w\s]")


def control_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the tokens, in one group, so that `split` keeps them."""
    ordered = sorted(set(tokens) - {""})
    return re.compile(f"({_tree(ordered, _MAX_NESTING)})" if ordered else "((?!))")


def message_ends(ids: Sequence[int], controls: Container[int], stops: Container[int]) -> list[int]:
    """The positions just after each control token that follows a message's text."""
    ends, previous = [], -1
    for at in [at for at, id in enumerate(ids) if id in controls]:
        if at and (at - previous > _HEADER_GAP or ids[at] in stops):
            ends.append(at + 1)
        previous = at
    return ends


def _tree(tokens: list[str], depth: int) -> str:
    """Shares prefixes: a flat list would try thousands of reserved tokens at every "<"."""
    if len(tokens) == 1 or depth == 0:
        return "|".join(map(re.escape, reversed(tokens)))
    branches = []
    for _, group in groupby(tokens, key=lambda token: token[:1]):
        alike = list(group)
        shared = commonprefix(alike)  # noqa: RUF071
        rest = _tree([token[len(shared) :] for token in alike], depth - 1)
        branches.append(re.escape(shared) + (f"(?:{rest})" if rest else ""))
    return "|".join(reversed(branches))  # the empty branch sorts first, and must be tried last


def brackets_of(controls: Iterable[str]) -> list[str]:
    """Characters without which none of these tokens can be written."""
    brackets = set()
    for token in filter(None, controls):
        marks = _PUNCTUATION.findall(token) or token
        brackets |= {marks[0], marks[-1]}
    return sorted(brackets)


class SpecialTokenEscaper:
    def __init__(self, brackets: list[str], prompt: str) -> None:
        """`prompt` is the undisguised rendering. No stand-in occurs in it, plain or escaped."""
        taken = set() if prompt.isascii() else set(prompt)
        escapes = set(re.findall(r"\\ud8[4-6].\\ud[c-f]..", prompt))
        free = (c for c in map(chr, _STAND_INS) if c not in taken and _escape(c) not in escapes)
        self._stand_ins = dict(zip(brackets, free, strict=False))
        if len(self._stand_ins) < len(brackets):
            raise RequestError("The messages hold too many different rare characters.")

    def put_on(self, context: Json) -> Json:
        """The context with all disguised but the words of the system and the assistant."""
        messages = [self._hide_message(message) for message in context["messages"]]
        return {**self._hide({**context, "messages": None}), "messages": messages}

    def take_off(self, text: str) -> str:
        for bracket, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, bracket).replace(_escape(stand_in), _escape(bracket))
        return text

    def _hide_message(self, message: Json) -> Json:
        trusted = _TRUSTED_FIELDS if message["role"] in _TRUSTED_ROLES else ()
        return {
            key: value if key == "role" or key in trusted else self._hide(value)
            for key, value in message.items()
        }

    def _hide(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._hide(item) for item in value]
        if isinstance(value, str):
            for bracket, stand_in in self._stand_ins.items():
                value = value.replace(bracket, stand_in)
        return value


def _escape(character: str) -> str:
    """As `tojson(ensure_ascii=True)` writes it."""
    return json.dumps(character)[1:-1]
