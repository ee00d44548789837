"""A request for Anthropic's Messages, as a chat."""

import re
from typing import Annotated, Literal

import msgspec

from ..core.errors import RequestError
from ..text.messages import media_note
from .bodies import Fields
from .prompts import Chat, schema_format
from .transcript import Transcript, built_in, function_tool, named_choice, not_text
from .wire import Json

# Claude Code starts its system prompt with this line. It varies, which would end all reuse.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_TEXT_PARTS = ("text", "tool_reference")


class ResultPart(msgspec.Struct):
    type: str
    text: str | None = None
    tool_name: str | None = None


class ContentBlock(msgspec.Struct):
    """Of type text, thinking, redacted_thinking, tool_use or tool_result."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: str | list[ResultPart] | Json | None = None
    is_error: bool | None = None


class InputMessage(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class MessagesTool(msgspec.Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class MessagesToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct):
    type: str = "disabled"


class OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(msgspec.Struct):
    format: OutputFormat | None = None
    effort: str | None = None


class MessagesInput(Fields, kw_only=True):
    """A conversation, as Anthropic's Messages take it."""

    messages: Annotated[list[InputMessage], msgspec.Meta(min_length=1)]
    system: str | list[ContentBlock] = ""
    tools: list[MessagesTool] = []
    tool_choice: MessagesToolChoice = msgspec.field(default_factory=MessagesToolChoice)
    thinking: Thinking = msgspec.field(default_factory=Thinking)
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    chat_template_kwargs: Json = {}

    def chat(self) -> Chat:
        messages = self._messages()
        if messages[1:] and messages[-1] == {"role": "assistant", "content": ""}:
            del messages[-1]  # an empty prefill
        output, effort = self.output_config.format or self.output_format, self.output_config.effort
        thinks = {"enable_thinking": self.thinking.type != "disabled"}
        return Chat(
            messages=messages,
            tools=self._tools(),
            tool_choice=self._choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format=schema_format(output.schema) if output else {},
            continue_final_message=messages[-1]["role"] == "assistant",
            chat_template_kwargs=thinks | self.chat_template_kwargs,
            reasoning_effort=effort,
        )

    def _messages(self) -> list[Json]:
        transcript = Transcript()
        for block in _blocks(self.system):
            if block.type != "text":
                raise not_text(block.type)
            transcript.say("system", _BILLING.sub("", block.text or ""))
        for message in self.messages:
            for block in _blocks(message.content):
                _add(transcript, message.role, block)
        return transcript.messages()

    def _tools(self) -> list[Json]:
        """Agents offer built-in tools unprompted, so those are refused only where they matter."""
        tools = []
        for tool in self.tools:
            if tool.type in (None, "custom"):
                if not tool.name:
                    raise RequestError("Each of `tools` needs a `name`.")
                tools.append(
                    function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
                )
            elif self.tool_choice.type == "tool" and self.tool_choice.name == tool.name:
                raise built_in(tool.type or "")
        if self.tools and not tools:
            raise built_in(self.tools[0].type or "")
        return tools

    def _choice(self) -> str | Json:
        if self.tool_choice.type != "tool":
            return _CHOICES[self.tool_choice.type]
        if not self.tool_choice.name:
            raise RequestError("A `tool_choice` of type tool needs the tool's `name`.")
        return named_choice(self.tool_choice.name)


def _blocks(content: str | list[ContentBlock]) -> list[ContentBlock]:
    return [ContentBlock("text", content)] if isinstance(content, str) else content


def _add(transcript: Transcript, role: str, block: ContentBlock) -> None:
    match block:
        case ContentBlock(type="text", text=str(text)):
            transcript.say(role, text)
        case ContentBlock(type="thinking" | "redacted_thinking") if role == "assistant":
            transcript.think(block.thinking or "")
        case ContentBlock(type="tool_use", id=str(id), name=str(name)) if role == "assistant":
            transcript.call(id, name, block.input or {})
        case ContentBlock(type="tool_result", tool_use_id=str(id)):
            transcript.result(id, "Error: " * bool(block.is_error) + _result(block.content or ""))
        case ContentBlock(type="text" | "thinking" | "tool_use" | "tool_result"):
            raise RequestError(
                f"A {block.type} block of the {role} is incomplete or misplaced. Text needs "
                "`text`, tool_use `id` and `name`, and tool_result `tool_use_id`; only the "
                "assistant thinks and uses tools."
            )
        case _:
            raise not_text(block.type)


def _result(content: str | list[ResultPart] | Json) -> str:
    if isinstance(content, dict):
        raise RequestError("A tool_result's `content` is a string or a list of text blocks.")
    if isinstance(content, str):
        return content
    texts = (
        part.text or part.tool_name or "" if part.type in _TEXT_PARTS else media_note(part.type)
        for part in content
    )
    return "\n\n".join(texts)
