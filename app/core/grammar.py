"""What the decode loop needs of a grammar."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol


class Matcher(Protocol):
    """Follows one reply. It is used by one thread at a time."""

    def allowed(self, kept: int, tokens: Sequence[int]) -> bytes:
        """What may follow the first `kept` tokens that it has been given, and then `tokens`.

        Token i is bit i % 8 of byte i // 8; tokens past the end are not allowed. Where the text
        may end, the stop tokens are. It frees the GIL, and raises `RequestError` at a dead end.
        """


class Grammar(Protocol):
    def start(self) -> Matcher:
        """Quick, as the event loop calls it."""
