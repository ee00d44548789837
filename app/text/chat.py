"""A conversation as the prompt that the model was trained on."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from ..core.errors import RequestError, SettingError
from .dialect import Dialect, format_of
from .disguise import Disguise, brackets_of
from .formats.base import Start
from .length import refuse_far_too_long
from .messages import Json, read_messages, read_variables
from .probes import probe
from .renderer import Renderer, TemplateError
from .repairs import REPAIRS, Repair, those_that_change
from .template_source import embedded_sources, read_sources
from .tokenizer import Tokenizer, well_formed
from .tools import read_tools

log = logging.getLogger(__name__)

_COMPLAINTS = {
    "refusal": "The model's chat template refused these messages: {}.",
    "broken": "The model's chat template is broken ({}). Give another with --chat-template-file.",
    "failure": "The model's chat template failed on these messages: {}.",
    "halt": "The model's chat template was stopped: {}.",
}
_REPAIRABLE = ("refusal", "failure")
_TOKEN_VARIABLES = {"pad_token": "padding", "unk_token": "unknown", "mask_token": "mask"}
# Put after a message that is to be continued, to show where the template's closing begins.
_CUT = f"cut{secrets.token_hex(16)}"


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    dialect: Dialect
    start: Start


class ChatTemplate:
    """The model's own template, or the one in `file`."""

    def __init__(
        self, tokenizer: Tokenizer, metadata: Mapping[str, Any], file: Path | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._file = file
        self.source, self._tool_source = read_sources(file) if file else embedded_sources(metadata)
        self._dialects: dict[str, Dialect] = {}  # by source, once it has been probed
        self._brackets = brackets_of(tokenizer._controls)
        self._renderer = Renderer()

        vocabulary = tokenizer._vocabulary
        ids = {name: vocabulary.read_id(role) for name, role in _TOKEN_VARIABLES.items()}
        ids |= {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        self._tokens = {"bos_token": "", "eos_token": ""} | {
            name: vocabulary.tokens[id] for name, id in ids.items() if id is not None
        }

    async def start(self) -> None:
        """Start the helper process and compile the template, so that no request waits for it."""
        try:
            await self._renderer.render(self.source, None)
        except TemplateError as error:
            if self._file:
                await self.close()
                raise SettingError(
                    f"--chat-template-file {self._file} is not a valid Jinja template: {error}."
                ) from None
            log.warning("%s Until then, chat requests fail.", _COMPLAINTS["broken"].format(error))

    async def close(self) -> None:
        await self._renderer.close()

    async def render(
        self,
        messages: object,
        *,
        tools: object = None,
        add_generation_prompt: bool = True,
        variables: object = None,
    ) -> str:
        """The prompt as text, in which a user's control tokens look like the template's."""
        context = await self._context(messages, tools, add_generation_prompt, variables)
        return await self._render(context)

    async def encode(
        self,
        messages: object,
        *,
        tools: object = None,
        add_generation_prompt: bool = True,
        variables: object = None,
        room: int | None = None,
    ) -> list[int]:
        """The prompt as tokens. Control tokens from a user or a tool stay text."""
        context = await self._context(messages, tools, add_generation_prompt, variables)
        return (await self._encode(context, room))[0]

    async def prepare(
        self,
        messages: object,
        *,
        tools: object,
        variables: object,
        continue_final_message: bool,
        room: int | None,
    ) -> Encoded:
        """As `encode`, with what is needed to read the reply."""
        context = await self._context(messages, tools, not continue_final_message, variables)
        begun, last = None, context["messages"][-1]
        if continue_final_message:
            if last["role"] != "assistant" or "tool_calls" in last:
                raise RequestError("Only an assistant's message with no calls can be continued.")
            begun, last["content"] = last["content"], last["content"] + _CUT
        ids, prompt = await self._encode(context, room)
        dialect = self._dialects[self._source_for(context["tools"])]
        return Encoded(ids, dialect, dialect.start_after(prompt, begun))

    async def _encode(self, context: Json, room: int | None) -> tuple[list[int], str]:
        prompt = await self._render(context)
        if room and len(prompt) > room:
            await asyncio.to_thread(refuse_far_too_long, self._tokenizer, prompt, room)
        disguise, disguised = await asyncio.to_thread(self._disguise, prompt, context)
        twin = prompt if disguised == context else await self._render(disguised)
        return await asyncio.to_thread(self._tokenize, prompt, twin, disguise), prompt

    async def _context(
        self, messages: object, tools: object, prompt: bool, variables: object
    ) -> Json:
        offered = await asyncio.to_thread(read_tools, tools)
        dialect = await self._dialect(self._source_for(offered))
        return await asyncio.to_thread(
            lambda: {
                "documents": None,
                **read_variables(variables),
                "messages": read_messages(messages, knows_developer=dialect.knows_developer),
                "tools": offered,
                "add_generation_prompt": prompt,
            }
        )

    async def _dialect(self, source: str) -> Dialect:
        async def render(messages: list[Json], tools: list[Json] | None) -> str:
            context: Json = {"messages": messages, "tools": tools, **self._tokens}
            context |= {"documents": None, "add_generation_prompt": True}
            try:
                return await self._render_repaired(source, context, REPAIRS)
            except TemplateError as error:
                if error.cause in _REPAIRABLE:
                    return ""
                raise _complaint(error) from None

        if source not in self._dialects:
            capabilities = await probe(render, format_of(source), self._tokenizer)
            self._dialects[source] = Dialect(source, self._tokenizer, capabilities)
        return self._dialects[source]

    def _source_for(self, tools: object) -> str:
        return self._tool_source if tools else self.source

    async def _render(self, context: Json) -> str:
        source = self._source_for(context["tools"])
        dialect = self._dialects[source]
        is_continued = context["messages"][-1]["content"].endswith(_CUT)
        # Only now, so that what moves into a trusted message is already in its disguise.
        context = await asyncio.to_thread(dialect.adapt, context) | self._tokens
        try:
            text = await self._render_repaired(source, context, dialect.repairs)
        except TemplateError as error:
            raise _complaint(error) from None
        if is_continued:
            text, found, _ = text.partition(_CUT)
            if not found:
                raise RequestError("The model's chat template drops the message to be continued.")
        return well_formed(text)

    async def _render_repaired(self, source: str, context: Json, repairs: Sequence[Repair]) -> str:
        """Render it with the fewest repairs that the template needs, or raise its first error."""

        async def render(chosen: Sequence[Repair]) -> str | TemplateError:
            repaired = await asyncio.to_thread(reduce, lambda c, repair: repair(c), chosen, context)
            try:
                return await self._renderer.render(source, repaired)
            except TemplateError as error:
                if error.cause not in _REPAIRABLE:
                    raise
                return error

        if isinstance(first := await render(()), str):
            return first
        useful = await asyncio.to_thread(those_that_change, context, repairs)
        for count in range(1, len(useful) + 1):
            if isinstance(text := await render(useful[:count]), str):
                break
        else:
            raise first
        needed = useful[:count]
        for repair in useful[: count - 1]:
            fewer = [each for each in needed if each is not repair]
            if isinstance(without := await render(fewer), str):
                needed, text = fewer, without
        return text

    def _disguise(self, prompt: str, context: Json) -> tuple[Disguise, Json]:
        disguise = Disguise(self._brackets, prompt)
        return disguise, disguise.put_on(context)

    def _tokenize(self, prompt: str, twin: str, disguise: Disguise) -> list[int]:
        """Encode `prompt` with only the control tokens of its disguised twin."""
        split = self._tokenizer._control_pattern.split
        parts, twin_parts = split(prompt), split(twin)
        # Where they agree, nothing was smuggled in, and the template's true output is the one used.
        if parts[1::2] != twin_parts[1::2]:
            parts = twin_parts
            parts[::2] = map(disguise.take_off, parts[::2])
        ids = self._tokenizer._encode_parts(parts, bos=True)
        while ids[:2] == [self._tokenizer.bos_id] * 2:
            del ids[0]
        return ids


def _complaint(error: TemplateError) -> RequestError:
    return RequestError(_COMPLAINTS[error.cause].format(error))
