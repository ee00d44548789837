"""The operations of compressed attention and hyper-connections."""

from __future__ import annotations

from ..core.state import Pool, Rows
from ..core.weights import Weight
from .ops import vector
from .values import Value, record, require


def append(x: Value, pool: Pool, exact: bool = False) -> Value:
    """Declare a history, and add x to it at each token that ends a stride."""
    return record("append", 0, x=x, rows=Rows(x.width, pool, exact))


def compress(values_and_gates: Value, bias: Weight, size: int) -> Value:
    """A gated mean of each group of tokens, at its last token, and zeros at the others.

    `bias` has a row for each member of a group. Values of twice `size` mean that the group before
    takes part too.
    """
    ratio, width = bias.rows, values_and_gates.width // 2
    require(width in (size, 2 * size), f"cannot compress {width} values to {size}")
    history = append(values_and_gates, Pool(window=ratio * width // size), exact=True)
    members = vector(bias, ratio * width)
    return record(
        "compress", size, history=history, bias=members, ratio=ratio, overlap=width > size
    )


def select(q: Value, weights: Value, history: Value, count: int) -> Value:
    """The numbers of the `count` rows that best match q's weighted heads.

    They come in ascending order, padded with -1. Of rows that match alike, the earliest win.
    """
    size = history.op.arguments["x"].width
    require(q.width == weights.width * size, f"the indexer's heads do not have {size} values")
    return record("select", count, q=q, weights=weights, history=history, count=count)


def sparse_attention(
    q: Value, recent: Value, distant: Value | None, chosen: Value | None, sinks: Weight
) -> Value:
    """Attention over a window and the `chosen` (or all) `distant` rows. Keys are values too."""
    size = recent.op.arguments["x"].width
    require(q.width % size == 0, f"{q.width} query values are no whole number of heads of {size}")
    require(not distant or distant.op.arguments["x"].width == size, "its keys differ in size")
    require(distant or not chosen, "a layer has an indexer, but no compressed rows")
    per_head = vector(sinks, q.width // size)
    return record(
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
    return record(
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
    return record(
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
