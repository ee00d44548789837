"""Guessing a sequence's next tokens, for the model to check in one pass."""

from __future__ import annotations

from typing import Protocol

from ..core.sequence import Sequence

# How many tokens in common with an earlier place earn how many guesses from it.
_MATCHES = ((8, 15), (4, 8), (3, 4), (2, 2))


class Drafter(Protocol):
    """Guesses cost only time: every token of a reply is the model's own."""

    most: int  # guesses at a time

    async def guess(self, sequence: Sequence, count: int) -> list[int]:
        """Up to `count` tokens. No step of the sequence is in flight, and no move can commit."""

    def forget(self, sequence: Sequence) -> None:
        """It has ended."""


class Ngram:
    """What followed the latest tokens the last time that they came up."""

    def __init__(self, most: int) -> None:
        self.most = most

    async def guess(self, sequence: Sequence, count: int) -> list[int]:
        packed = sequence.packed
        for length, earned in _MATCHES:
            tail, at = packed[-4 * length :], len(packed) - 4
            while (at := packed.rfind(tail, 0, at)) > 0 and at % 4:
                at += len(tail) - 1  # it straddles tokens, so look further back
            if at >= 0:
                following = sequence.tokens[at // 4 + length :][: min(count, earned)]
                return (following * count)[: min(count, earned)]  # a short loop goes round again
        return []

    def forget(self, sequence: Sequence) -> None:
        pass
