"""JSON schemas: checking their size, inspecting them, and closing their objects to other keys."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

from ...core.errors import RequestError
from ...core.request import Json

MAX_SCHEMA_CHARACTERS = 256 << 10
_MAX_SCHEMA_DEPTH = 64
_MAX_REFERENCES = 1000

_MAX_REF_HOPS = 8  # chained $refs that are followed to resolve a schema
_METADATA = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$schema", "$id", "$comment", "$defs", "definitions", "nullable", "strict"),
}
_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties"}
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object"}
_COMBINERS = ("allOf", "anyOf", "oneOf")
_OPEN_KEYWORDS = ("additionalProperties", "patternProperties", "propertyNames", "minProperties")
_MAX_COPIES = 10_000  # of $ref targets; nested references multiply them


class Schema:
    """One node of a schema, with its $refs resolved, for tool calls that are not JSON.

    It tolerates any JSON, since only the schemas that a grammar enforces are ever checked.
    """

    def __init__(self, root: Json, path: tuple[str, ...] = ()) -> None:
        self._root = root
        for _ in range(_MAX_REF_HOPS):
            self.path, self._node = path, _find(root, path)
            self.rules: Json = {}  # the keywords that constrain
            if isinstance(self._node, dict):
                self.rules = {k: v for k, v in self._node.items() if k not in _METADATA}
            target = self.rules.get("$ref")
            if len(self.rules) > 1 or not (isinstance(target, str) and target.startswith("#/")):
                break
            if _find(root, inner := _path_of(target)) is None:
                break
            path = inner

    def inner(self, *steps: str) -> Schema:
        return Schema(self._root, (*self.path, *steps))

    def standalone(self) -> Any:
        """This node as a schema of its own, in which its $refs still resolve."""
        if '"$ref"' not in json.dumps(self._node):
            return {} if self._node is None else self._node
        steps = (quote(step.replace("~", "~0").replace("/", "~1"), "$") for step in self.path)
        root = {key: value for key, value in self._root.items() if key != "$id"}
        return {"$defs": {"all": _moved(root)}, "$ref": "/".join(("#/$defs/all", *steps))}

    def options(self) -> list[Schema]:
        """The members of a plain `anyOf`, or else this node alone."""
        if set(self.rules) == {"anyOf"} and isinstance(members := self.rules["anyOf"], list):
            return [self.inner("anyOf", str(index)) for index in range(len(members))]
        return [self]

    def types(self) -> set[str]:
        """The JSON types that a value may have. Empty if the schema does not say."""
        found: set[str] = set()
        places, seen = [self], {self.path}
        for place in places:
            rules = place.rules
            named = [rules["type"]] if isinstance(rules.get("type"), str) else rules.get("type")
            values = [rules["const"]] if "const" in rules else rules.get("enum")
            if isinstance(named, list):
                found |= set(map(str, named))
            elif isinstance(values, list):
                found |= set(map(type_of, values))
            for key in ("anyOf", "oneOf", "allOf"):
                members = rules.get(key)
                for index in range(len(members) if isinstance(members, list) else 0):
                    if len(seen) >= 100:
                        break
                    if (member := place.inner(key, str(index))).path not in seen:
                        seen.add(member.path)
                        places.append(member)
        return found | {"integer"} if "number" in found else found

    def is_any_text(self) -> bool:
        """Whether it allows every string, and nothing else except perhaps null."""
        allowed = ("string", ["string"], ["string", "null"], ["null", "string"], "null")
        rules = [option.rules for option in self.options()]
        is_plain = all(set(each) == {"type"} and each["type"] in allowed for each in rules)
        return is_plain and "string" in self.types()

    def string_enum(self) -> list[str]:
        """The strings of its `enum` or `const`. Empty if it has other values or constraints."""
        rules = {k: v for k, v in self.rules.items() if (k, v) != ("type", "string")}
        values = [rules["const"]] if "const" in rules else rules.get("enum")
        is_list = len(rules) == 1 and isinstance(values, list)
        return list(values) if values and is_list and {*map(type, values)} == {str} else []

    def properties(self) -> list[tuple[str, Schema, bool]] | None:
        """Each property's name, schema and whether it is required; None unless a plain object."""
        listed, required = self.rules.get("properties", {}), self.rules.get("required", [])
        if not (
            set(self.rules) <= _OBJECT_KEYS
            and self.rules.get("type", "object") == "object"
            and isinstance(listed, dict)
            and isinstance(required, list)
            and all(isinstance(name, str) for name in required)
        ):
            return None
        needed = set(required)
        names = list({**listed, **dict.fromkeys(required)})
        names = [name for name in names if name in needed or listed[name] is not False]
        return [(name, self.property(name), name in needed) for name in names]

    def property_names(self) -> set[str]:
        listed = self.rules.get("properties")
        return set(listed) if isinstance(listed, dict) else set()

    def property(self, name: str) -> Schema:
        listed = self.rules.get("properties")
        if isinstance(listed, dict) and name in listed:
            return self.inner("properties", name)
        return self.inner("additionalProperties")

    def unusual_keywords(self) -> str:
        return ", ".join(sorted(set(self.rules) - _OBJECT_KEYS)) or "type, properties or required"


