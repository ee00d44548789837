"""Telling a reply's text from its reasoning and its calls, token by token."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.request import Chunk
from .detokenizer import Detokenizer
from .formats.base import Expected, Format
from .parts import LastCall, Parts
from .scanner import Reading, Scanner, code_of
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class ReplyReader:
    tokenizer: Tokenizer
    format: Format
    expected: Expected

    def start(self) -> ReplyParser:
        return ReplyParser(self)


class ReplyParser:
    def __init__(self, reader: ReplyReader) -> None:
        tools = reader.expected.tools
        self._controls = reader.tokenizer._vocabulary.control_ids
        self._detokenizer = Detokenizer(reader.tokenizer)
        self._scanner = Scanner(reader.tokenizer)
        self._parts = Parts(reader.format.new_id, bool(tools.schemas), tools.parallel)
        self._reading: Reading[None] = reader.format.read_reply(
            self._scanner, self._parts, reader.expected
        )
        self.is_done = False
        self.reasoning_tokens = 0
        self._advance("")

    def push(self, token: int) -> list[Chunk]:
        was_reasoning = self._parts.is_reasoning
        if token in self._controls:
            found = self._advance(self._detokenizer.flush() + code_of(token))
        else:
            found = self._advance(self._detokenizer.push(token))
        self.reasoning_tokens += was_reasoning or self._parts.is_reasoning
        return found

    def has_unfinished_call(self) -> bool:
        return self._parts.has_unfinished_call()

    def flush(self, is_cut: bool = False) -> list[Chunk]:
        self._scanner.has_ended, self._scanner.is_cut = True, is_cut
        return self._advance(self._detokenizer.flush())

    def _advance(self, text: str) -> list[Chunk]:
        if not self.is_done:
            self._scanner.feed(text)
            try:
                next(self._reading)
            except (StopIteration, LastCall):
                self.is_done = True
                self._parts.end()
        found, self._parts.found = self._parts.found, []
        return found
