"""Special tokens: finding them in text, and escaping those that come from a user or a tool.

A template may cut, join, re-case or quote its input, so searching that input for special tokens
proves nothing. Instead the template is rendered a second time, on input whose brackets (the "<" and
">" of <|im_end|>) are replaced with placeholders. No special token can come of that input, so those
in the output are the template's own.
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
_HEADER_GAP = 4  # tokens between two special tokens of one header, such as a role and a newline
_TRUSTED_ROLES = ("system", "developer", "assistant")
_TRUSTED_FIELDS = ("content", "reasoning_content", "thinking", "reasoning")
# Rare ideographs: they have no case and are printable, so filters and `repr` leave them alone.
_PLACEHOLDERS = range(0x20000, 0x2A6D0)
_PUNCTUATION = re.compile(r"[^\w\s]")


class SpecialTokenEscaper:
    """Replaces brackets with placeholders in one prompt's untrusted text, and restores them."""

    def __init__(self, brackets: list[str], prompt: str) -> None:
        """`prompt` is the unescaped rendering. No placeholder occurs in it, even as JSON."""
        taken = set() if prompt.isascii() else set(prompt)
        escapes = set(re.findall(r"\\ud8[4-6].\\ud[c-f]..", prompt))
        free = (c for c in map(chr, _PLACEHOLDERS) if c not in taken and _as_json(c) not in escapes)
        self._placeholders = dict(zip(brackets, free, strict=False))
        if len(self._placeholders) < len(brackets):
            raise RequestError("The messages hold too many different rare characters.")

    def escape(self, context: Json) -> Json:
        """Escape a template's variables, except the text of the system and the assistant."""
        messages = [self._escape_message(message) for message in context["messages"]]
        return {**self._escape({**context, "messages": None}), "messages": messages}

    def unescape(self, text: str) -> str:
        for bracket, placeholder in self._placeholders.items():
            text = text.replace(placeholder, bracket)
            text = text.replace(_as_json(placeholder), _as_json(bracket))
        return text

    def _escape_message(self, message: Json) -> Json:
        trusted = _TRUSTED_FIELDS if message["role"] in _TRUSTED_ROLES else ()
        return {
            key: value if key == "role" or key in trusted else self._escape(value)
            for key, value in message.items()
        }

    def _escape(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        if isinstance(value, str):
            for bracket, placeholder in self._placeholders.items():
                value = value.replace(bracket, placeholder)
        return value


def brackets_of(special: Iterable[str]) -> list[str]:
    """The characters without which none of these tokens can be written."""
    brackets = set()
    for token in filter(None, special):
        markers = _PUNCTUATION.findall(token) or token
        brackets |= {markers[0], markers[-1]}
    return sorted(brackets)


def special_token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of the tokens. It is one group, so that `split` keeps them."""
    ordered = sorted(set(tokens) - {""})
    return re.compile(f"({_tree(ordered, _MAX_NESTING)})" if ordered else "((?!))")


def message_ends(ids: Sequence[int], special: Container[int], stops: Container[int]) -> list[int]:
    """The positions just after each special token that follows a message's text."""
    ends, previous = [], -1
    for at in [at for at, id in enumerate(ids) if id in special]:
        if at and (at - previous > _HEADER_GAP or ids[at] in stops):
            ends.append(at + 1)
        previous = at
    return ends


def _tree(tokens: list[str], depth: int) -> str:
    """Write sorted tokens as a trie: a flat list would try thousands of them at every "<"."""
    if len(tokens) == 1 or depth == 0:
        return "|".join(map(re.escape, reversed(tokens)))
    branches = []
    for _, group in groupby(tokens, key=lambda token: token[:1]):
        alike = list(group)
        shared = commonprefix(alike)  # noqa: RUF071
        rest = _tree([token[len(shared) :] for token in alike], depth - 1)
        branches.append(re.escape(shared) + (f"(?:{rest})" if rest else ""))
    return "|".join(reversed(branches))  # the empty branch sorts first, and must be tried last


def _as_json(character: str) -> str:
    """The character as `tojson(ensure_ascii=True)` writes it."""
    return json.dumps(character)[1:-1]
