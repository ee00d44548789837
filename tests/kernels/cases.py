"""Each operation on ragged shapes, and steps to run it on. Every back end is held against these."""

import math
from functools import partial

import numpy as np

from layershift.core.request import Sampling
from layershift.core.state import PAGE_ROWS, Capacity, Rows
from layershift.core.step import Pick, Span, Step
from layershift.kernels import ops
from layershift.kernels.graph import Graph
from layershift.kernels.parameters import Stack
from tests.kernels.weights import FLOAT_TYPES, TUNED_TYPES, RandomWeights, block_columns

VOCABULARY = 37


def rows(w, width):
    return ops.embed(w.floats(VOCABULARY, width))


def embed(w, kind):
    return ops.embed(w.of_type(kind, VOCABULARY, 3 * block_columns(kind)))


def matmul(w, kind):
    width = 45 if kind in FLOAT_TYPES else 3 * block_columns(kind)
    weights = w.of_type(kind, 37, width), w.of_type(kind, 16, width), w.floats(5, width, spread=0.1)
    product = ops.matmul(rows(w, width + 3)[3:], *weights, biases=(w.floats(37), None, w.floats(5)))
    return rows(w, 58) + product * 0.7


def rowwise(w):
    x = rows(w, 45) * w.floats(45) + rows(w, 45) * 0.3 + rows(w, 45) * w.floats(1)
    normed = ops.norm(x, w.floats(45), 1e-5), ops.norm(x, None, 1e-5, 9)
    return ops.concat(*normed, ops.softcap(x, 1.5), ops.columns(x, 2, 3, 9))


def gate(w, activation, gates=45, limit=math.inf):
    return ops.gate(rows(w, gates) * 4, rows(w, 45), activation, limit)


def make_rope(w, size, turned, adjacent=False):
    frequencies = [100 ** (-i / turned) for i in range(0, turned, 2)]
    angles = ops.angles(frequencies, w.floats(turned // 2, mean=2, spread=0.1), 1.1, shift=-1)
    return ops.Rope(angles, size, adjacent, offset=(size - turned) * adjacent)


def rope(w, adjacent):
    return ops.rope(rows(w, 72), make_rope(w, 24, 12, adjacent), w.floats(24), 1e-5)


def attention(w, heads, key_heads, size, window=None, sinks=False):
    k, v, turning = rows(w, key_heads * size), rows(w, key_heads * size), make_rope(w, size, size)
    history = ops.store(k, v, turning, window, w.floats(size) if sinks else None, 1e-5)
    per_head = w.floats(heads) if sinks else None
    return ops.attention(rows(w, heads * size), history, size**-0.5, per_head)


def route(w, scoring, hashed=False):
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


def experts(w, kind, joined=False, activation="silu"):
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


def convolve(w):
    return ops.convolve(rows(w, 77), w.floats(77, 4))


def delta_rule(w, key_size, size):
    qkv, rate = rows(w, 4 * key_size + 6 * size), w.floats(6, mean=-0.5, spread=0.1)
    return ops.delta_rule(qkv, rows(w, 6), rows(w, 6), rate, w.floats(6), 2, key_size)


CASES = {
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


def make_graph(case):
    """The case's result stands where a model's logits would."""
    weights = RandomWeights()
    return Graph([ops.outputs(CASES[case](weights))]), weights


def make_steps(graph, lengths, chunks, cache_type="f32"):
    """Sequences of these lengths, fed in turn in chunks of these sizes, on scattered pages."""
    random = np.random.default_rng(1)
    pools = tuple({state.pool for state in graph.states if isinstance(state, Rows)})
    each = -(-max(lengths) // PAGE_ROWS)
    pages = (1 + random.permutation(each * len(lengths))).reshape(len(lengths), each).tolist()
    tokens = [random.integers(VOCABULARY, size=length).tolist() for length in lengths]
    steps, start = [], 0
    while start < max(lengths):
        end = start + chunks[len(steps) % len(chunks)]
        parts = {number: ids[start:end] for number, ids in enumerate(tokens) if ids[start:]}
        spans = (
            Span(n, n, start, ids, (pages[n],) * len(pools), (Pick(Sampling()),) * len(ids))
            for n, ids in parts.items()
        )
        steps.append(Step(tuple(spans)))
        start = end
    most, count = max(step.token_count for step in steps), 1 + each * len(lengths)
    sizes = len(lengths), sum(lengths), max(lengths), most, most
    return steps, Capacity(pools, (count,) * len(pools), *sizes, cache_type)


def in_order(steps, results):
    """Every step's result rows, sorted by sequence and position."""
    places = [(s.sequence, p) for step in steps for s in step.spans for p in range(s.start, s.end)]
    return np.concatenate(results)[sorted(range(len(places)), key=places.__getitem__)]


def relative_errors(got, expected):
    return np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
