"""The server's side of a node: starting its shards, hearing from it, losing and finding it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

from ..core.devices import Device, Reading
from ..core.errors import LayershiftError, SettingError, ShardLostError
from ..core.experts import StoreStatistics
from ..core.settings import Settings
from ..core.state import Capacity
from ..core.tasks import Tasks
from ..models.model import Model
from ..shards.experts.supply import Supply
from ..shards.worker import in_thread
from . import joining
from .connection import DIED, Connection
from .copies import Original
from .courier import Courier
from .host import Report, Started, code_digest
from .link import LARGE, LinkMeter
from .remote import RemoteShard

log = logging.getLogger("layershift")

_REPORT_SECONDS, _SEEK_SECONDS, _RETRY_SECONDS, _CLOSE_SECONDS = 0.5, 0.5, 10, 2
_UNUSED = "The node is no longer in use."
_PINGS = (2 * LARGE,) * 3 + (0,) * 16


class Node:
    """To the engine, what a `Machine` is in its own process."""

    connection: Connection
    started: Started
    courier: Courier

    def __init__(self, name: str, devices: Sequence[Device], settings: Settings) -> None:
        self.name, self.devices, self._settings = name, devices, settings
        self.shards: list[RemoteShard] = []
        self.link = LinkMeter()
        self.store_statistics = StoreStatistics(0, 0)
        self._readings: Sequence[Reading] = ()
        self._is_wanted = False
        self._refusal: str | None = None  # why it could not be taken back
        self._attempts, self._listeners = Tasks(), Tasks()

    @property
    def problem(self) -> str | None:
        return self.connection.problem and (self._refusal or self.connection.problem)

    @property
    def readings(self) -> Sequence[Reading]:
        return [Reading(known.name) for known in self._readings] if self.problem else self._readings

    async def open(self, members: Sequence[joining.Member]) -> None:
        """With the first that answers, since the others are dead."""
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

    async def start(self, model: Model, capacity: Capacity) -> None:
        files = [file for file in (model.file, model.dflash) if file]
        originals = await in_thread(lambda: list(map(Original.of, files)))
        self._model = model
        self._start_arguments = originals, model.guesses, model.overrides, capacity
        self._adopt(self.connection, await self._start_shards(self.connection))
        for index in range(len(self.devices)):
            self.shards.append(RemoteShard(self, index, model.graph, capacity))

    async def use(self, supply: Supply) -> None:
        self._supply = supply
        if supply.slots and supply.name != "disk":
            log.warning("The node %s reads experts from disk, not from %s.", self.name, supply.name)
        await self.connection.call("use", supply.slots, supply.usage.heat)

    def seek(self) -> None:
        self._is_wanted = bool(self.problem)

    async def watch(self) -> None:
        """Runs until cancelled."""
        while True:
            while not self.problem:  # noqa: ASYNC110
                await asyncio.sleep(_SEEK_SECONDS)
            log.warning("%s", self.problem)
            await self._find_again()

    async def close(self) -> None:
        await self._attempts.close()
        await self._listeners.close()
        if hasattr(self, "connection"):
            with suppress(TimeoutError):
                await asyncio.wait_for(self.connection.end(_UNUSED), _CLOSE_SECONDS)

    async def _connect(self, member: joining.Member) -> Connection:
        name, patience = self.name, self._settings.resize_timeout
        connection = await in_thread(lambda: Connection(name, member.id, self.link))
        try:
            async with asyncio.timeout(patience):
                if await connection.call("hello") != await in_thread(code_digest):
                    raise SettingError(
                        f"The node {name} has another version of layershift. Install this one."
                    )
                own = Settings(threads=self._settings.threads, kernels=self._settings.kernels)
                await connection.call("open", self.devices, own)
        except BaseException as error:
            connection.end(_UNUSED)
            if isinstance(error, TimeoutError):
                remedy = "See that no firewall stands between the machines."
                message = f"The node {name} has not answered for {patience:g} s. {remedy}"
                raise ShardLostError(message) from None
            raise
        self._listeners.spawn(self._listen(connection))
        return connection

    async def _start_shards(self, connection: Connection) -> Started:
        started: Started = await connection.call("start", *self._start_arguments)
        if 0 in started.wanted_parts:
            log.info("The node %s is sent its layers, as it has no copy of the model.", self.name)
        else:
            log.info("The node %s reads its own copy of the model.", self.name)
        for nbytes in _PINGS:
            await connection.call("ping", bytes(nbytes))
        self._take_in(await connection.call("report"))
        return started

    async def _listen(self, connection: Connection) -> None:
        """Silence is counted in rounds, so that a pause of the server's own is none."""

        async def ask() -> None:
            with suppress(LayershiftError):
                self._take_in(await connection.call("report"))

        patience, silence, asking = self._settings.node_timeout, 0.0, None
        while not connection.problem:
            if not asking or asking.done():
                asking = self._listeners.spawn(ask())
            answers = connection.answers
            await asyncio.sleep(_REPORT_SECONDS)
            silence = 0 if connection.answers > answers else silence + _REPORT_SECONDS
            if silence >= patience:
                connection.end(f"The node {self.name} has not answered for {patience:g} s.")

    async def _find_again(self) -> None:
        attempts: dict[str, asyncio.Task[None]] = {}
        while self.problem:
            await asyncio.sleep(_SEEK_SECONDS)
            try:
                members = await in_thread(joining.members) if self._is_wanted else []
            except LayershiftError as error:
                self._refuse(error)
                continue
            for member in members:
                is_tried = member.id in attempts and not attempts[member.id].done()
                if member.answers_to(self.name) and not is_tried:
                    attempts[member.id] = self._attempts.spawn(self._take_back(member))
        await self._attempts.close()

    async def _take_back(self, member: joining.Member) -> None:
        connection = None
        try:
            connection = await self._connect(member)
            started = await self._start_shards(connection)
            await connection.call("use", self._supply.slots, self._supply.usage.heat)
            if self._is_wanted:
                return self._adopt(connection, started)
        except (LayershiftError, MemoryError) as error:
            self._refuse(error)
        finally:
            if connection and connection is not self.connection:
                connection.end(_UNUSED)
        return await asyncio.sleep(_RETRY_SECONDS)

    def _refuse(self, error: Exception) -> None:
        """Ray lists a dead node for a while, so one more death is no news."""
        if self.problem and str(error) not in (self.problem, DIED.format(self.name)):
            self._refusal = str(error)
            log.warning("%s", error)

    def _adopt(self, connection: Connection, started: Started) -> None:
        self.connection, self.started, self._is_wanted = connection, started, False
        self._refusal = None
        self.courier = Courier(self._model, connection, started.wanted_parts)

    def _take_in(self, report: Report) -> None:
        self._readings = report.readings
        for warning in report.warnings:
            log.warning("On the node %s: %s", self.name, warning)
        for layer, counts in report.experts.items():
            self._supply.usage.add(layer, counts)
        reads, nbytes = self.store_statistics
        self.store_statistics = StoreStatistics(
            reads + report.store.reads, nbytes + report.store.bytes_read
        )
