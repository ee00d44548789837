"""`/v1/chat/completions`."""

from typing import Annotated, ClassVar

import msgspec
from aiohttp import web

from ..core.errors import RequestError
from ..core.request import MAX_LOGPROBS, Chunk, Request, Token, ToolCall
from ..text.tokenizer import Tokenizer
from .bodies import with_body
from .openai import Answer, Body
from .prompts import Chat
from .state import loaded
from .wire import Json

routes = web.RouteTableDef()


class ChatBody(Body, kw_only=True):
    add_generation_prompt: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)] = 0


class ChatChoice:
    id_prefix: ClassVar[str] = "chatcmpl"
    whole_object: ClassVar[str] = "chat.completion"
    streamed_object: ClassVar[str] = "chat.completion.chunk"

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer) -> None:
        self._index = index
        self._scored = request.logprobs is not None
        self._tokenizer = tokenizer
        self._begun = False

    def whole(self, reply: Chunk) -> Json:
        message: Json = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["content"] = reply.text or None
            message["tool_calls"] = list(map(_call, reply.tool_calls))
        return {
            "index": self._index,
            "message": message,
            "logprobs": self._logprobs(reply),
            "finish_reason": reply.finish_reason,
        }

    def streamed(self, chunk: Chunk) -> list[Json]:
        # The role and the finish travel alone, as OpenAI's do: some clients read no text in them.
        parts = []
        if not self._begun:
            self._begun = True
            parts.append(self._delta({"role": "assistant", "content": ""}))
        deltas: list[Json] = []
        if chunk.reasoning:
            deltas.append({"reasoning_content": chunk.reasoning})
        if chunk.text:
            deltas.append({"content": chunk.text})
        deltas += [{"tool_calls": [{"index": c.index, **_call(c)}]} for c in chunk.tool_calls]
        if self._scored and chunk.tokens:
            first = deltas.pop(0) if deltas else {"content": ""}
            parts.append(self._delta(first, logprobs=self._logprobs(chunk)))
        parts += map(self._delta, deltas)
        if chunk.finish_reason:
            parts.append(self._delta({}, finish=chunk.finish_reason))
        return parts

    def _delta(self, delta: Json, logprobs: Json | None = None, finish: str | None = None) -> Json:
        return {"index": self._index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs(self, chunk: Chunk) -> Json | None:
        return {"content": list(map(self._ranked, chunk.tokens))} if self._scored else None

    def _ranked(self, token: Token) -> Json:
        top = [self._entry(*alternative) for alternative in token.top]
        return {**self._entry(token.id, token.logprob), "top_logprobs": top}

    def _entry(self, token: int, logprob: float | None) -> Json:
        piece = self._tokenizer.piece(token, special=True)
        text = piece.decode(errors="replace")
        return {"id": token, "token": text, "bytes": list(piece), "logprob": logprob}


def _call(call: ToolCall) -> Json:
    if call.id is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


@routes.post("/v1/chat/completions")
@routes.post("/chat/completions")
@with_body
async def chat_completions(request: web.Request, chat: Chat, body: ChatBody) -> web.StreamResponse:
    """OpenAI's chat completions."""
    engine = loaded(request.app)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true.")
    if not (body.add_generation_prompt or chat.continue_final_message):
        raise RequestError(
            "`add_generation_prompt` may be false only with `continue_final_message`."
        )
    prompt = await chat.prepare(engine)
    logprobs = body.top_logprobs if body.logprobs else None
    asked = body.request(prompt, engine.sampling, logprobs)
    return await Answer(engine, body, [asked], ChatChoice).send(request)
