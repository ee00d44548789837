"""One reply on `/ws/chat`, and the record of it that a cancel needs."""

import time

from ..core.request import Usage
from ..engine import Engine
from .generation import Generation
from .options import Options
from .sockets import Socket
from .usage import counts, timings
from .wire import Json


class Turn:
    def __init__(self, messages: list[Json]) -> None:
        self.messages = messages
        self.text = ""  # what the client has been sent
        self._finish_reason = "cancelled"  # until the engine gives another
        self._usage: Usage | None = None
        self._prompt_tokens = self._completion_tokens = 0
        self._started = self._first = self._latest = time.perf_counter()

    async def stream(self, engine: Engine, options: Options, socket: Socket) -> None:
        prompt = await engine.encode_chat(self.messages, variables=options.template_variables)
        request = options.request(prompt, engine.settings.sampling)
        async with Generation(engine, [request]) as generation:
            self._prompt_tokens = len(prompt)
            async for arrived in generation:
                chunk = arrived[0]
                self._count(len(chunk.tokens))
                if chunk.text:
                    self.text += chunk.text
                    await socket.send({"type": "token", "text": chunk.text})
        self._finish_reason, self._usage = chunk.finish_reason or "stop", chunk.usage

    def done(self) -> Json:
        """The last frame. The engine reports no usage for a cancelled reply, so ours stands in."""
        usage = self._usage or Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self._completion_tokens,
            cached_tokens=0,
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
