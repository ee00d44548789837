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


class StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's. At most one is given."""

    json: Json | str | None = None
    regex: str | None = None
    choice: Annotated[list[str], msgspec.Meta(min_length=1)] | None = None
    grammar: str | None = None
    json_object: bool | None = None

    def formats(self) -> list[Json]:
        """Each as a `response_format`."""
        given = {"regex": self.regex, "choice": self.choice, "grammar": self.grammar or None}
        found = [{"type": kind, kind: value} for kind, value in given.items() if value is not None]
        if self.json is not None:
            found.append(schema_format(_as_schema(self.json)))
        return found + [{"type": "json_object"}] * bool(self.json_object)


def _as_schema(given: Json | str) -> Json:
    try:
        return msgspec.json.decode(given, type=Json) if isinstance(given, str) else given
    except (msgspec.DecodeError, RecursionError):
        raise RequestError("A schema that is sent as a string must hold a JSON object.") from None


class Format(Fields, kw_only=True):
    """At most one of these constrains the reply. A grammar is GBNF."""

    response_format: Json = {}
    json_schema: Json | None = None
    grammar: str = ""
    structured_outputs: StructuredOutputs = msgspec.field(default_factory=StructuredOutputs)
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], msgspec.Meta(min_length=1)] | None = None
    guided_grammar: str | None = None

    @property
    def constraint(self) -> Json | None:
        """As a `response_format`."""
        given = [] if self.response_format in ({}, {"type": "text"}) else [self.response_format]
        guided = self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar
        own = StructuredOutputs(self.json_schema, grammar=self.grammar)
        for each in own, StructuredOutputs(*guided), self.structured_outputs:
            given += each.formats()
        if len(given) > 1:
            raise RequestError(
                "Send only one of `response_format`, `json_schema`, `grammar`, "
                "`structured_outputs` and the `guided_` fields."
            )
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
