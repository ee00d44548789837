"""Multi-token prediction (MTP): wires an architecture's head into its model's graph.

At position p, a head reads token p and the state of position p - 1, and predicts token p + 1. Its
KV at p therefore depends on no later token, so prefixes share it as they share the model's.

States travel through a paged cache of their own. The model's steps write theirs to it, and fill
the head's KV. A draft pass writes the head's state there for the next pass. The step that verifies
a draft overwrites all that the draft wrote, so nothing needs a rollback.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..core.kv_spec import SLOTS, KVPool, PagedKV, RecurrentState
from ..ir import ops
from ..ir.graph import states_of, toposort
from ..ir.passes import Rewriter, narrow_matmuls
from ..ir.values import Op, Value, find, require
from .base import Architecture


class TracedHead(NamedTuple):
    """A head's operations, as `Graph` takes them."""

    outputs: list[Value]  # the writes that each step of the model makes for the head
    draft: list[Value]  # one draft pass: the write of its state, then its logits


def trace_head(
    model: Architecture[Any], head: Architecture[Any], hidden_states: Sequence[object], owner: str
) -> TracedHead:
    """Trace `head.mtp` after the model's last layer. Snapshots name its caches after `owner`."""
    known: dict[Op, int] = {}
    toposort((value.op for value in find(Value, hidden_states)), known)
    state = model.mtp_state(hidden_states[-1])
    pool = _pool_for_states({spec.pool for op in known for spec in states_of(op)})
    # A state that no norm has bounded may exceed the range of float16.
    cache = ops.append(state, pool, exact=state.op.name != "norm")
    cache = cache.with_arguments(rows=replace(cache.op.arguments["rows"], owner=owner))
    toposort([cache.op], known)

    next_state, logits = head.mtp(ops.previous(cache), hidden_states[-1])
    require(logits.op.per_output and not next_state.op.per_output, "it misplaces ops.outputs")
    results = [ops.overwrite(cache, next_state, shift=head.mtp_advance - 1), logits]
    own = toposort([next_state.op, logits.op], dict(known))
    specs = [spec for op in own for spec in states_of(op)]
    require(not any(isinstance(spec, RecurrentState) for spec in specs), "it has recurrent state")
    owned = {spec: replace(spec, owner=owner) for spec in specs if isinstance(spec, PagedKV)}

    def claim(op: Op) -> Op:
        rows = owned.get(op.arguments["rows"]) if states_of(op) else None
        return replace(op, arguments={**op.arguments, "rows": rows}) if rows else op

    # Each stage gets its own copy of the writes. The main stage runs only what they depend on,
    # which leaves out the queries.
    main, draft = Rewriter(lambda op: narrow_matmuls(claim(op)), known), Rewriter(claim, known)
    return TracedHead(
        [cache, *(Value(main.rewrite(op), 0, op.width) for op in own if states_of(op))],
        [replace(value, op=draft.rewrite(value.op)) for value in results],
    )


def _pool_for_states(pools: Collection[KVPool]) -> KVPool:
    """The smallest pool that has the previous state wherever the model can resume a sequence."""
    if windows := [pool.window for pool in pools if (pool.window or 0) > 1 and pool.stride == 1]:
        return KVPool(window=min(filter(None, windows)))
    return KVPool(window=2) if SLOTS in pools else KVPool()
