"""Blocks or items, gathered into chat messages of a form that every template takes.

A reply as blocks that open, grow and close, which is how Messages and Responses tell it.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec
from aiohttp import web

from ...core.errors import RequestError
from ...core.request import Chunk, Json, Request, Usage, are_whole_arguments
from ...engine import Engine
from .. import streaming
from ..generation import Generation, next_or_nothing
from ..http import json_response

Kind = Literal["reasoning", "text", "call"]


@dataclass
class _Message:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    answers: Json = field(default_factory=dict)  # which call a result belongs to

    def whole(self) -> Json:
        separator = "" if self.role == "assistant" else "\n\n"
        message = {"role": self.role, "content": separator.join(self.texts), **self.answers}
        extras = {"reasoning_content": "".join(self.thoughts), "tool_calls": self.calls}
        return message | {name: value for name, value in extras.items() if value}


class Transcript:
    """Many templates want roles to alternate, and one system message, at the start."""

    def __init__(self) -> None:
        self._messages: list[_Message] = []
        self._names: dict[str, str] = {}

    def say(self, role: str, text: str) -> None:
        if role in ("system", "developer"):
            if not text:
                return
            # A late instruction stays where it is, so that the prompt before it is reused.
            role = "user" if self._messages and self._messages[-1].role != "system" else "system"
        texts = self._continue(role).texts
        if text:
            texts.append(text)

    def think(self, text: str) -> None:
        if text:
            self._continue("assistant").thoughts.append(text)

    def call(self, id: str, name: str, arguments: Json | str) -> None:
        self._names[id] = name
        function = {"name": name, "arguments": arguments}
        self._continue("assistant").calls.append(
            {"id": id, "type": "function", "function": function}
        )

    def result(self, id: str, text: str) -> None:
        if id not in self._names:
            raise RequestError(
                f"A tool's result answers {id!r:.80}, but no earlier call has that id. "
                "Send the whole conversation."
            )
        answers = {"tool_call_id": id, "name": self._names[id]}
        self._messages.append(_Message("tool", [text], answers=answers))

    def messages(self) -> list[Json]:
        if not self._messages:
            raise RequestError("The conversation is empty. Send at least one message.")
        return [message.whole() for message in self._messages]

    def _continue(self, role: str) -> _Message:
        if not self._messages or self._messages[-1].role != role:
            self._messages.append(_Message(role))
        return self._messages[-1]


def function_tool(
    name: str, description: str | None, parameters: Json | None, strict: bool | None = None
) -> Json:
    schema = parameters or {"type": "object", "properties": {}}
    function: Json = {"name": name, "description": description or "", "parameters": schema}
    return {"type": "function", "function": function | {"strict": True} if strict else function}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def not_text(kind: str) -> RequestError:
    return RequestError(
        f"Content of type {kind!r:.40} is not supported here. "
        "Send only text and tool calls: no images, audio or files."
    )


def built_in(kind: str) -> RequestError:
    return RequestError(
        f"This server has no built-in tools such as {kind!r:.40}. "
        "Define a tool with a schema, and run it in the client."
    )


@dataclass
class OutputBlock:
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
        self._blocks: list[OutputBlock] = []
        self._last = Chunk("")
        self._usage = Usage(len(request.prompt), 0, 0, 0.0, 0.0)

    async def send(self, request: web.Request, stream: bool) -> web.StreamResponse:
        async with Generation(self._engine, [self._request]) as generation:
            if stream:
                return await streaming.send_events(request, self._events(generation), self._failure)
            (reply,) = await generation.whole()
        for _ in self._take(reply):
            pass
        return json_response(self._whole())

    async def stream_failure(self, request: web.Request, error: Exception) -> web.StreamResponse:
        """Send a stream that begins, and then fails at once."""

        async def failing() -> AsyncGenerator[bytes, None]:
            yield self._spell(self._begun())
            raise error

        return await streaming.send_events(request, failing(), self._failure)

    @abstractmethod
    def _whole(self) -> Json:
        """The reply so far."""

    @abstractmethod
    def _begun(self) -> Iterator[Json]: ...

    @abstractmethod
    def _opened(self, block: OutputBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _grown(self, block: OutputBlock, piece: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, block: OutputBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _ended(self) -> Iterator[Json]: ...

    @abstractmethod
    def _waiting(self) -> Iterator[Json]: ...

    @abstractmethod
    def _failed(self, error: Json) -> Iterator[Json]: ...

    async def _events(self, generation: Generation) -> AsyncGenerator[bytes, None]:
        yield self._spell(self._begun())
        while (arrived := await next_or_nothing(generation)) is not None:
            if data := self._spell(self._take(arrived[0]) if arrived else self._waiting()):
                yield data

    def _failure(self, error: Json) -> bytes:
        return self._spell(self._failed(error))

    def _spell(self, values: Iterable[Json]) -> bytes:
        return b"".join(map(streaming.named_event, values))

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
        self._blocks.append(OutputBlock(kind, len(self._blocks), call_id, name))
        yield from self._opened(self._blocks[-1])

    def _grow(self, piece: str) -> Iterator[Json]:
        if piece:
            self._blocks[-1].pieces.append(piece)
            yield from self._grown(self._blocks[-1], piece)
