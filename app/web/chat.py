"""`/v1/chat/completions`."""

from typing import Annotated, ClassVar

import msgspec
from aiohttp import web

from ..core.errors import RequestError
from ..core.request import MAX_LOGPROBS, Chunk, Request, Token
from ..text.tokenizer import Tokenizer
from .openai import Answer, Body
from .state import loaded
from .wire import Json, read_fields

routes = web.RouteTableDef()


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Json], msgspec.Meta(min_length=1)]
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
        return {
            "index": self._index,
            "message": {"role": "assistant", "content": reply.text},
            "logprobs": self._logprobs(reply),
            "finish_reason": reply.finish_reason,
        }

    def streamed(self, chunk: Chunk) -> list[Json]:
        # The role and the finish travel alone, as OpenAI's do: some clients read no text in them.
        parts = []
        if not self._begun:
            self._begun = True
            parts.append(self._delta({"role": "assistant", "content": ""}))
        if chunk.text or (self._scored and chunk.tokens):
            parts.append(self._delta({"content": chunk.text}, logprobs=self._logprobs(chunk)))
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


@routes.post("/v1/chat/completions")
@routes.post("/chat/completions")
async def chat_completions(request: web.Request) -> web.StreamResponse:
    engine = loaded(request.app)
    body = ChatBody.read(await read_fields(request))
    if body.top_logprobs and not body.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true.")
    prompt = await engine.encode_chat(body.messages, variables=body.template_variables)
    logprobs = body.top_logprobs if body.logprobs else None
    asked = body.request(prompt, engine.settings.sampling, logprobs)
    return await Answer(engine, body, [asked], ChatChoice).send(request)
