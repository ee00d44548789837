"""Calls with a tag around each argument: Qwen3.5 and Qwen3-Coder, Laguna, and DeepSeek-V4.

A string stands there as it is and anything else as JSON, so the tool's schema must tell which.
"""

from __future__ import annotations

import json
import re
from abc import abstractmethod
from typing import NoReturn

from ...core.errors import RequestError
from ..lark import Lark
from ..messages import Json
from ..parts import Parts, quoted
from ..scanner import Malformed, Reading, Scanner, without_codes
from ..schemas import Schema, type_of
from ..tools import Tools
from .base import Format, close, read_name

_KEY = re.compile(r'[^<>"\n\ud800-\udfff]*')
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as some templates print them


class Tagged(Format):
    value_closer: str
    padding = ""  # on both sides of a value
    tells_type = False  # the tag says whether a value is a string

    @abstractmethod
    def head_rule(self, lark: Lark, key: str, is_text: bool) -> str:
        """What comes before an argument's value."""

    def arguments_rule(self, lark: Lark, tool: str, root: Json) -> str:
        schema = Schema(root)
        if (properties := schema.properties()) is None:
            raise RequestError(
                f"The parameters of {tool} cannot be enforced: this model writes arguments one by "
                f"one, which leaves no room for their {schema.unusual_keywords()}."
            )
        rules = []
        for key, value, is_required in properties:
            if not key or key != key.strip() or not _KEY.fullmatch(key):
                raise RequestError(f"This model cannot write {tool}'s parameter {key!r:.60}.")
            rules.append(lark.rule(self._argument_rule(lark, key, value)) + "?" * (not is_required))
        return " ".join(rules)

    def _argument_rule(self, lark: Lark, key: str, schema: Schema) -> str:
        end = lark.mark(self.padding + self.value_closer)
        if schema.is_any_text():
            text = f"{self.head_rule(lark, key, True)} {lark.until(self.value_closer)}"
            if "null" in schema.types() and self.tells_type:
                return f'{text} | {self.head_rule(lark, key, False)} "null" {end}'
            return text
        if (words := schema.words()) and all(map(_is_simple, words)):
            return f"{self.head_rule(lark, key, True)} {lark.either(map(lark.text, words))} {end}"
        value = lark.json(schema.alone())
        if schema.rules == {"type": "boolean"}:
            value = lark.either([value, '"True"', '"False"'])
        return f"{self.head_rule(lark, key, False)} {value} {end}"

    def read_argument(
        self, scanner: Scanner, parts: Parts, head: str, schema: Schema | None
    ) -> Reading[None]:
        """Read a value and its closer. `schema` is None for what is known to be a string."""
        yield from scanner.take(self.padding)
        if schema is None or (schema.is_any_text() and schema.types() == {"string"}):
            scanner.settle()
            parts.arguments(head + '"')
            closers = (self.padding + self.value_closer, self.value_closer)
            if not (yield from scanner.until(*closers, sink=parts.string)):
                raise Malformed
            parts.arguments('"')
        else:
            text = yield from scanner.before(self.value_closer)
            while not schema.is_any_text() and _ends_inside_a_string(text):
                text += self.value_closer + (yield from scanner.before(self.value_closer))
            parts.arguments(head + _typed(without_codes(text).removesuffix(self.padding), schema))
        scanner.settle()


class QwenXml(Tagged):
    opener, gap, value_closer, padding = "<tool_call>", "\n", "</parameter>", "\n"

    def read_calls(self, scanner: Scanner, parts: Parts, tools: Tools) -> Reading[None]:
        yield from scanner.expect("<function=")
        name = yield from read_name(scanner)
        yield from scanner.expect(">")
        schema, comma = _begin(scanner, parts, tools, name), ""
        marks = ("<parameter=", "</function>", "</tool_call>")
        while (mark := (yield from scanner.expect(*marks))) == "<parameter=":
            key = yield from _read_key(scanner, ">")
            head, comma = f"{comma}{quoted(key)}: ", ", "
            yield from self.read_argument(scanner, parts, head, schema.property(key))
        _end(scanner, parts)
        if mark == "</function>":
            yield from close(scanner, "</tool_call>")

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        head, end = lark.text(f"\n<function={name}>"), lark.mark("\n</function>\n</tool_call>")
        return f"{head} {self.arguments_rule(lark, name, schema)} {end}"

    def head_rule(self, lark: Lark, key: str, is_text: bool) -> str:
        return lark.text(f"\n<parameter={key}>\n")


