"""Tokenizing a long text a window at a time, since `tokenizers` needs about 250 bytes a token."""

from __future__ import annotations

from collections.abc import Callable, Iterator

WINDOW = 1 << 16  # characters
_CONTEXT = 1024  # characters on each side of a cut that are looked at
_MOST_TRIES = 300  # more than the longest token's characters

Encode = Callable[[str], list[int]]


def encode_in_windows(encode: Encode, text: str) -> Iterator[list[int]]:
    """The text's tokens, in order. Each window is cut between two tokens, and the next is encoded
    behind the text before it. So the tokens are those of the whole text, unless a run of digits or
    of one character fills all that context."""
    start = 0
    while start < len(text):
        end = _cut(encode, text, start + WINDOW) if len(text) - start > WINDOW else len(text)
        context = text[max(0, start - _CONTEXT) : start]
        before, ids = encode(context), encode(context + text[start:end])
        yield ids[len(before) :] if ids[: len(before)] == before else encode(text[start:end])
        start = end


def _cut(encode: Encode, text: str, limit: int) -> int:
    """The last place up to `limit` at which what follows does not change the tokens before it."""
    for at in range(limit, limit - _MOST_TRIES, -1):
        before = encode(text[at - _CONTEXT : at])
        if encode(text[at - _CONTEXT : at + _CONTEXT])[: len(before)] == before:
            return at
    return limit
