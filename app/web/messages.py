"""Anthropic's `/v1/messages`."""

import asyncio
import re
from collections.abc import Iterator
from dataclasses import replace

import msgspec
from aiohttp import web

from .blocks import Block, BlockAnswer
from .bodies import with_body
from .errors import anthropic_error
from .messages_in import MessagesInput
from .options import UNSUPPORTED, Options
from .state import loaded
from .wire import Json, json_response

routes = web.RouteTableDef()

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
SIGNATURE = "unsigned"  # some clients drop a thinking block whose signature is empty
# Claude Code puts the session into its user id, but its sessions should share their system prompt.
_SESSION = re.compile(r'_session_[0-9a-f-]+$|"session_id": ?"[^"]*"')


class Metadata(msgspec.Struct):
    user_id: str | int | None = None


class MessagesOptions(Options, kw_only=True):
    unsupported = UNSUPPORTED | {"mcp_servers": ([],), "container": ()}

    stop: str | list[str] = msgspec.field(default_factory=list, name="stop_sequences")
    stream: bool = False
    metadata: Metadata = msgspec.field(default_factory=Metadata)

    def _end_user(self) -> str:
        return super()._end_user() or _SESSION.sub("", str(self.metadata.user_id or ""))


class MessageAnswer(BlockAnswer):
    def _whole(self) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._engine.name,
            "content": [_content(self._as_whole(block), SIGNATURE) for block in self._blocks],
            **self._stop(),
            "usage": self._counts(),
        }

    def _begun(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._whole()}

    def _opened(self, block: Block) -> Iterator[Json]:
        content = _content(block, "")
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _grown(self, block: Block, piece: str) -> Iterator[Json]:
        kind, key = DELTAS[block.kind]
        yield _delta(block, {"type": kind, key: piece})

    def _closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def _ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._counts()}
        yield {"type": "message_stop"}

    def _waiting(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def _failed(self, error: Json) -> Iterator[Json]:
        yield anthropic_error(error)

    def _as_whole(self, block: Block) -> Block:
        """A broken call becomes text, since agents would run a `tool_use` with no input. One that
        `max_tokens` cut short stays a call, as it does in Anthropic's own API."""
        is_at_limit = block.is_cut and self._usage.completion_tokens == self._request.max_tokens
        is_broken = block.kind == "call" and not (block.is_finished or is_at_limit)
        return replace(block, kind="text") if is_broken else block

    def _stop(self) -> Json:
        reason = STOP_REASONS.get(self._last.finish_reason or "")
        if reason == "end_turn" and self._last.stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": self._last.stop}
        return {"stop_reason": reason, "stop_sequence": None}

    def _counts(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # clients add the three up
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _content(block: Block, signature: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    arguments = msgspec.Raw(block.text) if block.is_finished else {}  # numbers keep their digits
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


@routes.post("/v1/messages")
@with_body
async def messages(
    request: web.Request, given: MessagesInput, options: MessagesOptions
) -> web.StreamResponse:
    """Anthropic's Messages."""
    engine = loaded(request.app)
    prompt = await (await asyncio.to_thread(given.chat)).prepare(engine)
    asked = options.request(prompt, engine.sampling)
    return await MessageAnswer(engine, asked).send(request, options.stream)


@routes.post("/v1/messages/count_tokens")
@with_body
async def count_tokens(request: web.Request, given: MessagesInput) -> web.Response:
    """The length of the prompt that these messages make."""
    chat = await asyncio.to_thread(given.chat)
    return json_response({"input_tokens": await chat.count(loaded(request.app))})
