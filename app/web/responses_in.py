"""A request for OpenAI's Responses, as a chat."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from ..core.errors import RequestError
from ..text.messages import media_note
from .bodies import Fields
from .prompts import Chat, schema_format
from .transcript import Transcript, built_in, function_tool, named_choice, not_text
from .wire import Json

# Some clients keep only a reasoning item's `encrypted_content`. Ours is the text, behind this.
IN_THE_CLEAR = "clear:"
_TEXT_PARTS = ("input_text", "output_text", "text", "summary_text", "reasoning_text", "refusal")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ItemPart(msgspec.Struct):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None


class InputItem(msgspec.Struct):
    """A message, reasoning, or a function's or custom tool's call or output."""

    type: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[ItemPart] | None = None


class ResponsesTool(msgspec.Struct):
    """Of type function, custom or namespace."""

    type: str
    name: str | None = None
    namespace: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    tools: "list[ResponsesTool] | None" = None

    @property
    def full_name(self) -> str:
        return _qualified(self.namespace, self.name or "")

    def function(self) -> Json:
        if self.type == "function":
            return function_tool(self.full_name, self.description, self.parameters, self.strict)
        description = self.description or ""
        if grammar := (self.format or {}).get("definition"):
            description += f"\n\n`input` follows this grammar:\n{grammar}"
        return function_tool(self.full_name, description, _FREE_TEXT)


class ResponsesToolChoice(ResponsesTool):
    mode: Literal["auto", "required"] | None = None


class TextFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None


class TextConfig(msgspec.Struct):
    format: TextFormat | None = None


class Reasoning(msgspec.Struct):
    effort: str | None = None


class ResponsesInput(Fields, kw_only=True):
    """A whole conversation, as OpenAI's Responses take it."""

    input: str | list[InputItem]
    instructions: str | None = None
    tools: list[ResponsesTool] = []
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = msgspec.field(default_factory=TextConfig)
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    chat_template_kwargs: Json = {}

    def offered(self) -> dict[str, ResponsesTool]:
        """By the names that the model sees. Agents offer built-in tools unprompted."""
        tools = {tool.full_name: tool for tool in _callable(self.tools)}
        if self.tools and not tools:
            raise built_in(self.tools[0].type)
        return tools

    def chat(self) -> Chat:
        transcript = Transcript()
        transcript.say("system", self.instructions or "")
        if isinstance(self.input, str):
            transcript.say("user", self.input)
        else:
            for item in self.input:
                _add(transcript, item)
        tools, choice = self._chosen()
        return Chat(
            messages=transcript.messages(),
            tools=[tool.function() for tool in tools],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self._format(),
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )

    def _chosen(self) -> tuple[list[ResponsesTool], str | Json]:
        tools, choice = list(self.offered().values()), self.tool_choice
        if isinstance(choice, str):
            return tools, choice
        if choice.type in ("function", "custom"):
            return tools, named_choice(choice.full_name)
        if choice.type != "allowed_tools":
            raise built_in(choice.type)
        allowed = {tool.full_name for tool in _callable(choice.tools or [])}
        return [tool for tool in tools if tool.full_name in allowed], choice.mode or "auto"

    def _format(self) -> Json:
        match self.text.format:
            case TextFormat(type="json_schema", schema=dict(schema)):
                return schema_format(schema)
            case TextFormat(type="json_schema"):
                raise RequestError("A `text.format` of type json_schema needs a `schema`.")
            case TextFormat(type="json_object"):
                return {"type": "json_object"}
        return {}


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _callable(tools: list[ResponsesTool]) -> Iterator[ResponsesTool]:
    for tool in tools:
        if tool.type == "namespace":
            for member in _callable(tool.tools or []):
                yield msgspec.structs.replace(member, namespace=tool.name)
        elif tool.type in ("function", "custom"):
            if not tool.name:
                raise RequestError("Each of `tools` needs a `name`, beside its `type`.")
            yield tool


def _add(transcript: Transcript, item: InputItem) -> None:
    match item:
        case InputItem(type="message" | None, role=str(role)):
            for text in _texts(item.content):
                transcript.say(role, text)
        case InputItem(type="reasoning"):
            kept = item.encrypted_content or ""
            ours = kept.removeprefix(IN_THE_CLEAR) if kept.startswith(IN_THE_CLEAR) else ""
            transcript.think("".join(_texts(item.content)) or ours or "".join(_texts(item.summary)))
        case InputItem(type="function_call", call_id=str(id), name=str(name)):
            transcript.call(id, _qualified(item.namespace, name), item.arguments or {})
        case InputItem(type="custom_tool_call", call_id=str(id), name=str(name)):
            transcript.call(id, _qualified(item.namespace, name), {"input": item.input or ""})
        case InputItem(type="function_call_output" | "custom_tool_call_output", call_id=str(id)):
            transcript.result(id, "\n\n".join(_texts(item.output, is_result=True)))
        case InputItem(type="item_reference"):
            raise RequestError(
                "This server stores no items to refer to. Send them whole, with `store: false`."
            )
        case _:
            raise RequestError(
                f"An `input` item of type {item.type or 'message'!r:.40} is incomplete or not "
                "supported. Send messages with a `role`, reasoning, calls with `call_id` and "
                "`name`, and outputs with `call_id`."
            )


def _texts(content: str | list[ItemPart] | None, is_result: bool = False) -> list[str]:
    if not isinstance(content, list):
        return [content or ""]
    for part in content:
        if part.type not in _TEXT_PARTS and not is_result:
            raise not_text(part.type)
    return [
        part.text or part.refusal or "" if part.type in _TEXT_PARTS else media_note(part.type)
        for part in content
    ]
