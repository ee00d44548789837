"""Mistral's calls: a JSON list in the older models, a name and its arguments in the newer."""

from __future__ import annotations

import hashlib
import re
import secrets
import string

from ..lark import Lark
from ..messages import Json
from ..parts import Parts
from ..scanner import Reading, Scanner
from ..schemas import as_arguments
from ..tools import Tools
from .base import Format, read_name
from .json_calls import Listed, read_arguments

_ID = "[a-zA-Z0-9]{9}"  # the templates refuse any other


class _NineCharacterIds(Format):
    def new_id(self) -> str:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

    def for_template(self, messages: list[Json]) -> list[Json]:
        changed = [dict(message) for message in messages]
        for message in changed:
            if "tool_call_id" in message:
                message["tool_call_id"] = _fitting(message["tool_call_id"])
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [call | {"id": _fitting(call.get("id"))} for call in calls]
        return changed


class MistralListed(_NineCharacterIds, Listed):
    opener = "[TOOL_CALLS]"


class MistralNamed(_NineCharacterIds):
    opener = "[TOOL_CALLS]"

    def __init__(self, writes_ids: bool) -> None:
        self._writes_ids = writes_ids

    def read_calls(self, scanner: Scanner, parts: Parts, tools: Tools) -> Reading[None]:
        name = yield from read_name(scanner)
        if (yield from scanner.expect("[ARGS]", "[CALL_ID]")) == "[CALL_ID]":
            yield from read_name(scanner)
            yield from scanner.expect("[ARGS]")
        parts.call(name)
        yield from read_arguments(scanner, parts)
        parts.end_call()

    def call_rule(self, lark: Lark, name: str, schema: Json | None) -> str:
        id = f"({lark.mark('[CALL_ID]')} /{_ID}/)?" if self._writes_ids else ""
        return f"{lark.text(name)} {id} {lark.mark('[ARGS]')} {lark.json(as_arguments(schema))}"


def _fitting(id: object) -> str:
    """A conversation may have begun with another model."""
    text = str(id)
    return text if re.fullmatch(_ID, text) else hashlib.sha256(text.encode()).hexdigest()[:9]
