"""Calls that are JSON objects with a name and arguments: Hermes, Qwen, Granite and Llama."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress

from ...core.request import are_whole_arguments
from ..lark import Lark
from ..messages import Json
from ..parts import Parts
from ..scanner import Malformed, Reading, Scanner
from ..schemas import as_arguments
from ..tokenizer import well_formed
from ..tools import Tools, is_name
from .base import Format, close
from .json_values import read_json

_ARGUMENTS = ("arguments", "parameters")


class JsonCalls(Format):
    """Each reads what the others write too, as models mix the forms up."""

    closer = ""
    key = "arguments"

    def read_calls(
        self, scanner: Scanner, parts: Parts, tools: Tools, is_sure: bool = True
    ) -> Reading[None]:
        yield from scanner.space()
        is_list = yield from scanner.take("[")
        while True:
            yield from _read_call(scanner, parts, tools, is_sure)
            yield from scanner.space()
            yield from scanner.take(",", ";")
            yield from scanner.space()
            if (yield from scanner.peek()) != "{":
                break
        if is_list:
            yield from close(scanner, "]")
        if self.closer:
            yield from close(scanner, self.closer)

    def read_bare_calls(self, scanner: Scanner, parts: Parts, tools: Tools) -> Reading[None]:
        return self.read_calls(scanner, parts, tools, is_sure=False)

    def call_rule(self, lark: Lark, name: str, schema: Json | None) -> str:
        head = lark.text(f'{{"name": "{name}", "{self.key}": ')
        return f'{head} {lark.json(as_arguments(schema))} "}}"'

    def _dump(self, call: Json) -> str:
        function = call["function"]
        fields = {"name": function["name"], self.key: function["arguments"]}
        return json.dumps(fields, ensure_ascii=False)


class Hermes(JsonCalls):
    opener, closer, gap = "<tool_call>", "</tool_call>", "\n"

    def call_rule(self, lark: Lark, name: str, schema: Json | None) -> str:
        call, end = super().call_rule(lark, name, schema), lark.mark("\n" + self.closer)
        return rf'"\n" {call} {end}'

    def write(self, calls: Sequence[Json]) -> str:
        return "\n".join(f"{self.opener}\n{self._dump(call)}\n{self.closer}" for call in calls)


class Listed(JsonCalls):
    """One list holds all the calls."""

    bare = ("[", "{")

    def calls_rule(self, lark: Lark, call: str, several: bool) -> str:
        more = f'(", " {call})*' if several else ""
        return f'("[" | " [") {call} {more} "]"'

    def write(self, calls: Sequence[Json]) -> str:
        return f"{self.opener}[{', '.join(map(self._dump, calls))}]"


class Granite(Listed):
    opener, aliases, closer = "<|tool_call|>", (Hermes.opener,), Hermes.closer


class Llama(JsonCalls):
    opener, bare, key, several = "<|python_tag|>", ("{",), "parameters", False


def read_arguments(scanner: Scanner, parts: Parts) -> Reading[None]:
    """Those of a call that has just begun."""
    yield from scanner.space()
    scanner.settle()
    if (yield from scanner.peek()) == "{":
        yield from read_json(scanner, parts.arguments)
    else:
        parts.arguments(_as_object((yield from read_json(scanner))))
        scanner.settle()


def _read_call(scanner: Scanner, parts: Parts, tools: Tools, is_sure: bool) -> Reading[None]:
    """Unless `is_sure`, it may be an answer in JSON, and must name a tool and have arguments."""
    name, arguments, has_begun = "", None, False
    yield from scanner.expect("{")
    while True:
        key = yield from _read_string(scanner)
        yield from scanner.expect(":")
        yield from scanner.space()
        if key == "name" and not name:
            name = yield from _read_string(scanner)
            if not (is_name(name) if is_sure else name in tools.schemas):
                raise Malformed
        elif key in _ARGUMENTS and name and arguments is None and not has_begun:
            has_begun = True
            parts.call(name)
            yield from read_arguments(scanner, parts)
        elif key in _ARGUMENTS and not name and arguments is None:
            arguments = _as_object((yield from read_json(scanner)))
        elif key in ("id", "type"):
            yield from _read_string(scanner)
        else:
            raise Malformed
        if (yield from scanner.expect(",", "}")) == "}":
            break
    if not has_begun:
        if not name or (arguments is None and not is_sure):
            raise Malformed
        parts.call(name)
        parts.arguments(arguments or "{}")
    scanner.settle()
    parts.end_call()


def _read_string(scanner: Scanner) -> Reading[str]:
    yield from scanner.space()
    if (yield from scanner.peek()) != '"':
        raise Malformed
    return _unquoted((yield from read_json(scanner)))


def _as_object(text: str) -> str:
    """Some models put the arguments in a string, as the API does."""
    text = _unquoted(text) if text.startswith('"') else text
    if text.strip() in ("", "null"):
        return "{}"
    if not are_whole_arguments(text):
        with suppress(ValueError, RecursionError):  # it may have raw newlines in its strings
            return well_formed(json.dumps(json.loads(text, strict=False), ensure_ascii=False))
    return text


def _unquoted(text: str) -> str:
    try:
        return well_formed(json.loads(text))
    except ValueError:
        raise Malformed from None
