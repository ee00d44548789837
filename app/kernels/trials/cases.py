"""Each operation on ragged shapes. Every back end is held against these."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from .. import ops
from ..graph import Graph
from ..parameters import Stack
from ..values import Value
from .weights import FLOAT_TYPES, TUNED_TYPES, RandomWeights, block_columns

VOCABULARY = 37


def rows(w: RandomWeights, width: int) -> Value:
    return ops.embed(w.floats(VOCABULARY, width))


def embed(w: RandomWeights, kind: str) -> Value:
    return ops.embed(w.of_type(kind, VOCABULARY, 3 * block_columns(kind)))


def matmul(w: RandomWeights, kind: str) -> Value:
    width = 45 if kind in FLOAT_TYPES else 3 * block_columns(kind)
    weights = w.of_type(kind, 37, width), w.of_type(kind, 16, width), w.floats(5, width, spread=0.1)
    product = ops.matmul(rows(w, width + 3)[3:], *weights, biases=(w.floats(37), None, w.floats(5)))
    return rows(w, 58) + product * 0.7


def rowwise(w: RandomWeights) -> Value:
    x = rows(w, 45) * w.floats(45) + rows(w, 45) * 0.3 + rows(w, 45) * w.floats(1)
    normed = ops.norm(x, w.floats(45), 1e-5), ops.norm(x, None, 1e-5, 9)
    return ops.concat(*normed, ops.softcap(x, 1.5), ops.columns(x, 2, 3, 9))


def gate(
    w: RandomWeights, activation: ops.Activation, gates: int = 45, limit: float = math.inf
) -> Value:
    return ops.gate(rows(w, gates) * 4, rows(w, 45), activation, limit)


def make_rope(w: RandomWeights, size: int, turned: int, adjacent: bool = False) -> ops.Rope:
    frequencies = [100 ** (-i / turned) for i in range(0, turned, 2)]
    angles = ops.angles(frequencies, w.floats(turned // 2, mean=2, spread=0.1), 1.1, shift=-1)
    return ops.Rope(angles, size, adjacent, offset=(size - turned) * adjacent)


def rope(w: RandomWeights, adjacent: bool) -> Value:
    return ops.rope(rows(w, 72), make_rope(w, 24, 12, adjacent), w.floats(24), 1e-5)


def attention(
    w: RandomWeights,
    heads: int,
    key_heads: int,
    size: int,
    window: int | None = None,
    sinks: bool = False,
) -> Value:
    k, v, turning = rows(w, key_heads * size), rows(w, key_heads * size), make_rope(w, size, size)
    history = ops.store(k, v, turning, window, w.floats(size) if sinks else None, 1e-5)
    per_head = w.floats(heads) if sinks else None
    return ops.attention(rows(w, heads * size), history, size**-0.5, per_head)


def route(w: RandomWeights, scoring: ops.Scoring, hashed: bool = False) -> Value:
    table = w.random.permuted(np.tile(np.arange(11, dtype=np.int32), (VOCABULARY, 1)), axis=1)
    return ops.route(
        rows(w, 11),
        3,
        scoring,
        normalize=scoring != "softmax",
        factor=1.5,
        bias=w.floats(11, spread=0.1),
        scales=w.floats(11),
        table=w.add("I32", (VOCABULARY, 3), table[:, :3]) if hashed else None,
    )


def experts(
    w: RandomWeights, kind: str, joined: bool = False, activation: ops.Activation = "silu"
) -> Value:
    width, hidden = (20, 44) if kind in FLOAT_TYPES else (block_columns(kind),) * 2
    up = w.of_type(kind, 5, hidden * (1 + joined), width)
    stack = Stack(
        up if joined else w.of_type(kind, 5, hidden, width), up, w.of_type(kind, 5, width, hidden)
    )
    biases = [w.floats(5, n) if joined else None for n in (hidden, hidden, width)]
    routing = ops.route(rows(w, 5), 2)
    return ops.experts(
        rows(w, width), routing, stack, activation, 7 if joined else math.inf, biases
    )


def convolve(w: RandomWeights) -> Value:
    return ops.convolve(rows(w, 77), w.floats(77, 4))


def delta_rule(w: RandomWeights, key_size: int, size: int) -> Value:
    qkv, rate = rows(w, 4 * key_size + 6 * size), w.floats(6, mean=-0.5, spread=0.1)
    return ops.delta_rule(qkv, rows(w, 6), rows(w, 6), rate, w.floats(6), 2, key_size)


CASES: dict[str, Callable[[RandomWeights], Value]] = {
    **{f"embed {kind}": partial(embed, kind=kind) for kind in TUNED_TYPES},
    **{f"matmul {kind}": partial(matmul, kind=kind) for kind in TUNED_TYPES},
    "rowwise": rowwise,
    **{f"gate {name}": partial(gate, activation=name) for name in ("silu", "gelu", "sigmoid")},
    "gate per head": partial(gate, activation="softplus", gates=5),
    "gate with a limit": partial(gate, activation="swiglu_oai", limit=1.5),
    "rope of halves": partial(rope, adjacent=False),
    "rope of neighbours": partial(rope, adjacent=True),
    "attention": partial(attention, heads=2, key_heads=2, size=80),
    "attention in groups": partial(attention, heads=14, key_heads=2, size=48),
    "attention in a window": partial(
        attention, heads=3, key_heads=1, size=24, window=21, sinks=True
    ),
    **{f"route {s}": partial(route, scoring=s) for s in ("softmax", "sigmoid", "sqrt_softplus")},
    "route by table": partial(route, scoring="sigmoid", hashed=True),
    "experts F16": partial(experts, kind="F16", activation="gelu"),
    "experts Q4_K": partial(experts, kind="Q4_K"),
    "experts MXFP4": partial(experts, kind="MXFP4", joined=True, activation="swiglu_oai"),
    "convolve": convolve,
    "delta rule": partial(delta_rule, key_size=16, size=40),
}


def make_graph(case: str) -> tuple[Graph, RandomWeights]:
    """The case's result stands where a model's logits would."""
    weights = RandomWeights()
    return Graph([ops.outputs(CASES[case](weights))]), weights
