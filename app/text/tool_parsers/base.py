"""The course that most replies take: reasoning, then text and calls.

Telling a reply's text from its reasoning and its calls, token by token.
"""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from ...core.request import Chunk, Json
from ..grammar.lark import GAP, Lark
from ..messages import NAME_CHARACTERS, Tools, is_name
from ..tokenizer import Detokenizer, Tokenizer
from .stream import LastCall, Malformed, Parts, Reading, Scanner, code_of

# Where the prompt leaves off: before all, inside the reasoning, just after it, or inside the text.
Start = Literal["fresh", "reasoning", "answer", "text"]


@dataclass(frozen=True)
class ReasoningMarkers:
    opener: str = "<think>"
    closer: str = "</think>"
    wrapper: tuple[str, str] | None = None  # around the answer that follows


@dataclass(frozen=True)
class Expected:
    """What is known of a reply before it begins."""

    tools: Tools = field(default_factory=Tools)
    thinking: ReasoningMarkers | None = None  # None: the model is not known to reason
    start: Start = "fresh"
    has_format: bool = False  # it is calls alone, or else an answer in which no mark counts


class ToolParser(ABC):
    opener: str  # begins a block of calls
    aliases: tuple[str, ...] = ()  # what models write in its place
    gap = ""  # between two blocks
    bare: tuple[str, ...] = ()  # how a reply may begin that is calls with no opener
    inner_opener = ""  # begins a call within a block, but models may write it alone
    several = True  # a message may hold more than one call

    @abstractmethod
    def read_calls(self, scanner: Scanner, parts: Parts, tools: Tools) -> Reading[None]:
        """Read a block, from after its opener."""

    @abstractmethod
    def call_rule(self, lark: Lark, name: str, schema: Json | None) -> str:
        """With no schema, any arguments will do."""

    def calls_rule(self, lark: Lark, call: str, several: bool) -> str:
        """All of a reply's calls, from after the first opener."""
        return f"{call} ({lark.mark(self.gap + self.opener)} {call})*" if several else call

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def for_template(self, messages: list[Json]) -> list[Json]:
        """A conversation, changed where this family's templates would refuse it."""
        return messages

    def read_reply(self, scanner: Scanner, parts: Parts, expected: Expected) -> Reading[None]:
        tools = expected.tools
        openers = tuple(filter(None, (self.opener, *self.aliases, self.inner_opener)))
        openers = openers if tools.schemas else ()
        closers = yield from self._read_reasoning(scanner, parts, expected, openers)
        mark = None
        if openers and expected.start != "text":
            yield from scanner.space()
            parts.text(scanner.settle())
            mark = yield from scanner.take(*openers)
            if not mark and not expected.has_format and (yield from scanner.peek()) in self.bare:
                with suppress(Malformed):
                    yield from self.read_bare_calls(scanner, parts, tools)
        marks = () if expected.has_format and not mark else (*openers, *closers)
        while True:
            if mark in openers:
                with suppress(Malformed):
                    yield from self._read_block(scanner, parts, tools, mark)
            elif mark:
                scanner.settle()
            parts.text(scanner.settle())
            if not (mark := (yield from scanner.until(*marks, sink=parts.text))):
                return

    def read_bare_calls(self, scanner: Scanner, parts: Parts, tools: Tools) -> Reading[None]:
        """Read what may be a call without its opener, or just text."""
        return self.read_calls(scanner, parts, tools)

    def reply_rule(self, lark: Lark, expected: Expected, answer: str | None) -> str:
        """`answer` is what the text must be, if it is not free."""
        tools, thinking = expected.tools, expected.thinking
        may_reason = thinking and expected.start == "fresh"
        options = [] if tools.required or not answer else [answer]
        if tools.schemas:
            calls = self.all_calls_rule(lark, tools)
            openers = (self.opener, *self.aliases)
            options += [f"{lark.mark(opener)} {calls}" for opener in openers]
            if self.bare and not answer:
                options.append(calls)
            if not (tools.required or answer):
                reserved = [thinking.opener] if thinking and may_reason else []
                text = lark.not_starting([*reserved, *(start + '"' for start in self.bare)])
                options += [f"{text}?", *(f"{lark.until(each, text)} {calls}" for each in openers)]
        rest = lark.either(options)
        if not thinking:
            return rest
        is_free = not (tools.required or answer)  # then the text takes the white space
        gap = "" if is_free else f"{GAP}?"
        reasoning = f"{lark.until(thinking.closer)} {gap}"
        if may_reason:
            return f"({lark.mark(thinking.opener)} {reasoning})? {rest}"
        return f"{reasoning if expected.start == 'reasoning' else gap} {rest}"

    def all_calls_rule(self, lark: Lark, tools: Tools) -> str:
        call = lark.either(
            self.call_rule(lark, name, schema if name in tools.enforced else None)
            for name, schema in tools.schemas.items()
        )
        return lark.rule(self.calls_rule(lark, call, self.several and tools.parallel))

    def _read_block(
        self, scanner: Scanner, parts: Parts, tools: Tools, opener: str | None
    ) -> Reading[None]:
        read = self.read_bare_calls if opener == self.inner_opener else self.read_calls
        return read(scanner, parts, tools)

    def _read_reasoning(
        self, scanner: Scanner, parts: Parts, expected: Expected, openers: tuple[str, ...]
    ) -> Reading[tuple[str, ...]]:
        """Returns the marks to drop from the text that follows."""
        thinking, start = expected.thinking or ReasoningMarkers(), expected.start
        if start == "fresh" and (expected.thinking or not expected.has_format):
            yield from scanner.space()
            if (yield from scanner.take(thinking.opener)):
                start = "reasoning"
                scanner.settle()
        if start == "reasoning":
            parts.is_reasoning = True
            marks = thinking.closer, *openers
            while (mark := (yield from scanner.until(*marks, sink=parts.reasoning))) in openers:
                if (yield from scanner.look_ahead(self._ends_in_calls(scanner, expected, mark))):
                    scanner.put_back()
                    break
                parts.reasoning(scanner.settle())
            scanner.settle()
        if start in ("reasoning", "answer"):
            parts.end_reasoning()
            if thinking.wrapper and not expected.has_format:
                yield from close(scanner, thinking.wrapper[0])
                return thinking.wrapper[1:]
        return ()

    def _ends_in_calls(
        self, scanner: Scanner, expected: Expected, opener: str | None
    ) -> Reading[bool]:
        """Whether the rest of the reply is whole calls to tools on offer, and nothing else. Models
        sometimes forget to close their reasoning first. Anything less is a mere mention."""
        found = Parts(self.new_id, True, True)
        while opener:
            yield from self._read_block(scanner, found, expected.tools, opener)
            yield from scanner.space()
            opener = yield from scanner.take(
                self.opener, *self.aliases, self.inner_opener or opener
            )
        names = {call.name for chunk in found.found for call in chunk.tool_calls if call.name}
        are_whole = names <= expected.tools.schemas.keys() and not found.has_unfinished_call()
        return are_whole and (yield from scanner.is_finished())


def read_name(scanner: Scanner) -> Reading[str]:
    yield from scanner.space()
    name = yield from scanner.run(NAME_CHARACTERS)
    if not is_name(name):
        raise Malformed
    return name


def close(scanner: Scanner, *marks: str) -> Reading[None]:
    """Read the end of a block, which models sometimes leave out."""
    yield from scanner.space()
    if (yield from scanner.take(*marks, cut=True)):
        scanner.settle()


@dataclass(frozen=True)
class ReplyReader:
    tokenizer: Tokenizer
    format: ToolParser
    expected: Expected

    def start(self) -> ReplyParser:
        return ReplyParser(self)


class ReplyParser:
    def __init__(self, reader: ReplyReader) -> None:
        tools = reader.expected.tools
        self._controls = reader.tokenizer.vocab.control_ids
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
