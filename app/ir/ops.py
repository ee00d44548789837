"""The operations that models are written in.

Each checks its shapes and records itself. The function of the same name in `reference/` defines
what it computes.

The operations of compressed attention and hyper-connections.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from ..core.kv_spec import KVPool, PagedKV, RecurrentState
from ..core.weights import MATRIX_TYPES, Weight
from .values import Matrix, Stack, Value, Vector, require, trace_op, weights_of

Activation = Literal["silu", "gelu", "sigmoid", "softplus", "swiglu_oai"]
Scoring = Literal["softmax", "sigmoid", "sqrt_softplus"]


class Rope(NamedTuple):
    """How to turn each head of `size` values."""

    angles: Value
    size: int
    adjacent: bool = False  # a pair is two neighbours, not one value from each half
    offset: int = 0  # the first value that turns


def vector(weight: Weight | None, size: int) -> Vector | None:
    if weight is None:
        return None
    require(weight.size == size, f"{weight.name} has {weight.size} values, not {size}")
    return Vector(weight)


def _require_matrix_type(*weights: Weight) -> None:
    for weight in weights:
        require(weight.type in MATRIX_TYPES, f"the matrix {weight.name} is of type {weight.type}")


def embed(table: Weight) -> Value:
    """Each token's row of a table."""
    _require_matrix_type(table)
    rows = trace_op("embed", table.columns, table=Matrix(table))
    return rows * table.scale if table.scale else rows


def outputs(x: Value) -> Value:
    """Only the tokens whose logits are wanted."""
    return trace_op("outputs", x.width, x=x)


