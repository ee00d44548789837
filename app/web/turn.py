"""One reply on `/ws/chat`, and the record of it that a cancel needs."""

import time

from ..core.request import Usage
from ..engine import Engine
from .generation import Generation
from .options import Options
from .prompts import Chat
from .sockets import Socket
from .usage import counts, timings
from .wire import Json


class Message(Options, kw_only=True):
    content: str | None = None
    messages: list[Json] | None = None  # replaces the history; `content`, if any, follows it
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = None


class Turn:
    def __init__(self, messages: list[Json]) -> None:
        self.messages = messages
        self.text = self.reasoning = ""  # what the client has been sent
        self._finish_reason = "cancelled"  # until the engine gives another
        self._usage: Usage | None = None
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0
        self._started = self._first = self._latest = time.perf_counter()

    async def stream(self, engine: Engine, message: Message, socket: Socket) -> None:
        prompt = await Chat(
            messages=self.messages,
            chat_template_kwargs=message.chat_template_kwargs,
            reasoning_effort=message.reasoning_effort,
        ).prepare(engine)
        request = message.request(prompt, engine.sampling)
        async with Generation(engine, [request]) as generation:
            self._prompt_tokens = len(prompt.tokens)
            async for arrived in generation:
                chunk = arrived[0]
                self._cached_tokens = chunk.cached_tokens
                self._count(len(chunk.tokens))
                if chunk.reasoning:
                    self.reasoning += chunk.reasoning
                    await socket.send({"type": "reasoning", "text": chunk.reasoning})
                if chunk.text:
                    self.text += chunk.text
                    await socket.send({"type": "token", "text": chunk.text})
        self._finish_reason, self._usage = chunk.finish_reason or "stop", chunk.usage

    def history(self) -> list[Json]:
        thought = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return [*self.messages, {"role": "assistant", "content": self.text, **thought}]

    def done(self) -> Json:
        """The last frame. The engine reports no usage for a cancelled reply, so ours stands in."""
        usage = self._usage or Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self._completion_tokens,
            cached_tokens=self._cached_tokens,
            prompt_ms=1000 * (self._first - self._started),
            completion_ms=1000 * (self._latest - self._first),
        )
        return {
            "type": "done",
            "finish_reason": self._finish_reason,
            "usage": counts(usage),
            "timings": timings(usage),
        }

    def _count(self, tokens: int) -> None:
        self._latest = time.perf_counter()
        if not self._completion_tokens:
            self._first = self._latest
        self._completion_tokens += tokens
