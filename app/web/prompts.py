"""The fields that make a prompt, in OpenAI's chat format. Other formats translate to these."""

from typing import Annotated

import msgspec

from ..core.errors import RequestError
from ..core.request import Prompt
from ..engine import Engine
from .bodies import Fields
from .wire import Json

MAX_CHARACTERS = 4 << 20  # of a text that is tokenized whatever the context

# For `/openapi.json` alone: the engine checks these, and says more exactly what is wrong.
_TEXT = {"type": "string"}
_ROLE = {"enum": ["system", "developer", "user", "assistant", "tool"]}
_CONTENT = {"anyOf": [_TEXT, {"type": "array", "items": {"type": "object"}}, {"type": "null"}]}
_FUNCTION = {
    "type": "object",
    "required": ["name"],
    "properties": {"name": _TEXT, "description": _TEXT, "parameters": {"type": "object"}},
}


def _having(required: str, **properties: object) -> msgspec.Meta:
    return msgspec.Meta(extra_json_schema={"required": [required], "properties": properties})


_MESSAGE = _having(
    "role", role=_ROLE, content=_CONTENT, reasoning_content=_TEXT, tool_call_id=_TEXT
)
_TOOL = _having("function", type={"const": "function"}, function=_FUNCTION)
Messages = Annotated[list[Annotated[Json, _MESSAGE]], msgspec.Meta(min_length=1)]
Tools = list[Annotated[Json, _TOOL]]


def template_variables(given: Json, reasoning_effort: str | None) -> Json:
    if reasoning_effort == "none":
        return {"enable_thinking": False} | given
    return ({"reasoning_effort": reasoning_effort} if reasoning_effort else {}) | given


def check_countable(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise RequestError(f"The text is over {MAX_CHARACTERS:,} characters. Send it in parts.")


def schema_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


class Format(Fields, kw_only=True):
    """At most one of these constrains the reply. `grammar` is GBNF."""

    response_format: Json = {}
    json_schema: Json | None = None
    grammar: str = ""

    @property
    def constraint(self) -> Json | None:
        """As a `response_format`."""
        given = [] if self.response_format in ({}, {"type": "text"}) else [self.response_format]
        if self.json_schema is not None:
            given.append(schema_format(self.json_schema))
        if self.grammar:
            given.append({"type": "grammar", "grammar": self.grammar})
        if len(given) > 1:
            raise RequestError("Send only one of `response_format`, `json_schema` and `grammar`.")
        return given[0] if given else None


class Chat(Format, kw_only=True):
    """A conversation, as OpenAI's chat completions take it."""

    messages: Messages
    tools: Tools = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = None

    @property
    def variables(self) -> Json:
        return template_variables(self.chat_template_kwargs, self.reasoning_effort)

    @property
    def shown_tools(self) -> list[Json] | None:
        return None if self.tool_choice == "none" else self.tools or None

    async def render(self, engine: Engine, add_generation_prompt: bool = True) -> str:
        return await engine.template.render(
            self.messages,
            tools=self.shown_tools,
            variables=self.variables,
            add_generation_prompt=add_generation_prompt,
        )

    async def count(self, engine: Engine) -> int:
        """The prompt's tokens, even if the context cannot hold them."""
        check_countable(len(await self.render(engine)))
        encoded = await engine.template.prepare(
            self.messages,
            tools=self.shown_tools,
            variables=self.variables,
            continue_final_message=self.continue_final_message,
            room=None,
        )
        return len(encoded.ids)

    async def prepare(self, engine: Engine) -> Prompt:
        return await engine.prepare_chat(
            self.messages,
            tools=self.tools or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.constraint,
            variables=self.variables,
            continue_final_message=self.continue_final_message,
        )