def columns(x: Value, start: int, size: int, period: int) -> Value:
    """`size` columns from `start`, out of every `period`."""
    require(x.width % period == 0, f"{x.width} values are no whole number of heads")
    return trace_op("columns", x.width // period * size, x=x, start=start, size=size, period=period)


def concat(first: Value, *others: Value) -> Value:
    for other in others:
        first = trace_op("concat", first.width + other.width, left=first, right=other)
    return first


def softcap(x: Value, cap: float) -> Value:
    return trace_op("softcap", x.width, x=x, cap=cap) if cap else x


def norm(x: Value, weight: Weight | None, eps: float, size: int | None = None) -> Value:
    """RMS norm of each `size` columns; by default, of all."""
    size = size or x.width
    require(x.width % size == 0, f"{x.width} values are no whole number of heads of {size}")
    return trace_op("norm", x.width, x=x, weight=vector(weight, size), size=size, eps=eps)


def gate(gate: Value, x: Value, activation: Activation, limit: float = math.inf) -> Value:
    """activation(gate) * x, both cut at `limit` first. A narrower gate has a value per head."""
    require(x.width % gate.width == 0, f"{gate.width} gates do not suit {x.width} values")
    return trace_op("gate", x.width, gate=gate, x=x, activation=activation, limit=limit)


def matmul(x: Value, *weights: Weight, biases: Sequence[Weight | None] = ()) -> Value:
    """x times each matrix, side by side."""
    _require_matrix_type(*weights)
    for weight in weights:
        wrong = f"{weight.name} has rows of {weight.columns} values, not {x.width}"
        require(weight.columns == x.width, wrong)
    pairs = zip(biases or [None] * len(weights), weights, strict=True)
    return trace_op(
        "matmul",
        sum(weight.rows for weight in weights),
        x=x,
        weights=tuple(map(Matrix, weights)),
        scales=tuple(vector(weight.scale, 1) for weight in weights),
        biases=tuple(vector(bias, weight.rows) for bias, weight in pairs),
        factor=1.0,
        residual=None,
    )


def angles(
    frequencies: Sequence[float],
    divisors: Weight | None = None,
    magnitude: float = 1.0,
    shift: int = 0,
) -> Value:
    """The cosines, then the sines, of each token's position (plus `shift`) times each frequency."""
    return trace_op(
        "angles",
        2 * len(frequencies),
        frequencies=Vector(tuple(frequencies)),
        divisors=vector(divisors, len(frequencies)),
        magnitude=magnitude,
        shift=shift,
    )


def _rotation(x: Value, rope: Rope, norm: Weight | None, eps: float) -> dict[str, Any]:
    fits = x.width % rope.size == 0 and 0 <= rope.offset <= rope.size - rope.angles.width
    require(fits, f"rope of {rope.angles.width} in heads of {rope.size} misfits {x.width} values")
    return rope._asdict() | {"norm": vector(norm, rope.size), "eps": eps}


def rope(x: Value, rope: Rope, norm: Weight | None = None, eps: float = 0.0) -> Value:
    """Turn each head, after an RMS norm if there is a weight for one."""
    return trace_op("rope", x.width, x=x, **_rotation(x, rope, norm, eps))


def store(
    k: Value, v: Value, rope: Rope, window: int | None, norm: Weight | None = None, eps: float = 0.0
) -> Value:
    """Declare a KV history, and add these keys (turned as by `rope`) and values to it."""
    require(k.width == v.width, f"keys have {k.width} values, but values have {v.width}")
    rows = PagedKV(2 * k.width, KVPool(window=window), head_size=rope.size)
    return trace_op("store", 0, k=k, v=v, rows=rows, **_rotation(k, rope, norm, eps))


def attention(
    q: Value, history: Value, factor: float, sinks: Weight | None = None, ahead: int = 0
) -> Value:
    """Attention over what `store` returned, in this layer or an earlier one. It is causal, but for
    the next `ahead` tokens of the same step."""
    size, keys = history.op.arguments["size"], history.op.arguments["k"].width
    require(q.width % keys == 0, f"{q.width} query values do not suit {keys} key values")
    per_head = vector(sinks, q.width // size)
    return trace_op(
        "attention",
        q.width,
        q=q,
        history=history,
        size=size,
        factor=factor,
        sinks=per_head,
        ahead=ahead,
    )


def route(
    logits: Value,
    used: int,
    scoring: Scoring = "softmax",
    *,
    normalize: bool = True,
    factor: float = 1.0,
    bias: Weight | None = None,  # added for the choice, not for the weights
    scales: Weight | None = None,  # a factor for each expert
    table: Weight | None = None,  # [token id, used]: makes the choice instead
) -> Value:
    """The numbers of each token's `used` experts, then their weights."""
    require(0 < used <= logits.width, f"cannot use {used} of {logits.width} experts")
    require(not table or table.columns == used, f"the routing table does not name {used} experts")
    return trace_op(
        "route",
        2 * used,
        logits=logits,
        used=used,
        scoring=scoring,
        normalize=normalize,
        factor=factor,
        bias=vector(bias, logits.width),
        scales=vector(scales, logits.width),
        table=Vector(table) if table else None,
    )


def experts(
    x: Value,
    routing: Value,
    stack: Stack,
    activation: Activation,
    limit: float = math.inf,
    biases: Sequence[Weight | None] = (None, None, None),
) -> Value:
    """The weighted sum of the chosen experts, each a gated feed-forward network."""
    count, hidden = routing.op.arguments["logits"].width, stack.down.columns
    wide = (count, hidden * (2 if stack.gate == stack.up else 1), x.width)
    for weight, shape in (
        (stack.gate, wide),
        (stack.up, wide),
        (stack.down, (count, x.width, hidden)),
    ):
        require(weight.shape == shape, f"{weight.name} has the shape {weight.shape}, not {shape}")
        _require_matrix_type(weight)
    rows = hidden, hidden, x.width
    return trace_op(
        "experts",
        x.width,
        x=x,
        routing=routing,
        stack=stack,
        activation=activation,
        limit=limit,
        scales=tuple(vector(weight.scale, count) for weight in weights_of(stack)),
        biases=tuple(vector(bias, count * n) for bias, n in zip(biases, rows, strict=True)),
    )


def convolve(x: Value, weight: Weight) -> Value:
    """A causal convolution of each column by its row of `weight`, then SiLU."""
    require(weight.columns > 1, f"{weight.name} looks at no earlier token")
    taps, slot = (
        vector(weight, x.width * weight.columns),
        RecurrentState(x.width * (weight.columns - 1)),
    )
    return trace_op("convolve", x.width, x=x, weight=taps, slot=slot)


def delta_rule(
    qkv: Value, beta: Value, alpha: Value, rate: Weight, bias: Weight, key_heads: int, key_size: int
) -> Value:
    """Gated DeltaNet. Value head j uses key head j % key_heads; `beta` has a value for each."""
    heads, width = beta.width, qkv.width - 2 * key_heads * key_size
    fits = width > 0 and width % heads == 0 and heads % key_heads == 0 and alpha.width == heads
    require(fits, f"{qkv.width} values do not make {key_heads} key and {heads} value heads")
    return trace_op(
        "delta_rule",
        width,
        qkv=qkv,
        beta=beta,
        alpha=alpha,
        rate=vector(rate, heads),
        bias=vector(bias, heads),
        key_heads=key_heads,
        key_size=key_size,
        slot=RecurrentState(key_size * width),
    )


def keep(x: Value, tokens: int) -> tuple[Value, Value]:
    """One operation that logs x for a sequence's latest tokens, and one that reads it back."""
    log = RecurrentState(tokens * x.width, is_log=True)
    return trace_op("keep", 0, x=x, log=log), trace_op("recall", x.width, log=log, width=x.width)


def custom(function: Callable[..., Any], width: int, /, **arguments: Any) -> Value:
    """A model's own operation: `function(batch, **arguments)` in torch, as in `reference/`."""
    given = {k: Vector(v) if isinstance(v, Weight) else v for k, v in arguments.items()}
    return trace_op(function.__name__, width, function, **given)


def append(x: Value, pool: KVPool, exact: bool = False) -> Value:
    """Declare a history, and add x to it at each token that ends a stride."""
    return trace_op("append", 0, x=x, rows=PagedKV(x.width, pool, exact))


def compress(values_and_gates: Value, bias: Weight, size: int) -> Value:
    """A gated mean of each group of tokens, at its last token, and zeros at the others.

    `bias` has a row for each member of a group. Values of twice `size` mean that the group before
    takes part too.
    """
    ratio, width = bias.rows, values_and_gates.width // 2
    require(width in (size, 2 * size), f"cannot compress {width} values to {size}")
    history = append(values_and_gates, KVPool(window=ratio * width // size), exact=True)
    members = vector(bias, ratio * width)
    return trace_op(
        "compress", size, history=history, bias=members, ratio=ratio, overlap=width > size
    )


def select(q: Value, weights: Value, history: Value, count: int) -> Value:
    """The numbers of the `count` rows that best match q's weighted heads.

    They come in ascending order, padded with -1. Of rows that match alike, the earliest win.
    """
    size = history.op.arguments["x"].width
    require(q.width == weights.width * size, f"the indexer's heads do not have {size} values")
    return trace_op("select", count, q=q, weights=weights, history=history, count=count)


def sparse_attention(
    q: Value, recent: Value, distant: Value | None, chosen: Value | None, sinks: Weight
) -> Value:
    """Attention over a window and the `chosen` (or all) `distant` rows. Keys are values too."""
    size = recent.op.arguments["x"].width
    require(q.width % size == 0, f"{q.width} query values are no whole number of heads of {size}")
    require(not distant or distant.op.arguments["x"].width == size, "its keys differ in size")
    require(distant or not chosen, "a layer has an indexer, but no compressed rows")
    per_head = vector(sinks, q.width // size)
    return trace_op(
        "sparse_attention",
        q.width,
        q=q,
        recent=recent,
        distant=distant,
        chosen=chosen,
        sinks=per_head,
    )


def collapse(streams: Value, logits: Value, scale: Weight, base: Weight, eps: float) -> Value:
    """A weighted sum of the streams. `logits` has a value for each."""
    require(base.size >= logits.width, f"{base.name} is too short")
    return trace_op(
        "collapse",
        streams.width // logits.width,
        streams=streams,
        logits=logits,
        scale=vector(scale, scale.size),
        base=vector(base, base.size),
        eps=eps,
    )


def expand(
    streams: Value, x: Value, logits: Value, scale: Weight, base: Weight, eps: float, rounds: int
) -> Value:
    """The streams, mixed with each other, each plus its share of x."""
    count = streams.width // x.width
    require(
        logits.width == count * (count + 1), f"{logits.width} weights cannot mix {count} streams"
    )
    return trace_op(
        "expand",
        streams.width,
        streams=streams,
        x=x,
        logits=logits,
        scale=vector(scale, 3),
        base=vector(base, count + logits.width),
        eps=eps,
        rounds=rounds,
    )
