"""From a chat request to what generating needs: tokens, a grammar and a reader."""

from __future__ import annotations

import asyncio
from dataclasses import replace

from ..core.errors import RequestError
from ..core.grammar import Grammar
from ..core.request import Prompt
from .chat import ChatTemplate
from .formats.base import Expected, Format
from .grammars import Grammars
from .lark import Lark
from .messages import Json
from .replies import ReplyReader
from .schemas import check_schema
from .tokenizer import Tokenizer
from .tools import Tools, choose_tools, read_tools


class Prompts:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, room: int | None) -> None:
        self._tokenizer, self._template, self._room = tokenizer, template, room
        self._grammars = Grammars(tokenizer)

    async def prepare(
        self,
        messages: object,
        *,
        tools: object = None,
        tool_choice: object = None,
        parallel_tool_calls: bool = True,
        response_format: object = None,
        variables: object = None,
        continue_final_message: bool = False,
    ) -> Prompt:
        offered, chosen = await asyncio.to_thread(_choose, tools, tool_choice, parallel_tool_calls)
        encoded = await self._template.prepare(
            messages,
            tools=offered,
            variables=variables,
            continue_final_message=continue_final_message,
            room=self._room,
        )
        format = encoded.dialect.format
        expected = Expected(chosen, encoded.dialect.thinking, encoded.start)
        source = None
        if response_format is not None or chosen.enforced:
            expected, source = await asyncio.to_thread(
                self._constrain, format, expected, response_format
            )
        if source and continue_final_message:
            raise RequestError(
                "A reply that continues the last message cannot be held to a format or to tools' "
                "schemas. Leave out that message, or response_format, tool_choice and strict."
            )
        grammar = await self._grammars.compile(source) if source else None
        return Prompt(tuple(encoded.ids), grammar, ReplyReader(self._tokenizer, format, expected))

    async def grammar(self, response_format: object) -> Grammar | None:
        """For a reply that is nothing but its answer."""

        def write() -> str | None:
            lark = Lark(self._tokenizer)
            answer = lark.response(response_format)
            return answer and lark.source(answer)

        source = None if response_format is None else await asyncio.to_thread(write)
        return await self._grammars.compile(source) if source else None

    def _constrain(
        self, format: Format, expected: Expected, response_format: object
    ) -> tuple[Expected, str | None]:
        lark, tools = Lark(self._tokenizer), expected.tools
        answer = lark.response(response_format)
        if answer:
            tools = replace(tools, enforced=frozenset(tools.schemas))
        elif not tools.enforced:
            return expected, None
        for name in sorted(tools.enforced):
            check_schema(tools.schemas[name], f"The schema of {name}")
        expected = replace(expected, tools=tools, has_format=bool(answer))
        return expected, lark.source(format.reply_rule(lark, expected, answer))


def _choose(tools: object, choice: object, parallel: bool) -> tuple[list[Json] | None, Tools]:
    """A model that may call nothing is not shown the tools, lest it try."""
    offered = read_tools(tools)
    chosen = choose_tools(offered, choice, parallel)
    return offered if chosen.schemas else None, chosen
