"""llama-server's `/tokenize`, `/detokenize` and `/apply-template`."""

import asyncio

from aiohttp import web

from ..core.errors import RequestError
from ..text.tokenizer import Tokenizer
from .bodies import Fields, with_body
from .prompts import Chat, check_countable
from .state import loaded
from .wire import encode, json_response

routes = web.RouteTableDef()

_PORTION = 8192  # tokens; writing JSON holds the GIL, so a thread does a little at a time


class TokenizeBody(Fields):
    content: str | list[int | str] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Fields):
    tokens: list[int] = []


class TemplateBody(Fields):
    add_generation_prompt: bool = True


@routes.post("/tokenize")
@with_body
async def tokenize(request: web.Request, body: TokenizeBody) -> web.Response:
    """The tokens of a text."""
    tokens = await asyncio.to_thread(_tokenize, loaded(request.app).tokenizer, body)
    return web.Response(body=b'{"tokens":[%b]}' % tokens, content_type="application/json")


@routes.post("/detokenize")
@with_body
async def detokenize(request: web.Request, body: DetokenizeBody) -> web.Response:
    """The text of tokens, control tokens included."""
    text = await asyncio.to_thread(_detokenize, loaded(request.app).tokenizer, body.tokens)
    return json_response({"content": text})


@routes.post("/apply-template")
@with_body
async def apply_template(request: web.Request, chat: Chat, body: TemplateBody) -> web.Response:
    """The prompt that a chat request would make, as text."""
    if chat.continue_final_message:
        raise RequestError("This route does not support `continue_final_message`. Leave it out.")
    prompt = await chat.render(loaded(request.app), body.add_generation_prompt)
    return json_response({"prompt": prompt})


def _tokenize(tokenizer: Tokenizer, body: TokenizeBody) -> bytes:
    """The items of a JSON list."""
    parts = [body.content] if isinstance(body.content, str) else body.content
    check_countable(sum(len(part) for part in parts if isinstance(part, str)))
    ids: list[int] = []
    for index, part in enumerate(parts):
        if isinstance(part, str):
            bos = body.add_special and index == 0
            ids += tokenizer.encode(part, bos=bos, special=body.parse_special)
        else:
            ids.append(_checked(tokenizer, part))
    shown = {id: _with_piece(tokenizer, id) if body.with_pieces else id for id in set(ids)}
    portions = (ids[start : start + _PORTION] for start in range(0, len(ids), _PORTION))
    return b",".join(encode([shown[id] for id in portion])[1:-1] for portion in portions)


def _with_piece(tokenizer: Tokenizer, id: int) -> object:
    piece = tokenizer.piece(id, special=True)
    try:
        return {"id": id, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": id, "piece": list(piece)}


def _detokenize(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Unlike `Tokenizer.decode`, it keeps a leading space: the tokens may be a text's middle."""
    pieces = [tokenizer.piece(_checked(tokenizer, id), special=True) for id in ids]
    return b"".join(pieces).decode(errors="replace")


def _checked(tokenizer: Tokenizer, id: int) -> int:
    if not 0 <= id < len(tokenizer):
        raise RequestError(f"Token ids go from 0 to {len(tokenizer) - 1}, unlike {id!r:.20}.")
    return id
