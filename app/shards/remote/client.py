"""The server's side of a node: its connection, heartbeat and reconnection, and its shards."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Container, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...core.batch import Batch
from ...core.concurrency import Tasks, run_blocking
from ...core.config import Settings
from ...core.devices import Device, DeviceReading, DeviceSpeed, LinkCost
from ...core.errors import LayershiftError, SettingError, ShardLostError
from ...core.kv_spec import Capacity, KVPool, PageMoves
from ...core.protocols import StepTiming, Units
from ...core.request import Token
from ...core.weights import Weight
from ...ir.graph import Graph
from ...ir.values import weights_of
from ...models.loader import Model
from ..backend import StepMeter, on_host
from ..expert_source import ExpertSource
from . import discovery
from .rpc import DIED, LARGE, PIECE_BYTES, Connection, LinkMeter
from .weights import ModelFileInfo
from .worker import Report, ShardReport, Started, code_digest

log = logging.getLogger("layershift")

_REPORT_SECONDS, _POLL_SECONDS, _RETRY_SECONDS, _CLOSE_SECONDS = 0.5, 0.5, 10, 2
_UNUSED = "The node is no longer in use."
_SEND_BYTES = PIECE_BYTES - 1024  # so that a call fits one piece
_PINGS = (2 * LARGE,) * 3 + (0,) * 16  # payload sizes that measure bandwidth and latency


class Node:
    """A remote `LocalMachine`. It owns the connection to the node's worker, and restores it."""

    connection: Connection
    started: Started
    sender: _WeightSender

    def __init__(self, name: str, devices: Sequence[Device], settings: Settings) -> None:
        self.name, self.devices, self._settings = name, devices, settings
        self.link = LinkMeter()
        self._served: _Served | None = None
        self._readings: Sequence[DeviceReading] = ()
        self.shard_reports: Sequence[ShardReport] = ()
        self._wants_reconnect = False
        self._failure: str | None = None  # why the latest reconnection failed
        self._attempts, self._heartbeats = Tasks(), Tasks()

    @property
    def problem(self) -> str | None:
        return self.connection.problem and (self._failure or self.connection.problem)

    @property
    def readings(self) -> Sequence[DeviceReading]:
        known = self._readings
        return [DeviceReading(reading.name) for reading in known] if self.problem else known

    async def open(self, members: Sequence[discovery.Member]) -> None:
        """Connect to the first member that answers. Any others are dead runs of Ray."""
        failures = []
        attempts = [self._attempts.spawn(self._connect(member)) for member in members]
        for attempt in asyncio.as_completed(attempts):
            try:
                self.connection = await attempt
                return await self._attempts.close()
            except ShardLostError as error:
                failures.append(error)
        raise failures[0]

    async def free_memory(self) -> dict[str, int]:
        free: dict[str, int] = await self.connection.call("free_memory")
        return free

    async def create_shards(
        self, model: Model, capacity: Capacity, experts: ExpertSource, cleanup: AsyncExitStack
    ) -> list[RemoteShard]:
        """Start the node's shards, and keep them reachable. A node serves one model."""
        described = await run_blocking(lambda: list(map(ModelFileInfo.of, model.files)))
        self._served = served = _Served(model, described, capacity, experts)
        if experts.slots and experts.name != "disk":
            log.warning(
                "The node %s reads experts from disk, not from %s.", self.name, experts.name
            )
        self._adopt(self.connection, await self._start_shards(self.connection, served), served)
        (await cleanup.enter_async_context(Tasks())).spawn(self._watch(served))
        return [RemoteShard(self, i, model.graph, capacity) for i in range(len(self.devices))]

    def reconnect(self) -> None:
        self._wants_reconnect = bool(self.problem)

    async def _watch(self, served: _Served) -> None:
        """Reconnect whenever the node is lost. It runs until it is cancelled."""
        while True:
            while not self.problem:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
            log.warning("%s", self.problem)
            await self._rediscover(served)

    async def close(self) -> None:
        await self._attempts.close()
        await self._heartbeats.close()
        if hasattr(self, "connection"):
            with suppress(TimeoutError):
                await asyncio.wait_for(self.connection.end(_UNUSED), _CLOSE_SECONDS)

    async def _connect(self, member: discovery.Member) -> Connection:
        name, timeout = self.name, self._settings.resize_timeout
        connection = await run_blocking(lambda: Connection(name, member.id, self.link))
        try:
            async with asyncio.timeout(timeout):
                if await connection.call("hello") != await run_blocking(code_digest):
                    raise SettingError(
                        f"The node {name} has another version of layershift. Install this one."
                    )
                own = Settings(threads=self._settings.threads, kernels=self._settings.kernels)
                self.devices = await connection.call("open", self.devices, own)
        except BaseException as error:
            connection.end(_UNUSED)
            if isinstance(error, TimeoutError):
                remedy = "See that no firewall stands between the machines."
                message = f"The node {name} has not answered for {timeout:g} s. {remedy}"
                raise ShardLostError(message) from None
            raise
        self._heartbeats.spawn(self._heartbeat(connection))
        return connection

    async def _start_shards(self, connection: Connection, served: _Served) -> Started:
        model, files, capacity, experts = served
        traced = files, model.draft_tokens, bool(model.graph.side_ops), model.overrides
        started: Started = await connection.call(
            "start", *traced, capacity, experts.slots, experts.usage.heat
        )
        if 0 in started.wanted_parts:
            log.info("The node %s is sent its layers, as it has no copy of the model.", self.name)
        else:
            log.info("The node %s reads its own copy of the model.", self.name)
        for nbytes in _PINGS:
            await connection.call("ping", bytes(nbytes))
        self._apply_report(await connection.call("report"))
        return started

    async def _heartbeat(self, connection: Connection) -> None:
        """Poll for reports. Silence counts in rounds, so a pause of the server's is no timeout."""

        async def ask() -> None:
            with suppress(LayershiftError):
                self._apply_report(await connection.call("report"))

        timeout, silence, asking = self._settings.node_timeout, 0.0, None
        while not connection.problem:
            if not asking or asking.done():
                asking = self._heartbeats.spawn(ask())
            answers = connection.answers
            await asyncio.sleep(_REPORT_SECONDS)
            silence = 0 if connection.answers > answers else silence + _REPORT_SECONDS
            if silence >= timeout:
                connection.end(f"The node {self.name} has not answered for {timeout:g} s.")

    async def _rediscover(self, served: _Served) -> None:
        attempts: dict[str, asyncio.Task[None]] = {}
        while self.problem:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                members = await run_blocking(discovery.members) if self._wants_reconnect else []
            except LayershiftError as error:
                self._record_failure(error)
                continue
            for member in members:
                is_tried = member.id in attempts and not attempts[member.id].done()
                if member.answers_to(self.name) and not is_tried:
                    attempts[member.id] = self._attempts.spawn(self._try_reconnect(member, served))
        await self._attempts.close()

    async def _try_reconnect(self, member: discovery.Member, served: _Served) -> None:
        connection = None
        try:
            connection = await self._connect(member)
            started = await self._start_shards(connection, served)
            if self._wants_reconnect:
                return self._adopt(connection, started, served)
        except (LayershiftError, MemoryError) as error:
            self._record_failure(error)
        finally:
            if connection and connection is not self.connection:
                connection.end(_UNUSED)
        return await asyncio.sleep(_RETRY_SECONDS)

    def _record_failure(self, error: Exception) -> None:
        """Record why a reconnection failed. Ray lists a dead node for a while, so skip deaths."""
        if self.problem and str(error) not in (self.problem, DIED.format(self.name)):
            self._failure = str(error)
            log.warning("%s", error)

    def _adopt(self, connection: Connection, started: Started, served: _Served) -> None:
        self.connection, self.started, self._wants_reconnect = connection, started, False
        self._failure = None
        self.sender = _WeightSender(served.model, connection, started.wanted_parts)

    def _apply_report(self, report: Report) -> None:
        self._readings, self.shard_reports = report.readings, report.shards or self.shard_reports
        for warning in report.warnings:
            log.warning("On the node %s: %s", self.name, warning)
        if self._served:
            self._served.experts.usage.add_remote(report.experts, report.store)


