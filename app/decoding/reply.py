"""A sequence's tokens as chunks of text, kept until their reader comes for them."""

from __future__ import annotations

import asyncio
import time
from collections import deque

from ..core.errors import LayershiftError
from ..core.request import Chunk, FinishReason, Parser, Request, Token, Usage
from ..text.detokenizer import Detokenizer
from ..text.tokenizer import Tokenizer
from .stopping import StopFinder

_NOTHING = Chunk("")


class _PlainText:
    is_done, reasoning_tokens = False, 0

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._detokenizer = Detokenizer(tokenizer)

    def push(self, token: int) -> list[Chunk]:
        return [Chunk(self._detokenizer.push(token))]

    def flush(self, is_cut: bool) -> list[Chunk]:
        return [Chunk(self._detokenizer.flush())]

    def has_unfinished_call(self) -> bool:
        return False


class Reply:
    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self._request, self._tokenizer = request, tokenizer
        self._parser: Parser = request.reader.start() if request.reader else _PlainText(tokenizer)
        self._stops = StopFinder(request.stop)
        self._has_called = False
        self._prompt = [Token(request.prompt[0])]  # grows as it is scored
        self._generated = self.cached_tokens = self.guessed = self.accepted = 0
        self._started = self._first = self._last = time.perf_counter()
        self._chunks: deque[Chunk | LayershiftError] = deque()
        self._arrived = asyncio.Event()

    def start(self) -> None:
        """It has left the queue."""
        if not self._generated:
            self._started = time.perf_counter()

    def score(self, token: Token) -> None:
        """Take the next token of the prompt."""
        self._prompt.append(token)

    def add(self, token: Token, is_last: bool) -> bool:
        """Take a generated token, and tell whether the reply has ended."""
        self._last = time.perf_counter()
        if not self._generated:
            self._first = self._last
            self._echo()
        self._generated += 1
        if token.id in self._tokenizer.stop_ids:
            self.finish("stop")
            return True
        parts = self._before_stop(self._parser.push(token.id))
        new = parts[0] if len(parts) == 1 else Chunk.join(parts) if parts else _NOTHING
        last = Chunk(
            new.text,
            (token,),
            reasoning=new.reasoning,
            tool_calls=new.tool_calls,
            cached_tokens=self.cached_tokens,
        )
        if self._stops.found or self._parser.is_done or is_last:
            self.finish("stop" if self._parser.is_done else "length", last)
            return True
        self._chunks.append(last)
        return False

    def finish(self, reason: FinishReason, last: Chunk = _NOTHING) -> None:
        if not self._generated:
            self._first = self._last = time.perf_counter()
            self._echo()
        parts = [last]
        if not self._stops.found:
            held = self._parser.flush(is_cut=reason == "length")
            parts += [*self._before_stop(held), Chunk(self._stops.flush())]
        if self._has_called and self._parser.has_unfinished_call():
            reason = "length"  # the one reason by which clients know not to run a call
        elif self._stops.found:
            reason = "stop"
        elif reason == "stop" and self._has_called:
            reason = "tool_calls"
        counts = len(self._request.prompt), self._generated, self.cached_tokens
        times = 1000 * (self._first - self._started), 1000 * (self._last - self._first)
        usage = Usage(*counts, *times, self._parser.reasoning_tokens, self.guessed, self.accepted)
        end = Chunk("", (), reason, usage, stop=self._stops.found, cached_tokens=self.cached_tokens)
        self._chunks.append(Chunk.join([*parts, end]))

    def fail(self, error: LayershiftError) -> None:
        self._chunks.append(error)

    def wake_reader(self) -> None:
        """Separate from adding, so that the next step can be on its way first."""
        self._arrived.set()

    async def read(self) -> Chunk:
        while not self._chunks:
            self._arrived.clear()
            await self._arrived.wait()
        chunk = self._chunks.popleft()
        if isinstance(chunk, LayershiftError):
            raise chunk
        return chunk

    def _before_stop(self, parts: list[Chunk]) -> list[Chunk]:
        """Stop strings count in the text alone, and do not reach across a call."""
        shown = []
        for part in parts:
            if part.tool_calls:
                self._has_called = True
                shown.append(Chunk(self._stops.flush()))
            shown.append(Chunk(self._stops.push(part.text)) if part.text else part)
            if self._stops.found:
                break
        return shown

    def _echo(self) -> None:
        if self._request.echo:
            prompt = self._request.prompt
            tokens = (*self._prompt, *map(Token, prompt[len(self._prompt) :]))
            self._chunks.append(Chunk(self._tokenizer.decode(prompt), tokens))
