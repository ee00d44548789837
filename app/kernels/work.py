"""How much reading and multiplying some operations take."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from ..core.speed import Work
from ..core.state import Slot
from .parameters import Matrix, Stack
from .values import Op, Value

_FLOAT_COST = 3  # a product of floats, in products of quantized weights


def work_of(ops: Iterable[Op]) -> Work:
    sums: dict[str, float] = Counter()  # type: ignore[assignment]
    window = 0.0
    for op in ops:
        sums["ops"] += 1
        for leaf in op.leaves:
            if isinstance(leaf, Matrix) and op.name != "embed":
                sums["output_bytes" if op.per_output else "step_bytes"] += leaf.nbytes
                sums["output_products" if op.per_output else "token_products"] += leaf.weight.size
            elif isinstance(leaf, Stack):
                used = op.arguments["routing"].width // 2
                sums["expert_bytes"] += leaf.nbytes
                sums["expert_share"] = used / leaf.count
                sums["token_products"] += used * sum(weight.size for weight in leaf.expert(0))
            elif isinstance(leaf, Slot) and not leaf.is_log:
                sums["slot_bytes"] += 2 * 4 * leaf.size  # read and written
                sums["token_products"] += 3 * _FLOAT_COST * leaf.size
            elif isinstance(leaf, Value) and not leaf.width:  # a history
                rows = leaf.op.arguments["rows"]
                sums["history_bytes"] += 2 * rows.width / rows.pool.stride
                sums["history_products"] += 2 * _FLOAT_COST * op.width / rows.pool.stride
                window = max(window, rows.pool.window or float("inf"))
    return Work(**sums, window=window)