class RemoteShard:
    """Implements `Shard` by calls to a node. Batches are sent, and end, in order."""

    def __init__(self, node: Node, index: int, graph: Graph, capacity: Capacity) -> None:
        """`index` is its position among the node's shards."""
        self.device, self.meter = node.devices[index], StepMeter()
        self._node, self._index, self._hidden_bytes = node, index, graph.hidden_bytes
        self._unit_bytes = [state.unit_bytes(capacity.cache_type) for state in graph.states]
        self._sending = asyncio.Lock()  # first come, first served
        self._tasks = Tasks()
        self._latest: asyncio.Task[Any] | None = None

    @property
    def kernels(self) -> str:
        return self._node.started.kernels[self._index]

    @property
    def fallbacks(self) -> set[str]:
        return self._node.shard_reports[self._index].fallbacks

    @property
    def progress(self) -> int:
        return self._node.shard_reports[self._index].progress

    @property
    def link(self) -> LinkCost:
        return self._node.link.read()

    @property
    def problem(self) -> str | None:
        return self._node.problem

    def reconnect(self) -> None:
        self._node.reconnect()

    async def receive(self, layer: int) -> None:
        await self._node.sender.send(layer)

    async def load(self, layer: int) -> None:
        await self._call("change", "load", layer)

    async def prepare(self, layers: range) -> None:
        await self._call("change", "prepare", layers)

    async def retain(self, layers: range) -> None:
        with suppress(ShardLostError):  # a lost shard holds nothing
            await self._call("change", "retain", layers)

    async def set_expert_slots(self, slots: Mapping[int, int]) -> None:
        await self._call("change", "set_expert_slots", dict(slots))

    def execute(self, layers: range, batch: Batch, hidden: Any) -> Awaitable[Any]:
        if not batch.keeps_tokens:
            self._latest = self._tasks.spawn(self._run(layers, batch, hidden, self._latest))
            return self._latest
        # The shard has every layer, and its worker passes the tokens on from batch to batch.
        self._latest = self._tasks.spawn(self._run(layers, batch, None, self._latest))
        sent = asyncio.get_running_loop().create_future()
        sent.set_result(_RemoteTokens(self._latest))
        return sent

    async def read_state(self, wanted: Sequence[Units]) -> Sequence[memoryview]:
        nbytes = sum(self._unit_bytes[state] * len(units) for state, units in wanted)
        return [part.data for part in await self._call("read_state", wanted, answer_bytes=nbytes)]

    async def write_state(self, wanted: Sequence[Units], data: Sequence[memoryview]) -> None:
        await self._call("write_state", wanted, [np.frombuffer(part, np.uint8) for part in data])

    async def copy_pages(self, moves: PageMoves) -> None:
        await self._call("change", "copy_pages", moves)

    async def resize_kv(self, capacity: Capacity, used: Mapping[KVPool, int]) -> None:
        await self._call("change", "resize_kv", capacity, used)

    async def measure(self, max_bytes: int) -> DeviceSpeed:
        speed: DeviceSpeed = await self._call("change", "measure", max_bytes)
        return speed

    def take_timings(self) -> Sequence[StepTiming]:
        return self.meter.take()

    async def _run(
        self, layers: range, batch: Batch, hidden: Any, previous: asyncio.Task[Any] | None
    ) -> Any:
        nbytes = batch.token_count * self._hidden_bytes[layers.stop]
        try:
            async with self._sending:
                hidden = await on_host(hidden)
                answer = self._call(
                    "execute", layers, batch, hidden, answer_bytes=nbytes, in_order=True
                )
            result, timings = await answer
        finally:
            if previous and not previous.done():  # responses may arrive out of order
                await asyncio.wait([previous])
        if self.problem:  # the response to an earlier batch may be missing
            raise ShardLostError(self.problem)
        for timing in timings:
            self.meter.add_timing(timing)
        return result

    def _call(self, name: str, *arguments: object, **options: Any) -> Awaitable[Any]:
        return self._node.connection.call(name, self._index, *arguments, **options)


