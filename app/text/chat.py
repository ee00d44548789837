"""A conversation as the prompt that the model was trained on."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import RequestError, SettingError
from .dialect import Dialect
from .disguise import Disguise, brackets_of
from .formats.base import Start
from .length import refuse_far_too_long
from .messages import Json, read_messages, read_variables, with_arguments_as_text
from .renderer import Renderer, TemplateError
from .template_source import embedded_source, read_source
from .tokenizer import Tokenizer, well_formed
from .tools import read_tools

log = logging.getLogger(__name__)

_COMPLAINTS = {
    "refusal": "The model's chat template refused these messages: {}.",
    "broken": "The model's chat template is broken ({}). Give another with --chat-template-file.",
    "failure": "The model's chat template failed on these messages: {}.",
    "halt": "The model's chat template was stopped: {}.",
}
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
        self.source = embedded_source(metadata) if file is None else read_source(file)
        # A few models carry a second template, for conversations with tools.
        for_tools = None if file else metadata.get("tokenizer.chat_template.tool_use")
        self._tool_source = for_tools if isinstance(for_tools, str) and for_tools else self.source
        self._dialects = {
            source: Dialect(source, tokenizer) for source in (self.source, self._tool_source)
        }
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
        context = await asyncio.to_thread(
            self._context, messages, tools, add_generation_prompt, variables
        )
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
        context = await asyncio.to_thread(
            self._context, messages, tools, add_generation_prompt, variables
        )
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
        context = await asyncio.to_thread(
            self._context, messages, tools, not continue_final_message, variables
        )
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

    def _context(self, messages: object, tools: object, prompt: bool, variables: object) -> Json:
        tools = read_tools(tools)
        dialect = self._dialects[self._source_for(tools)]
        return {
            "documents": None,
            **read_variables(variables),
            "messages": read_messages(messages, knows_developer=dialect.knows_developer),
            "tools": tools,
            "add_generation_prompt": prompt,
        }

    def _source_for(self, tools: object) -> str:
        return self._tool_source if tools else self.source

    async def _render(self, context: Json) -> str:
        source = self._source_for(context["tools"])
        is_continued = context["messages"][-1]["content"].endswith(_CUT)
        # Only now, so that what moves into a trusted message is already in its disguise.
        context = await asyncio.to_thread(self._dialects[source].adapt, context) | self._tokens
        try:
            try:
                text = await self._renderer.render(source, context)
            except TemplateError as error:
                messages = context["messages"]
                if error.cause != "failure" or not any("tool_calls" in each for each in messages):
                    raise
                messages = await asyncio.to_thread(with_arguments_as_text, messages)
                text = await self._renderer.render(source, context | {"messages": messages})
        except TemplateError as error:
            raise RequestError(_COMPLAINTS[error.cause].format(error)) from None
        if is_continued:
            text, found, _ = text.partition(_CUT)
            if not found:
                raise RequestError("The model's chat template drops the message to be continued.")
        return well_formed(text)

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
