"""The devices that this process drives, and the shards on them."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress

from ..core.devices import Device, Reading
from ..core.errors import LayershiftError
from ..core.experts import StoreStatistics
from ..core.settings import Settings
from ..core.state import Capacity
from ..models.model import Model
from . import hardware
from .experts.supply import Supply
from .local import LocalShard
from .monitor import Monitor
from .worker import in_thread


class Machine:
    def __init__(self, devices: Sequence[Device], settings: Settings) -> None:
        self.devices, self._settings = devices, settings
        self.shards: list[LocalShard] = []
        self._monitor = Monitor(devices)
        self._supply: Supply | None = None

    @property
    def readings(self) -> Sequence[Reading]:
        return self._monitor.readings

    @property
    def store_statistics(self) -> StoreStatistics:
        store = self._supply and self._supply.store
        return store.statistics() if store else StoreStatistics(0, 0)

    async def free_memory(self) -> dict[str, int]:
        """By `Device.memory`. The host's is always among them."""
        host = Device("cpu", node=self.devices[0].node if self.devices else None)
        return await in_thread(lambda: hardware.free_memory([*self.devices, host]))

    async def start(self, model: Model, capacity: Capacity, cleanup: AsyncExitStack) -> None:
        cleanup.push_async_callback(self._monitor.close)
        for lane in hardware.make_lanes(self.devices, self._settings):
            self.shards.append(LocalShard(lane, model, capacity))
            cleanup.push_async_callback(self.shards[-1].close)
        await asyncio.gather(self._monitor.start(), self._start_lanes())

    async def use(self, supply: Supply) -> None:
        """Before any layer is loaded."""
        self._supply = supply
        for shard in self.shards:
            shard.lane.supply = supply

    async def count_heat(self) -> None:
        for shard in self.shards:
            with suppress(LayershiftError, MemoryError):  # steps report a card's troubles
                await shard.lane.count_heat()

    async def _start_lanes(self) -> None:
        for shard in self.shards:
            await shard.lane.start()