class Laguna(Tagged):
    opener, value_closer = "<tool_call>", "</arg_value>"

    def __init__(self, gap: str) -> None:
        self.gap = gap  # between any two tags

    def read_calls(self, scanner: Scanner, parts: Parts, tools: Tools) -> Reading[None]:
        name = yield from read_name(scanner)
        mark = yield from scanner.expect("<arg_key>", "</tool_call>")
        schema, comma = _begin(scanner, parts, tools, name), ""
        while mark == "<arg_key>":
            key = yield from _read_key(scanner, "</arg_key>")
            yield from scanner.expect("<arg_value>")
            head, comma = f"{comma}{quoted(key)}: ", ", "
            yield from self.read_argument(scanner, parts, head, schema.property(key))
            mark = yield from scanner.expect("<arg_key>", "</tool_call>")
        _end(scanner, parts)

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        end = lark.mark(self.gap + "</tool_call>")
        return f"{lark.text(name)} {self.arguments_rule(lark, name, schema)} {end}"

    def head_rule(self, lark: Lark, key: str, is_text: bool) -> str:
        before, after = f"{self.gap}<arg_key>", f"</arg_key>{self.gap}<arg_value>"
        return f"{lark.mark(before)} {lark.text(key)} {lark.mark(after)}"


class Dsml(Tagged):
    value_closer, tells_type = "</｜DSML｜parameter>", True
    _CALL, _END_CALL = '<｜DSML｜invoke name="', "</｜DSML｜invoke>"
    _ARGUMENT = '<｜DSML｜parameter name="'

    def __init__(self, block: str) -> None:
        self.opener, self._closer = f"<｜DSML｜{block}>", f"</｜DSML｜{block}>"

    def read_calls(self, scanner: Scanner, parts: Parts, tools: Tools) -> Reading[None]:
        yield from scanner.expect(self._CALL)
        while True:
            name = yield from read_name(scanner)
            yield from scanner.expect('">')
            _begin(scanner, parts, tools, name)
            comma = ""
            while (yield from scanner.expect(self._ARGUMENT, self._END_CALL)) == self._ARGUMENT:
                key = yield from _read_key(scanner, '"')
                kind = yield from scanner.expect('string="true">', 'string="false">')
                head, comma = f"{comma}{quoted(key)}: ", ", "
                schema = None if "true" in kind else Schema({})
                yield from self.read_argument(scanner, parts, head, schema)
            _end(scanner, parts)
            yield from scanner.space()
            if not (yield from scanner.take(self._CALL)):
                return (yield from close(scanner, self._closer))

    def call_rule(self, lark: Lark, name: str, schema: Json) -> str:
        head, end = lark.mark("\n" + self._CALL), lark.mark("\n" + self._END_CALL)
        named = lark.text(name + '">')
        return rf'{head} {named} {self.arguments_rule(lark, name, schema)} "\n"? {end}'

    def calls_rule(self, lark: Lark, call: str, several: bool) -> str:
        end = lark.mark("\n" + self._closer)
        return f"{call}{'+' * several} {end}"

    def head_rule(self, lark: Lark, key: str, is_text: bool) -> str:
        head = lark.mark("\n" + self._ARGUMENT)
        return head + " " + lark.text(f'{key}" string="{json.dumps(is_text)}">')


def _begin(scanner: Scanner, parts: Parts, tools: Tools, name: str) -> Schema:
    scanner.settle()
    parts.call(name)
    parts.arguments("{")
    return Schema(tools.schemas.get(name, {}))


def _end(scanner: Scanner, parts: Parts) -> None:
    scanner.settle()
    parts.arguments("}")
    parts.end_call()


def _read_key(scanner: Scanner, closer: str) -> Reading[str]:
    key = yield from scanner.run(_KEY)
    yield from scanner.expect(closer)
    return key.strip()


def _is_simple(word: str) -> bool:
    return bool(word) and word == word.strip() and _KEY.fullmatch(word) is not None


def _typed(text: str, schema: Schema) -> str:
    """As JSON. What is not JSON of a type that the schema wants is a string."""
    written = _PYTHON.get(text.strip(), text.strip())
    try:
        kind = type_of(json.loads(written, parse_constant=_refuse))
    except (ValueError, RecursionError):
        return quoted(text)
    types = schema.types()
    is_text = schema.is_any_text() if kind == "string" else "string" in types and kind not in types
    return quoted(text) if is_text else written


def _ends_inside_a_string(text: str) -> bool:
    """Then the closer that was found is part of a JSON string."""
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        return str(error).startswith("Unterminated string")
    return False


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)
