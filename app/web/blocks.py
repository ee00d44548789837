"""A reply as blocks that open, grow and close, which is how Messages and Responses tell it."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec
from aiohttp import web

from ..core.request import Chunk, Request, Usage, are_whole_arguments
from ..engine import Engine
from . import events
from .generation import Generation
from .wire import Json, json_response

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # by the limit on tokens

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def is_finished(self) -> bool:
        return are_whole_arguments(self.text) if self.kind == "call" else not self.is_cut

    @property
    def arguments(self) -> Json:
        """A call's, or none if it is unfinished."""
        return msgspec.json.decode(self.text, type=Json) if self.is_finished else {}


class BlockAnswer(ABC):
    """Subclasses spell the events. A whole reply takes the same way, and its events are dropped."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine, self._request = engine, request
        self._id = secrets.token_hex(12)
        self._blocks: list[Block] = []
        self._last = Chunk("")
        self._usage = Usage(len(request.prompt), 0, 0, 0.0, 0.0)

    async def send(self, request: web.Request, stream: bool) -> web.StreamResponse:
        async with Generation(self._engine, [self._request]) as generation:
            if stream:
                return await events.stream(request, self._events(generation), self._failure)
            (reply,) = await generation.whole()
        for _ in self._take(reply):
            pass
        return json_response(self._whole())

    async def stream_failure(self, request: web.Request, error: Exception) -> web.StreamResponse:
        """Send a stream that begins, and then fails at once."""

        async def failing() -> AsyncGenerator[bytes, None]:
            yield self._spell(self._begun())
            raise error

        return await events.stream(request, failing(), self._failure)

    @abstractmethod
    def _whole(self) -> Json:
        """The reply so far."""

    @abstractmethod
    def _begun(self) -> Iterator[Json]: ...

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, piece: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _ended(self) -> Iterator[Json]: ...

    @abstractmethod
    def _waiting(self) -> Iterator[Json]: ...

    @abstractmethod
    def _failed(self, error: Json) -> Iterator[Json]: ...

    async def _events(self, generation: Generation) -> AsyncGenerator[bytes, None]:
        yield self._spell(self._begun())
        while (arrived := await events.next_or_nothing(generation)) is not None:
            if data := self._spell(self._take(arrived[0]) if arrived else self._waiting()):
                yield data

    def _failure(self, error: Json) -> bytes:
        return self._spell(self._failed(error))

    def _spell(self, values: Iterable[Json]) -> bytes:
        return b"".join(map(events.named_event, values))

    def _take(self, chunk: Chunk) -> Iterator[Json]:
        for call in chunk.tool_calls:
            if call.id is None:  # the rest of the open call came before anything else
                yield from self._grow(call.arguments)
        texts: dict[Kind, str] = {"reasoning": chunk.reasoning, "text": chunk.text}
        for kind, text in texts.items():
            if text:
                if not self._blocks or self._blocks[-1].kind != kind:
                    yield from self._open(kind)
                yield from self._grow(text)
        for call in chunk.tool_calls:
            if call.id is not None:
                yield from self._open("call", call.id, call.name or "")
                yield from self._grow(call.arguments)
        if chunk.usage:
            self._last, self._usage = chunk, chunk.usage
            if not self._blocks:  # clients read the first block without looking
                yield from self._open("text")
            self._blocks[-1].is_cut = chunk.finish_reason == "length"
            yield from self._closed(self._blocks[-1])
            yield from self._ended()

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Json]:
        if self._blocks:
            yield from self._closed(self._blocks[-1])
        self._blocks.append(Block(kind, len(self._blocks), call_id, name))
        yield from self._opened(self._blocks[-1])

    def _grow(self, piece: str) -> Iterator[Json]:
        if piece:
            self._blocks[-1].pieces.append(piece)
            yield from self._grown(self._blocks[-1], piece)