def check_schema(schema: object, where: str) -> None:
    """Refuse a schema that is too large or too deep, or that has a remote $ref."""
    if not isinstance(schema, dict):
        raise RequestError(f"{where} must be a JSON schema, as an object.")
    level: list[Any] = [schema]
    count = references = 0
    for _ in range(_MAX_SCHEMA_DEPTH):
        if (count := count + len(level)) > MAX_SCHEMA_CHARACTERS:
            break
        for node in level:
            if isinstance(node, dict) and isinstance(target := node.get("$ref"), str):
                references += 1
                if not target.startswith("#"):
                    raise RequestError(
                        f"{where} has a $ref to {target!r:.80}, but nothing is fetched. "
                        "Put that schema under $defs."
                    )
        level = [inner for node in level for inner in _children(node)]
    if count > MAX_SCHEMA_CHARACTERS or len(json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
        raise RequestError(f"{where} is longer than {MAX_SCHEMA_CHARACTERS} characters. Trim it.")
    if level:
        raise RequestError(f"{where} is nested more than {_MAX_SCHEMA_DEPTH} levels deep.")
    if references > _MAX_REFERENCES:
        raise RequestError(f"{where} has more than {_MAX_REFERENCES} $refs. Trim it.")


def close_objects(schema: Json) -> Json:
    """Forbid other keys in every object that has `properties` and says nothing of other keys.

    JSON Schema would allow any, but a model then keeps inventing them. llama-server does the same.
    """
    result: Json = _Closer(schema).close(schema)
    return result


def as_arguments(schema: Json | None) -> Json:
    """The schema of a call's arguments, which are an object. None allows any object."""
    return schema if schema and "$ref" in schema else {"type": "object"} | (schema or {})


def type_of(value: object) -> str:
    return "null" if value is None else _TYPES.get(type(value), "array")


def _path_of(reference: str) -> tuple[str, ...]:
    steps = unquote(reference).split("/")[1:]
    return tuple(step.replace("~1", "/").replace("~0", "~") for step in steps)


def _map_subschemas(schema: Json, change: Callable[[Any], Any]) -> Json:
    """A copy of the schema, with `change` applied to each direct subschema."""

    def changed(key: str, value: Any) -> Any:
        if key in _DATA_KEYWORDS:
            return value
        if key in _MAP_KEYWORDS and isinstance(value, dict):
            return {name: change(inner) for name, inner in value.items()}
        return list(map(change, value)) if isinstance(value, list) else change(value)

    return {key: changed(key, value) for key, value in schema.items()}


def _children(node: object) -> Any:
    return node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()


def _find(node: Any, path: tuple[str, ...]) -> Any:
    for step in path:
        if isinstance(node, list) and step.isdecimal() and len(step) < 9 and int(step) < len(node):
            node = node[int(step)]
        else:
            node = node.get(step) if isinstance(node, dict) else None
    return node


def _moved(node: Any) -> Any:
    """A copy of the schema, with its $refs rewritten for a root that lies at $defs/all."""
    if not isinstance(node, dict):
        return node
    moved = _map_subschemas(node, _moved)
    if isinstance(target := node.get("$ref"), str):
        moved["$ref"] = "#/$defs/all" + target[1:]
    return moved


class _Closer:
    """One run of `close_objects`. It tracks the $refs that it inlines, to bound their number."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._copying: list[int] = []  # the ids of the references' targets that are being copied
        self._copies = 0

    def close(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        own = [key for key in ("properties", *_COMBINERS, "$ref") if key in schema]
        is_joint = len(own) > 1 or (own == ["allOf"] and len(_members(schema)) > 1)
        if not (is_joint or "properties" in schema):
            return _map_subschemas(schema, self.close)
        result = self._open(schema)
        parts = _parts(result)
        listed = [part["properties"] for part in parts if isinstance(part.get("properties"), dict)]
        if not listed or any(key in part for part in parts for key in (*_OPEN_KEYWORDS, "$ref")):
            return result
        required = [part["required"] for part in parts if isinstance(part.get("required"), list)]
        names = {n: True for each in (*listed, *required) for n in each if isinstance(n, str)}
        properties = listed[0] if listed[0] is result.get("properties") else {}
        return result | {"properties": names | properties, "additionalProperties": False}

    def _open(self, schema: Any) -> Any:
        """Close the nested schemas, but not this one or its parts: each part would forbid the keys
        of the others. A part that is a $ref is inlined, since its target gets closed."""
        if not isinstance(schema, dict):
            return schema
        joined = {key: schema[key] for key in _COMBINERS if isinstance(schema.get(key), list)}
        result = _map_subschemas({k: v for k, v in schema.items() if k not in joined}, self.close)
        result |= {key: list(map(self._open, members)) for key, members in joined.items()}
        reference = schema.get("$ref")
        target = _find(self._root, _path_of(reference)) if isinstance(reference, str) else None
        if isinstance(target, dict) and id(target) not in self._copying:
            self._copies += 1
            if self._copies > _MAX_COPIES or len(self._copying) > 2 * _MAX_REF_HOPS:
                raise RequestError("The schema joins too many $refs with other schemas. Trim it.")
            self._copying.append(id(target))
            copy = self._open({key: value for key, value in target.items() if key not in _METADATA})
            self._copying.pop()
            del result["$ref"]
            result["allOf"] = [copy, *result.get("allOf", ())]
        return result


def _members(schema: Json) -> list[Any]:
    return [m for key in _COMBINERS if isinstance(schema.get(key), list) for m in schema[key]]


def _parts(schema: Any) -> list[Json]:
    """The schema and its allOf, anyOf and oneOf members, which all describe one value."""
    if not isinstance(schema, dict):
        return []
    return [schema, *(part for member in _members(schema) for part in _parts(member))]
