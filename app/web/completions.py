"""`/v1/completions`."""

import asyncio
from dataclasses import replace
from typing import Any, ClassVar

from aiohttp import web

from ..core.errors import RequestError
from ..core.request import Chunk, Prompt, Request, Token
from ..text.detokenizer import Detokenizer
from ..text.tokenizer import Tokenizer
from .bodies import with_body
from .openai import MAX_CHOICES, Answer, Body
from .prompts import Format
from .state import loaded
from .wire import Json

routes = web.RouteTableDef()


class CompletionBody(Body, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None
    echo: bool = False

    def prompts(self) -> list[Any]:
        """Each one text, or token ids."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        kinds = set(map(type, self.prompt))
        if kinds <= {int}:
            return [self.prompt]
        if int in kinds:
            raise RequestError("`prompt` mixes token ids with prompts. Put the ids in a list.")
        return self.prompt


class CompletionChoice:
    id_prefix: ClassVar[str] = "cmpl"
    whole_object: ClassVar[str] = "text_completion"
    streamed_object: ClassVar[str] = "text_completion"

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer) -> None:
        self._index = index
        self._scored = request.logprobs is not None
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, at_start=request.echo)
        self._offset = 0

    def whole(self, reply: Chunk) -> Json:
        return {
            "index": self._index,
            "text": reply.text,
            "logprobs": self._logprobs(reply.tokens) if self._scored else None,
            "finish_reason": reply.finish_reason,
        }

    def streamed(self, chunk: Chunk) -> list[Json]:
        return [self.whole(chunk)] if chunk.text or chunk.finish_reason or self._scored else []

    def _logprobs(self, tokens: tuple[Token, ...]) -> Json:
        return {
            "tokens": [self._spell(token.id) for token in tokens],
            "token_ids": [token.id for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
            "text_offset": [self._advance(token.id) for token in tokens],
        }

    def _top(self, token: Token) -> dict[str, float] | None:
        """The likeliest tokens and, as in OpenAI's, the chosen one."""
        if token.logprob is None:
            return None
        top: dict[str, float] = {}
        for alternative, logprob in (*token.top, (token.id, token.logprob)):
            top.setdefault(self._spell(alternative), logprob)
        return top

    def _spell(self, token: int) -> str:
        piece = self._tokenizer.piece(token, special=True)
        try:
            return piece.decode()
        except UnicodeDecodeError:  # as keys, parts of characters must stay distinct
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _advance(self, token: int) -> int:
        """Where the token starts in the text, which leaves control tokens out."""
        start = self._offset
        self._offset += len(self._detokenizer.push(token))
        return start


@routes.post("/v1/completions")
@with_body
async def completions(
    request: web.Request, body: CompletionBody, format: Format
) -> web.StreamResponse:
    """OpenAI's text completions."""
    engine = loaded(request.app)
    prompts = body.prompts()
    if len(prompts) * body.n > MAX_CHOICES:
        raise RequestError(
            f"{len(prompts)} prompts with `n` {body.n} are over the limit of {MAX_CHOICES} "
            "choices. Send them in several requests."
        )
    grammar = await engine.compile_grammar(format.constraint) if format.constraint else None
    shared = body.request(Prompt((), grammar), engine.sampling, body.logprobs, body.echo)
    asked: list[Request] = []
    for prompt in prompts:
        if asked:
            await asyncio.sleep(0)  # a short text is tokenized on the loop, and there may be many
        tokens = await engine.encode(prompt) if isinstance(prompt, str) else prompt
        asked.append(replace(shared, prompt=tuple(tokens)))
    return await Answer(engine, body, asked, CompletionChoice).send(request)
