"""A conversation as clients send it, checked and put in the shape that templates expect."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..core.errors import RequestError
from .tokenizer import well_formed

Json = dict[str, Any]

MAX_DEPTH = 100
_ROLE = re.compile(r"[A-Za-z][\w-]{0,63}")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA = ("image", "audio", "video", "file", "document")
_REASONING = ("reasoning_content", "thinking", "reasoning")


def read_messages(messages: object, *, knows_developer: bool) -> list[Json]:
    messages = plain(messages, "messages")
    if not isinstance(messages, list) or not messages:
        raise RequestError("messages must be a list of at least one message.")
    read = [_read_message(each, f"messages[{index}]") for index, each in enumerate(messages)]
    for message in read:
        if message["role"] == "developer" and not knows_developer:
            message["role"] = "system"
    return read


def read_variables(variables: object) -> Json:
    variables = plain(variables, "chat_template_kwargs")
    if not isinstance(variables, dict | None):
        raise RequestError("chat_template_kwargs must be an object.")
    return variables or {}


def _read_message(given: object, where: str) -> Json:
    if not isinstance(given, dict):
        raise RequestError(f"{where} must be an object with a role and content.")
    # Templates ask whether a key is there, and would print a null as "None".
    message = {key: value for key, value in given.items() if value is not None}
    role = message.get("role")
    if not isinstance(role, str) or not _ROLE.fullmatch(role):
        raise RequestError(
            f"{where}.role must be a word such as system, user, assistant or tool, "
            f"not {role!r:.40}."
        )
    if "content" not in given and role != "assistant":
        raise RequestError(f"{where} has no content.")
    message["content"] = _read_content(message.get("content", ""), f"{where}.content", role)

    for key in ("name", "tool_call_id", *_REASONING):
        if not isinstance(message.get(key, ""), str):
            raise RequestError(f"{where}.{key} must be a string.")
    for key in _REASONING:
        if key in message:  # clients and templates each have their own name for it
            message["reasoning_content"] = message[key]
            message.setdefault("thinking", message[key])
            break

    calls = message.get("tool_calls", [])
    if not isinstance(calls, list):
        raise RequestError(f"{where}.tool_calls must be a list.")
    message["tool_calls"] = [
        _read_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)
    ]
    if not calls:
        del message["tool_calls"]
    return message


def _read_content(content: object, where: str, role: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string or a list of text parts.")
    return "".join(_read_part(part, f"{where}[{n}]", role) for n, part in enumerate(content))


def _read_part(part: object, where: str, role: str) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, dict) and isinstance(kind := part.get("type", "text"), str):
        text = part.get("refusal" if kind == "refusal" else "text")
        if kind in _TEXT_PARTS and isinstance(text, str):
            return text
        if any(medium in kind for medium in _MEDIA):
            if role == "tool":
                return media_note(kind)
            raise RequestError(
                f"{where} is of type {kind!r:.40}, but only text is supported: "
                "send no images, audio or files."
            )
    raise RequestError(f'{where} must look like {{"type": "text", "text": "..."}}.')


def _read_call(call: object, where: str) -> Json:
    function = call.get("function") if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict)):
        raise RequestError(f"{where} must be an object with a function.")
    if not isinstance(function.get("name"), str):
        raise RequestError(f"{where}.function.name must be a string.")
    where += ".function.arguments"
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        arguments = _parse_arguments(arguments, where)
    if not isinstance(arguments, dict | None):
        raise RequestError(f"{where} must be a JSON object.")
    call = {key: value for key, value in call.items() if value is not None}
    call.setdefault("type", "function")
    return {**call, "function": {**function, "arguments": arguments or {}}}


def _parse_arguments(text: str, where: str) -> Json | None:
    """Clients send an unfinished call back as they got it, so any text must do."""
    with suppress(ValueError, RecursionError, RequestError):
        if isinstance(arguments := plain(json.loads(text.strip() or "{}"), where), dict | None):
            return arguments
    return {"unfinished_arguments": text}


def media_note(kind: str) -> str:
    """What stands in a tool's result for a part that is not text. The user cannot take that part
    out of the history, so a refusal would end the conversation."""
    medium = next((medium for medium in _MEDIA if medium in kind), "content")
    return f"[The tool's {medium} is left out here, since this model reads only text.]"


def plain(value: object, where: str, depth: int = 0) -> Any:
    """A copy made of JSON's types alone, so that later steps need not doubt it."""
    if isinstance(value, str):
        return well_formed(str.__str__(value))  # of an enum too, the text itself
    if isinstance(value, bool | None):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if depth > MAX_DEPTH:
        raise RequestError(f"{where} is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, Mapping):
        return {well_formed(str(key)): plain(item, where, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, where, depth + 1) for item in value]
    raise RequestError(f"{where} may hold only JSON values, not {type(value).__name__}.")
