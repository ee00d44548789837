"""Holding a lane's kernels against the reference, through nothing but what a shard asks of it."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from logging.handlers import BufferingHandler

import numpy as np

from ..core.devices import Device, Reading
from ..core.errors import EngineError
from ..core.settings import Settings
from ..core.tensor_types import FLOAT_TYPES
from ..kernels import ops
from ..kernels.dequantize import Floats
from ..kernels.graph import Graph, parameters_of
from ..kernels.parameters import Stack, weights_of
from ..kernels.trials.cases import CASES
from ..kernels.trials.steps import in_order, make_steps, relative_errors
from ..kernels.trials.weights import RandomWeights
from . import hardware
from .cpu_lane import CpuLane
from .lane import Lane
from .monitor import Monitor
from .worker import in_thread

# A prompt's chunk, a decoding step and a small batch: back ends have other kernels for each.
_LENGTHS, _CHUNKS = (83, 17, 42), (40, 1, 1, 1, 3, 37)

# The largest relative error of a row. Rounding stays well below; a wrong kernel is near 1.
_TOLERANCE = {"cpu": 1e-3, "cuda": 1e-2}  # a GPU multiplies in 16 bits
_QUANTIZED_TOLERANCE = 3e-2  # activations may be rounded to 8 bits
_QUANTIZED_EXPERTS_TOLERANCE = 1e-1  # twice over, with a product between


@dataclass(frozen=True)
class Trial:
    case: str
    tolerance: float
    error: float = math.nan
    failure: str | None = None  # what it raised
    gaps: tuple[str, ...] = ()  # what ran in torch, for want of a tuned kernel

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        if self.failure or not math.isfinite(self.error):
            return f"{self.case}: {self.failure or 'its results are not all numbers'}"
        return f"{self.case}: off by {self.error:.1e}, where {self.tolerance:.0e} is allowed"


@dataclass(frozen=True)
class Survey:
    lanes: list[Lane]  # started
    readings: list[Reading]
    nvml: str
    links: dict[tuple[str, str], str]  # how bytes travel from one GPU to another
    warnings: list[str]  # why slower kernels are in use, for one


@asynccontextmanager
async def survey(devices: Sequence[Device]) -> AsyncIterator[Survey]:
    """The devices, set up as a server would, and their readings from before that."""
    monitor = Monitor(devices)
    try:
        await monitor.start()
    finally:
        await monitor.close()
    lanes: list[Lane] = []
    try:
        with _collect_warnings() as records:
            try:
                links = await in_thread(lambda: hardware.peer_links(devices))
                lanes += await in_thread(lambda: hardware.make_lanes(devices, Settings()))
                for lane in lanes:
                    await lane.start()
            except (RuntimeError, MemoryError) as error:  # a card that is full, or not ours to use
                raise EngineError(
                    f"Cannot start {', '.join(map(str, devices))}: {_first_line(error)}. "
                    "Try each alone with --device."
                ) from error
            warnings = list(dict.fromkeys(record.getMessage() for record in records))
        yield Survey(lanes, monitor.readings, monitor.nvml, links, warnings)
    finally:
        await asyncio.gather(*(lane.close() for lane in lanes), return_exceptions=True)


async def try_kernels(lane: Lane, cases: Iterable[str] = CASES) -> AsyncGenerator[Trial, None]:
    """Run each case on a started lane, and on the reference."""
    reference = CpuLane(Device("cpu"), threads=1, library=None)
    try:
        await reference.start()
        for case in cases:
            yield await _try(case, lane, reference)
    finally:
        await reference.close()


async def _try(case: str, lane: Lane, reference: Lane) -> Trial:
    weights = RandomWeights()
    result = CASES[case](weights)
    # The head is a layer of its own, which never runs: it would hand back tokens, not rows.
    graph = Graph([result, ops.outputs(result)])
    tolerance = _tolerance(graph, lane.device)
    gaps = tuple(sorted({op.name for op in graph.ops if not lane.covers(op)}))
    expected = await _run(reference, graph, weights)
    try:
        error = float(relative_errors(await _run(lane, graph, weights), expected).max())
    except Exception as failure:
        return Trial(case, tolerance, failure=_first_line(failure), gaps=gaps)
    return Trial(case, tolerance, error, gaps=gaps)


async def _run(lane: Lane, graph: Graph, weights: RandomWeights) -> Floats:
    steps, capacity = make_steps(graph, _LENGTHS, _CHUNKS, Settings.cache_type)
    (bundle,) = graph.bundles.values()
    loaded = await lane.load(bundle, weights)
    states = {
        state: await lane.allocate(capacity.units(state), state.unit_bytes(capacity.cache_type))
        for state in graph.states
    }
    recording = await lane.record(graph.stage(range(1)), capacity, loaded, states)
    results = []
    for step in steps:
        carry = await lane.run(recording, step, None)
        results.append(carry if isinstance(carry, np.ndarray) else await in_thread(carry.to_host()))
    spare = [recording, loaded, *states.values()]
    del recording, loaded, states  # the lane must get the last references
    await lane.free(spare)
    return in_order(steps, results)


def _tolerance(graph: Graph, device: Device) -> float:
    quantized = [
        parameter
        for op in graph.ops
        if op.name in ("matmul", "experts")
        for parameter in parameters_of(op)
        if any(weight.type not in FLOAT_TYPES for weight in weights_of(parameter))
    ]
    if any(isinstance(parameter, Stack) for parameter in quantized):
        return _QUANTIZED_EXPERTS_TOLERANCE
    return _QUANTIZED_TOLERANCE if quantized else _TOLERANCE[device.kind]


def _first_line(error: Exception) -> str:
    """torch follows a CUDA error with a paragraph of advice."""
    return f"{type(error).__name__}: {error}".splitlines()[0]


@contextmanager
def _collect_warnings() -> Iterator[list[logging.LogRecord]]:
    handler = BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    hardware.log.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        hardware.log.removeHandler(handler)
