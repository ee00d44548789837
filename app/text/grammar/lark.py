"""Writing a grammar in llguidance's dialect of Lark. Each method returns an expression."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from ...core.errors import RequestError
from ..messages import plain
from ..tokenizer import Tokenizer
from .json_schema import MAX_SCHEMA_CHARACTERS, check_schema, closed

MAX_GRAMMAR_CHARACTERS = 4 << 20
MAX_GBNF_RULES = 1000
ANY = "/(?s:.*)/"
GAP = r"/[ \n]{1,4}/"
# Room to indent, but not to pad for ever. This also replaces any options of the schema's own.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r" |\n[ \t]{0,20}"}}


class Lark:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: dict[tuple[str, str], str] = {}
        self._others: list[dict[str, str]] = []
        self._size = 0

    def source(self, start: str) -> str:
        rules = [f"{name}{options}: {body}" for (body, options), name in self._rules.items()]
        main = {"lark_grammar": "\n".join([f"start: {start}", *rules])}
        return json.dumps({"grammars": [main, *self._others]})

    def rule(self, body: str, options: str = "", prefix: str = "r") -> str:
        if (body, options) not in self._rules:
            self._rules[body, options] = f"{prefix}{len(self._rules)}"
            self._size += len(body)
            if self._size > MAX_GRAMMAR_CHARACTERS:
                raise RequestError(
                    f"The schemas make a grammar of over {MAX_GRAMMAR_CHARACTERS} characters. "
                    "Send fewer or smaller ones."
                )
        return self._rules[body, options]

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def text(self, text: str) -> str:
        return json.dumps(text)

    def mark(self, mark: str) -> str:
        """Text in which control tokens are tokens."""
        parts = self._tokenizer.special_pattern.split(mark)
        return " ".join(
            f"<[{self._tokenizer.special_tokens[part]}]>" if index % 2 else self.text(part)
            for index, part in enumerate(parts)
            if part
        )

    def until(self, mark: str, among: str = ANY) -> str:
        """Any text, and then the mark. `among` narrows the text."""
        head = self._tokenizer.special_pattern.split(mark)[0]
        text = self.rule(f"({among}) & ({ANY} {self.text(head)})", prefix="T")
        if head == mark:
            return self.rule(text, "[lazy]")
        return f"{text}{'' if head else '?'} {self.mark(mark[len(head) :])}"

    def not_starting(self, marks: Iterable[str]) -> str:
        """Any text but one that, white space aside, begins with one of the marks."""
        texts = [self.text(m) for m in marks if not self._tokenizer.special_pattern.search(m)]
        excluded = rf" & ~(/\s*/ ({' | '.join(texts)}) {ANY})" if texts else ""
        return self.rule(ANY + excluded, prefix="T")

    def json(self, schema: Any) -> str:
        schema = {"allOf": [schema]} if not isinstance(schema, dict) else schema
        return self.rule(f"%json {json.dumps(closed(schema) | _JSON_OPTIONS)}")

    def response(self, response_format: object) -> str | None:
        """What OpenAI's `response_format` allows; None for any text."""
        match plain(response_format, "response_format"):
            case None | {"type": "text"}:
                return None
            case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
                check_schema(schema, "response_format's schema")
                return self.json(schema)
            case {"type": "json_object" | "json_schema", "schema": schema} if schema is not None:
                check_schema(schema, "response_format's schema")  # where llama-server has it
                return self.json(schema)
            case {"type": "json_object"}:
                return self.json({"type": "object"})
            case {"type": "grammar", "grammar": str(grammar)}:
                self._others.append({"name": "given", "lark_grammar": _from_gbnf(grammar)})
                return self.rule("@given")
            case {"type": "regex", "regex": str(regex)} if len(regex) <= MAX_SCHEMA_CHARACTERS:
                return self.rule(f"/{regex_to_lark(regex)}/")
            case {"type": "choice", "choice": [*choices]} if {*map(type, choices)} == {str}:
                return self.either(map(self.text, choices))
        raise RequestError(
            'response_format must be {"type": "text"}, {"type": "json_object"} or '
            '{"type": "json_schema", "json_schema": {"schema": {...}}}.'
        )


def _from_gbnf(grammar: str) -> str:
    if len(grammar) > MAX_SCHEMA_CHARACTERS or grammar.count("::=") > MAX_GBNF_RULES:
        raise RequestError(
            f"A grammar may have {MAX_GBNF_RULES} rules and {MAX_SCHEMA_CHARACTERS} characters."
        )
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the converter raises bare ones, and RecursionError
        raise RequestError(f"The grammar is not valid GBNF: {str(error)!r:.200}.") from None
