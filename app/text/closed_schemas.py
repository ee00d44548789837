"""Closing a JSON schema's objects, so that a constrained reply has only the listed keys."""

from __future__ import annotations

from typing import Any

from ..core.errors import RequestError
from .messages import Json
from .schemas import HOPS, NOTES, find, map_inner, path_of

_COMBINERS = ("allOf", "anyOf", "oneOf")
_OF_OTHER_KEYS = ("additionalProperties", "patternProperties", "propertyNames", "minProperties")
_MOST_COPIES = 10_000  # references within references multiply


def closed(schema: Json) -> Json:
    """With no other keys allowed wherever it has `properties` and says nothing of other keys.

    JSON Schema would allow any, but a model then goes on inventing them. llama-server does so too.
    """
    result: Json = _Closer(schema).close(schema)
    return result


class _Closer:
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
            return map_inner(schema, self.close)
        result = self._open(schema)
        parts = _parts(result)
        listed = [part["properties"] for part in parts if isinstance(part.get("properties"), dict)]
        if not listed or any(key in part for part in parts for key in (*_OF_OTHER_KEYS, "$ref")):
            return result
        required = [part["required"] for part in parts if isinstance(part.get("required"), list)]
        names = {n: True for each in (*listed, *required) for n in each if isinstance(n, str)}
        properties = listed[0] if listed[0] is result.get("properties") else {}
        return result | {"properties": names | properties, "additionalProperties": False}

    def _open(self, schema: Any) -> Any:
        """Close what is within it, but not the schema or its parts, since each part would forbid
        the keys of the others. A part that is a reference is copied in, as its target is closed."""
        if not isinstance(schema, dict):
            return schema
        joined = {key: schema[key] for key in _COMBINERS if isinstance(schema.get(key), list)}
        result = map_inner({k: v for k, v in schema.items() if k not in joined}, self.close)
        result |= {key: list(map(self._open, members)) for key, members in joined.items()}
        reference = schema.get("$ref")
        target = find(self._root, path_of(reference)) if isinstance(reference, str) else None
        if isinstance(target, dict) and id(target) not in self._copying:
            self._copies += 1
            if self._copies > _MOST_COPIES or len(self._copying) > 2 * HOPS:
                raise RequestError("The schema joins too many $refs with other schemas. Trim it.")
            self._copying.append(id(target))
            copy = self._open({key: value for key, value in target.items() if key not in NOTES})
            self._copying.pop()
            del result["$ref"]
            result["allOf"] = [copy, *result.get("allOf", ())]
        return result


def _members(schema: Json) -> list[Any]:
    return [m for key in _COMBINERS if isinstance(schema.get(key), list) for m in schema[key]]


def _parts(schema: Any) -> list[Json]:
    """The schema, and those that describe the same value with it."""
    if not isinstance(schema, dict):
        return []
    return [schema, *(part for member in _members(schema) for part in _parts(member))]