class _RemoteTokens(NamedTuple):
    """The `DeviceTokens` of a GPU on a node."""

    answer: Awaitable[list[Token]]

    async def read(self) -> list[Token]:
        return await self.answer


class _WeightSender:
    """Sends a node the weights of which it has no copy, a layer at a time."""

    def __init__(self, model: Model, connection: Connection, wanted_parts: Container[int]) -> None:
        self._model, self._connection, self._wanted_parts = model, connection, wanted_parts
        self._sent: set[Weight] = set()  # the node keeps them, so a layer returns to it for free
        self._sending = asyncio.Lock()

    async def send(self, layer: int) -> None:
        bundles = (bundle for users, bundle in self._model.graph.bundles.items() if layer in users)
        async with self._sending:
            for weight in (w for bundle in bundles for p in bundle for w in weights_of(p)):
                if weight.part in self._wanted_parts and weight not in self._sent:
                    await self._send(weight)
                    self._sent.add(weight)

    async def _send(self, weight: Weight) -> None:
        for start in range(0, weight.nbytes, _SEND_BYTES):
            data = bytearray(min(_SEND_BYTES, weight.nbytes - start))
            piece = replace(weight, offset=weight.offset + start, nbytes=len(data))
            await run_blocking(self._model.read_into, piece, memoryview(data))
            await self._connection.call("receive", piece.part, piece.offset, data)


class _Served(NamedTuple):
    """The model that a node serves. A node that comes back is started with it again."""

    model: Model
    files: list[ModelFileInfo]
    capacity: Capacity
    experts: ExpertSource
