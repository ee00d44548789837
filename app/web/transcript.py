"""Blocks or items, gathered into chat messages of a form that every template takes."""

from dataclasses import dataclass, field

from ..core.errors import RequestError
from .wire import Json


@dataclass
class _Message:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    answers: Json = field(default_factory=dict)  # which call a result belongs to

    def whole(self) -> Json:
        separator = "" if self.role == "assistant" else "\n\n"
        message = {"role": self.role, "content": separator.join(self.texts), **self.answers}
        extras = {"reasoning_content": "".join(self.thoughts), "tool_calls": self.calls}
        return message | {name: value for name, value in extras.items() if value}


class Transcript:
    """Many templates want roles to alternate, and one system message, at the start."""

    def __init__(self) -> None:
        self._messages: list[_Message] = []
        self._names: dict[str, str] = {}

    def say(self, role: str, text: str) -> None:
        if role in ("system", "developer"):
            if not text:
                return
            # A late instruction stays where it is, so that the prompt before it is reused.
            role = "user" if self._messages and self._messages[-1].role != "system" else "system"
        texts = self._continue(role).texts
        if text:
            texts.append(text)

    def think(self, text: str) -> None:
        if text:
            self._continue("assistant").thoughts.append(text)

    def call(self, id: str, name: str, arguments: Json | str) -> None:
        self._names[id] = name
        function = {"name": name, "arguments": arguments}
        self._continue("assistant").calls.append(
            {"id": id, "type": "function", "function": function}
        )

    def result(self, id: str, text: str) -> None:
        if id not in self._names:
            raise RequestError(
                f"A tool's result answers {id!r:.80}, but no earlier call has that id. "
                "Send the whole conversation."
            )
        answers = {"tool_call_id": id, "name": self._names[id]}
        self._messages.append(_Message("tool", [text], answers=answers))

    def messages(self) -> list[Json]:
        if not self._messages:
            raise RequestError("The conversation is empty. Send at least one message.")
        return [message.whole() for message in self._messages]

    def _continue(self, role: str) -> _Message:
        if not self._messages or self._messages[-1].role != role:
            self._messages.append(_Message(role))
        return self._messages[-1]


def function_tool(
    name: str, description: str | None, parameters: Json | None, strict: bool | None = None
) -> Json:
    schema = parameters or {"type": "object", "properties": {}}
    function: Json = {"name": name, "description": description or "", "parameters": schema}
    return {"type": "function", "function": function | {"strict": True} if strict else function}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def not_text(kind: str) -> RequestError:
    return RequestError(
        f"Content of type {kind!r:.40} is not supported here. "
        "Send only text and tool calls: no images, audio or files."
    )


def built_in(kind: str) -> RequestError:
    return RequestError(
        f"This server has no built-in tools such as {kind!r:.40}. "
        "Define a tool with a schema, and run it in the client."
    )
