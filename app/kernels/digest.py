"""A digest of what a traced graph computes, so that KV does not outlive the code that made it."""

from __future__ import annotations

import hashlib
from dataclasses import fields, is_dataclass
from types import CodeType

from ..core.weights import Weight
from .graph import Graph
from .values import Op, Value

# Raise it when a fix to a kernel changes results by more than rounding. A fix to an architecture
# changes the graph, and so the digest, by itself.
KERNEL_VERSION = 1


def graph_digest(graph: Graph) -> str:
    """Of the operations, their order and their constants. Weights count by name alone."""
    numbers = {op: number for number, op in enumerate(graph.ops)}
    described = [
        (op.name, op.width, _plain(op.function, numbers), _plain(dict(op.arguments), numbers))
        for op in graph.ops
    ]
    return hashlib.sha256(repr((KERNEL_VERSION, described)).encode()).hexdigest()


def _plain(thing: object, numbers: dict[Op, int]) -> object:
    """The same as nested lists of text and numbers, alike on every machine."""
    match thing:
        case Value():
            return numbers[thing.op], thing.start, thing.width
        case Weight():
            return thing.name, thing.shape, _plain(thing.scale, numbers)
        case float():
            return f"{thing:.6g}"  # two math libraries may differ in the last bits
        case dict():  # an optional argument that is added later changes nothing
            return [(k, _plain(v, numbers)) for k, v in sorted(thing.items()) if v is not None]
        case tuple() | list():
            return [_plain(item, numbers) for item in thing]
        case CodeType():
            return thing.co_code, thing.co_names, _plain(thing.co_consts, numbers)
    if is_dataclass(thing):
        return _plain({field.name: getattr(thing, field.name) for field in fields(thing)}, numbers)
    if callable(thing):  # a plug-in's own operation
        return _plain(getattr(thing, "__code__", type(thing).__name__), numbers)
    return thing
