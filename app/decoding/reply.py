"""A sequence's tokens as chunks of text, kept until their reader comes for them."""

from __future__ import annotations

import asyncio
import time
from collections import deque

from ..core.errors import LayershiftError
from ..core.request import Chunk, FinishReason, Request, Token, Usage
from ..text.detokenizer import Detokenizer
from ..text.tokenizer import Tokenizer
from .stopping import StopFinder


class Reply:
    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self._request, self._tokenizer = request, tokenizer
        self._detokenizer = Detokenizer(tokenizer)
        self._stops = StopFinder(request.stop)
        self._prompt = [Token(request.prompt[0])]  # grows as it is scored
        self._generated = self.cached_tokens = 0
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
        text = self._stops.push(self._detokenizer.push(token.id))
        if self._stops.found or is_last:
            self.finish("length", text, (token,))
            return True
        self._chunks.append(Chunk(text, (token,)))
        return False

    def finish(self, reason: FinishReason, text: str = "", tokens: tuple[Token, ...] = ()) -> None:
        if not self._generated:
            self._first = self._last = time.perf_counter()
            self._echo()
        if not self._stops.found:
            text += self._stops.push(self._detokenizer.flush()) + self._stops.flush()
        times = 1000 * (self._first - self._started), 1000 * (self._last - self._first)
        usage = Usage(len(self._request.prompt), self._generated, self.cached_tokens, *times)
        stop = self._stops.found
        self._chunks.append(Chunk(text, tokens, "stop" if stop else reason, usage, stop=stop))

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

    def _echo(self) -> None:
        if self._request.echo:
            prompt = self._request.prompt
            tokens = (*self._prompt, *map(Token, prompt[len(self._prompt) :]))
            self._chunks.append(Chunk(self._tokenizer.decode(prompt), tokens))
