"""What OpenAI's two routes share: choices in an envelope, whole or streamed."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Protocol

import msgspec
from aiohttp import web

from ..core.request import Chunk, Request, Usage
from ..engine import Engine
from ..text.tokenizer import Tokenizer
from . import events
from .generation import Generation
from .options import Options
from .usage import counts, timings, total
from .wire import Json, json_response

MAX_CHOICES = 1024
INLINE_LOGPROBS = 500  # spelling out more would hold up the loop for over a millisecond


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Body(Options, kw_only=True):
    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)


class Choice(Protocol):
    """Writes one reply in a route's own format."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    streamed_object: ClassVar[str]

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer) -> None: ...

    def whole(self, reply: Chunk) -> Json: ...

    def streamed(self, chunk: Chunk) -> list[Json]: ...


def _failed(error: Json) -> bytes:
    return events.event({"error": error})


class Answer:
    """`body.n` choices for each prompt's request."""

    def __init__(
        self, engine: Engine, body: Body, prompts: Sequence[Request], choice: type[Choice]
    ) -> None:
        requests = [replace(request, choice=n) for request in prompts for n in range(body.n)]
        self._body = body
        self._generation = Generation(engine, requests)
        self._choices = [
            choice(index, request, engine.tokenizer) for index, request in enumerate(requests)
        ]
        self._logprobs_per_token = 0 if prompts[0].logprobs is None else prompts[0].logprobs + 1
        self._usages: dict[int, Usage] = {}
        self._envelope = {
            "id": f"{choice.id_prefix}-{secrets.token_hex(12)}",
            "object": choice.streamed_object if body.stream else choice.whole_object,
            "created": int(time.time()),
            "model": engine.name,
        }

    async def send(self, request: web.Request) -> web.StreamResponse:
        async with self._generation:
            if self._body.stream:
                return await events.stream(request, self._events(), _failed)
            replies = dict(enumerate(await self._generation.whole()))
        if self._is_heavy(replies):
            return await asyncio.to_thread(self._whole, replies)
        return self._whole(replies)

    def _whole(self, replies: Mapping[int, Chunk]) -> web.Response:
        self._usages = {index: reply.usage for index, reply in replies.items() if reply.usage}
        choices = [self._choices[index].whole(reply) for index, reply in replies.items()]
        return json_response({**self._envelope, "choices": choices, **self._cost()})

    async def _events(self) -> AsyncGenerator[bytes, None]:
        while (arrived := await events.next_or_nothing(self._generation)) is not None:
            if not arrived:
                yield b":\n\n"  # a comment
            elif self._is_heavy(arrived):
                yield await asyncio.to_thread(self._streamed, arrived)
            elif data := self._streamed(arrived):
                yield data
        if self._body.stream_options.include_usage:
            yield events.event({**self._envelope, "choices": [], **self._cost()})
        yield b"data: [DONE]\n\n"

    def _streamed(self, arrived: Mapping[int, Chunk]) -> bytes:
        messages: list[Json] = []
        for index, chunk in arrived.items():
            for part in self._choices[index].streamed(chunk):
                messages.append({**self._envelope, "choices": [part]})
            if chunk.usage:
                self._usages[index] = chunk.usage
                messages[-1]["timings"] = timings(chunk.usage)
        return b"".join(map(events.event, messages))

    def _cost(self) -> Json:
        usage = total([usage for _, usage in sorted(self._usages.items())], self._body.n)
        return {"usage": counts(usage), "timings": timings(usage)}

    def _is_heavy(self, chunks: Mapping[int, Chunk]) -> bool:
        tokens = sum(len(chunk.tokens) for chunk in chunks.values())
        return tokens * self._logprobs_per_token > INLINE_LOGPROBS
