"""The tools that a request offers, and what it demands of their use."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..core.errors import RequestError
from .messages import Json, plain

MAX_TOOLS = 1024
NAME_CHARACTERS = re.compile(r"[\w.:/-]*")
_LONGEST_NAME = 128


@dataclass(frozen=True)
class Tools:
    """Those that the reply may call."""

    schemas: Mapping[str, Json] = field(default_factory=dict)  # of the arguments, by name
    required: bool = False
    parallel: bool = True
    enforced: frozenset[str] = frozenset()  # those whose calls must follow their schemas


def is_name(name: object) -> bool:
    is_text = isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME
    return is_text and NAME_CHARACTERS.fullmatch(str(name)) is not None


def read_tools(tools: object) -> list[Json] | None:
    if tools is None:
        return None
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise RequestError(f"tools must be a list of at most {MAX_TOOLS} objects.")
    read = [_read_tool(tool, f"tools[{index}]") for index, tool in enumerate(plain(tools, "tools"))]
    names = set()
    for name in (tool["function"]["name"] for tool in read):
        if name in names:
            raise RequestError(f"Two tools are named {name}. Give each a name of its own.")
        names.add(name)
    return read or None


def choose_tools(offered: list[Json] | None, choice: object, parallel: bool) -> Tools:
    functions = {tool["function"]["name"]: tool["function"] for tool in offered or ()}
    mode, names = "auto", list(functions)
    match choice:
        case None | "auto":
            pass
        case "none":
            names = []
        case "required":
            mode = "required"
        case {"type": "function", "function": {"name": str(name)}}:
            mode, names, parallel = "required", [name], False
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            names = [_name_of(tool) for tool in allowed]
        case _:
            raise RequestError(
                'tool_choice must be "auto", "none", "required" or '
                '{"type": "function", "function": {"name": "..."}}.'
            )
    if mode == "required" and not names:
        raise RequestError("tool_choice demands a call, but there are no tools. Send some.")
    for name in names:
        if name not in functions:
            raise RequestError(f"tool_choice names {name!r:.60}, which is not among the tools.")
    schemas = {name: functions[name]["parameters"] for name in names}
    strict = frozenset(
        name for name in names if mode == "required" or functions[name].get("strict")
    )
    return Tools(schemas, mode == "required", parallel is not False, strict)


def _name_of(tool: object) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise RequestError("Each of tool_choice's allowed tools needs a function with a name.")


def _read_tool(tool: Any, where: str) -> Json:
    function = tool.get("function") if isinstance(tool, dict) else None
    if not isinstance(function, dict) or tool.get("type") not in (None, "function"):
        raise RequestError(f'{where} must look like {{"type": "function", "function": {{...}}}}.')
    function = {key: value for key, value in function.items() if value is not None}
    if not is_name(function.get("name")):
        raise RequestError(
            f"{where}.function.name must be 1 to {_LONGEST_NAME} letters, digits or _.:/-, "
            f"not {function.get('name')!r:.40}."
        )
    # Templates fail without these two.
    if not isinstance(function.setdefault("description", ""), str):
        raise RequestError(f"{where}.function.description must be a string.")
    if function.get("parameters", {}) == {}:
        function["parameters"] = {"type": "object", "properties": {}}
    if not isinstance(function["parameters"], dict):
        raise RequestError(f"{where}.function.parameters must be a JSON schema of an object.")
    return {"type": "function", "function": function}
