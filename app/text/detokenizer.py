"""A reply's text, one token at a time."""

from __future__ import annotations

import codecs

from .tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Holds back an unfinished character, so that all it returns is valid text.

    `special` shows control tokens. `at_start` says that the tokens begin a text, so that the
    space which SentencePiece put before it is dropped.
    """

    def __init__(
        self, tokenizer: Tokenizer, *, special: bool = False, at_start: bool = False
    ) -> None:
        self._piece = tokenizer.piece
        self._special = special
        self._drop_space = at_start and tokenizer._vocabulary.adds_space
        self._utf8 = _Utf8Decoder(errors="replace")

    def push(self, id: int) -> str:
        """The text that this token completes."""
        piece = self._piece(id, self._special)
        if self._drop_space and piece:
            self._drop_space = False
            piece = piece.removeprefix(b" ")
        return self._utf8.decode(piece)

    def flush(self) -> str:
        """End the text: U+FFFD if it stopped inside a character, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)
