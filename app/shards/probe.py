"""Measures a backend's speed on dummy weights, so that placement needs only a model's header."""

from __future__ import annotations

import time
from dataclasses import dataclass

from ..core.batch import Batch, SamplingMetadata, ScheduledChunk
from ..core.devices import DeviceSpeed
from ..core.kv_spec import Capacity
from ..core.request import Sampling
from ..core.weights import TENSOR_TYPES, Weight
from ..ir import ops
from ..ir.graph import Graph, work_of
from ..ir.values import Value
from .backend import Backend

# Larger than the caches in front of each kind of memory.
_MAX_BYTES = {"cpu": 48 << 20, "cuda": 192 << 20}
_MANY_TOKENS = {"cpu": 16, "cuda": 256}  # enough to be bound by compute, not by bandwidth
_SMALL_OPS = 32


async def measure(backend: Backend, type: str, max_bytes: int) -> DeviceSpeed:
    """Time a matmul of the model's main tensor type. The probe queues with any other batches."""
    kind = backend.device.kind
    max_bytes, tokens = min(max_bytes, _MAX_BYTES[kind]), _MANY_TOKENS[kind]
    columns = 2048 if max_bytes > 8 << 20 else 256
    row_bytes = TENSOR_TYPES[type].bytes_of(columns)
    rows = max(1, max_bytes // row_bytes // 64) * 64
    tokens = min(tokens, row_bytes // 4)  # keeps the result smaller than the matrix
    x = ops.embed(Weight("input", "F32", (1, columns), 4 * columns))
    product = ops.matmul(x, Weight("matrix", type, (rows, columns), rows * row_bytes))
    small = x[:64]
    for _ in range(_SMALL_OPS):
        small = ops.norm(small, None, 1e-5)

    (overhead,) = await _time(backend, small, [1])
    one, many = await _time(backend, product[:64], [1, tokens])
    work, op_seconds = work_of([product.op]), overhead.seconds / _SMALL_OPS
    has_experts = backend.source and backend.source.stacks
    return DeviceSpeed(
        bytes_per_second=work.step_bytes / one.seconds,
        products_per_second=tokens * work.token_products / many.seconds,
        op_seconds=op_seconds,
        hop_seconds=overhead.waited,
        upload_bytes_per_second=await backend.measure_upload(max_bytes) if has_experts else 0,
    )


async def _time(backend: Backend, result: Value, token_counts: list[int]) -> list[_Timed]:
    """Time a graph at each token count. The best run counts, since noise can only slow one down."""
    graph, longest = Graph([ops.outputs(result)]), max(token_counts)
    capacity = Capacity((), (), 1, longest, longest, longest, 1, "f16")
    (bundle,), held = graph.bundles.values(), []
    try:
        held.append(await backend.load(bundle, _Zeros()))
        held.append(await backend.compile(graph.stage(range(1)), capacity, held[0], {}))
        timed, greedy = [], (SamplingMetadata(Sampling(temperature=0)),)
        for count in token_counts:
            chunk = ScheduledChunk(0, 0, 0, [0] * count, (), greedy)
            runs = []
            for _ in range(5 if count == 1 else 3):
                started = time.perf_counter()
                await backend.execute(held[1], Batch((chunk,), is_probe=True), None)
                timing = backend.meter.probed
                runs.append((timing.own_seconds, time.perf_counter() - started - timing.seconds))
            seconds, waits = zip(*runs, strict=True)
            timed.append(_Timed(max(1e-9, min(seconds)), max(0, min(waits))))
        return timed
    finally:
        await backend.free(held)


class _Zeros:
    def read_into(self, weight: Weight, out: memoryview) -> None:
        out.cast("B")[: weight.nbytes] = bytes(weight.nbytes)


@dataclass(frozen=True)
class _Timed:
    seconds: float  # on the device
    waited: float  # the host's overhead, on top of that
