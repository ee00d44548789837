"""What a template really does, found by rendering small conversations with it.

Its source only suggests that: marks of one tool-call format also occur in templates of others.
"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ..core.request import Chunk
from .dialect import Capabilities
from .formats.base import Expected, Format
from .messages import Json
from .replies import ReplyReader
from .tokenizer import Tokenizer
from .tools import Tools

Render = Callable[[list[Json], list[Json] | None], Awaitable[str]]  # empty if it is refused

_TOOL, _ID, _ARGUMENTS = "probe_tool", "probe1234", {"key": "probe value"}
_SCHEMA = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "Any."}},
    "required": ["key"],
}
_TOOLS = [
    {"type": "function", "function": {"name": _TOOL, "description": "Any.", "parameters": _SCHEMA}}
]


async def probe(render: Render, format: Format | None, tokenizer: Tokenizer) -> Capabilities:
    """`format` is the one that the source suggests."""
    roles = "system", "system", "developer", "user", "assistant", "tool"
    system, later, developer, user, answer, result = (
        {"role": role, "content": f"Probe {number}."} for number, role in enumerate(roles)
    )

    async def shows(*conversation: Json) -> bool:
        """A refusal counts too, since that is repaired when it happens. So does a template that
        would not show the text as the user's either."""
        text = await render(list(conversation), None)
        is_shown = all(m["content"] in text for m in conversation if m is not answer)
        return is_shown or user["content"] not in text

    call = {"id": _ID, "type": "function", "function": {"name": _TOOL, "arguments": _ARGUMENTS}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    history = await render([user, calling, result | {"tool_call_id": _ID, "name": _TOOL}], _TOOLS)
    turns = history.partition(user["content"])[2].partition(result["content"])[0]
    shows_calls = _ARGUMENTS["key"] in turns
    return Capabilities(
        shows_system=await shows(system, user),
        shows_later_system=await shows(system, later, user)
        and await shows(system, user, answer, later, user),
        shows_developer=await shows(developer, user),
        shows_tools=_TOOL in await render([user], _TOOLS),
        shows_calls=shows_calls,
        shows_results=result["content"] in history,
        writes_format=bool(format and (not shows_calls or _reads(format, turns, tokenizer))),
    )


def _reads(format: Format, text: str, tokenizer: Tokenizer) -> bool:
    """Whether the format's parser finds the call in what the template wrote."""
    marks = (format.opener, "{") if format.bare else (format.opener,)
    for start in {0, *(max(0, text.rfind(mark, 0, text.find(_TOOL))) for mark in marks)}:
        parser = ReplyReader(tokenizer, format, Expected(Tools({_TOOL: _SCHEMA}))).start()
        ids = tokenizer.encode(text[start:], special=True)
        found = [Chunk(""), *(chunk for id in ids for chunk in parser.push(id)), *parser.flush()]
        for call in Chunk.join(found).tool_calls:
            with suppress(ValueError):
                if (call.name, json.loads(call.arguments)) == (_TOOL, _ARGUMENTS):
                    return True
    return False
