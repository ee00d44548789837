"""OpenAI's `/v1/responses`, without stored state."""

import asyncio
import itertools
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Annotated, Self

import msgspec
from aiohttp import web

from ..core.errors import ContextOverflowError, RequestError
from ..core.request import Prompt, Request
from ..engine import Engine
from .blocks import Block, BlockAnswer
from .bodies import Fields, with_body
from .options import UNSUPPORTED, Options
from .responses_in import IN_THE_CLEAR, ResponsesInput
from .state import loaded
from .wire import Json

routes = web.RouteTableDef()

# For each type of item: the start of its id, the stem of its events, and the key of its text.
ITEMS = {
    "message": ("msg", "response.output_text", "text"),
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}


class ResponsesOptions(Options, kw_only=True):
    unsupported = UNSUPPORTED | {"background": (False,), "prompt": ()}

    max_tokens: Annotated[int, msgspec.Meta(ge=-1)] = msgspec.field(
        default=-1, name="max_output_tokens"
    )
    stream: bool = False
    include: list[str] = []

    @classmethod
    def read(cls, sent: Json, known: Collection[str] = ()) -> Self:
        for name in ("previous_response_id", "conversation"):
            if sent.get(name):
                raise RequestError(
                    f"This server stores no responses, so `{name}` cannot work. "
                    "Send the whole conversation in `input`: its prefix is reused."
                )
        options = super().read(sent, known)
        if "message.output_text.logprobs" in options.include:
            raise RequestError("This route cannot `include` logprobs. Use /v1/chat/completions.")
        return options


class Repeated(Fields, kw_only=True):
    """A response repeats these as they were sent."""

    instructions: str | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json | None = None
    reasoning: Json | None = None
    metadata: Json = {}


class ResponseAnswer(BlockAnswer):
    def __init__(
        self,
        engine: Engine,
        request: Request,
        given: ResponsesInput,
        include: list[str],
        repeated: Repeated,
    ) -> None:
        super().__init__(engine, request)
        self._tools = given.offered()
        self._seals = "reasoning.encrypted_content" in include
        self._numbers = itertools.count()
        self._envelope: Json = msgspec.structs.asdict(repeated) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": engine.name,
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "max_output_tokens": request.max_tokens,
            "store": False,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }

    def _whole(self) -> Json:
        usage, is_cut = self._usage, self._last.finish_reason == "length"
        return self._envelope | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._item, self._blocks)),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _begun(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._envelope}
        yield from self._waiting()

    def _opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        empty = item | {"content": []} if "content" in item else item
        yield {"type": "response.output_item.added", "output_index": block.index, "item": empty}
        for part in item.get("content", ()):
            yield self._about(block, "response.content_part.added", part=part)

    def _grown(self, block: Block, piece: str) -> Iterator[Json]:
        if (kind := self._type(block)) != "custom_tool_call":  # whose text is still inside JSON
            yield self._about(block, f"{ITEMS[kind][1]}.delta", delta=piece)

    def _closed(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        _, stem, key = ITEMS[item["type"]]
        if item["type"] == "custom_tool_call":
            yield self._about(block, f"{stem}.delta", delta=item[key])
        yield self._about(block, f"{stem}.done", **{key: item.get(key, block.text)})
        for part in item.get("content", ()):
            yield self._about(block, "response.content_part.done", part=part)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _ended(self) -> Iterator[Json]:
        response = self._whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def _waiting(self) -> Iterator[Json]:
        yield {"type": "response.in_progress", "response": self._envelope}

    def _failed(self, error: Json) -> Iterator[Json]:
        # The SDKs raise at the first of these, and agents read the second.
        code = ContextOverflowError.code if "n_ctx" in error else "server_error"
        cause = {"code": code, "message": error["message"]}
        yield {"type": "error", **cause, "error": error}
        failed = self._envelope | {"status": "failed", "error": cause}
        yield {"type": "response.failed", "response": failed}

    def _spell(self, values: Iterable[Json]) -> bytes:
        return super()._spell(each | {"sequence_number": next(self._numbers)} for each in values)

    def _type(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        tool = self._tools.get(block.name)
        return "custom_tool_call" if tool and tool.type == "custom" else "function_call"

    def _item_id(self, block: Block) -> str:
        return f"{ITEMS[self._type(block)][0]}_{self._id}{block.index}"

    def _item(self, block: Block) -> Json:
        kind, text = self._type(block), block.text
        status = "completed" if block.is_finished else "incomplete"
        item: Json = {"id": self._item_id(block), "type": kind, "status": status}
        if kind == "message":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            return item | {"role": "assistant", "content": [part]}
        if kind == "reasoning":
            item |= {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
            return item | {"encrypted_content": IN_THE_CLEAR + text if self._seals else None}
        item |= {"call_id": block.call_id, "name": block.name}
        if (tool := self._tools.get(block.name)) and tool.namespace:
            item |= {"name": tool.name, "namespace": tool.namespace}
        if kind == "function_call":
            return item | {"arguments": text}
        return item | {"input": str(block.arguments.get("input", ""))}

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        event = {"type": kind, "item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            event["content_index"] = 0
        if kind.startswith("response.output_text"):
            event["logprobs"] = []
        return event | fields


@routes.post("/v1/responses")
@with_body
async def responses(
    request: web.Request, options: ResponsesOptions, given: ResponsesInput, repeated: Repeated
) -> web.StreamResponse:
    """OpenAI's Responses, without stored state."""
    engine = loaded(request.app)

    def answer(prompt: Prompt) -> ResponseAnswer:
        asked = options.request(prompt, engine.sampling)
        return ResponseAnswer(engine, asked, given, options.include, repeated)

    try:
        prompt = await (await asyncio.to_thread(given.chat)).prepare(engine)
        return await answer(prompt).send(request, options.stream)
    except ContextOverflowError as overflow:
        if not options.stream:
            raise
        # Codex knows an overflow only from a `response.failed` event, and not from a status.
        return await answer(Prompt(())).stream_failure(request, overflow)
