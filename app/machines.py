"""All the machines that `--device` names: this one, and any nodes of a cluster."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Self, TypeVar

from .cluster.remote import RemoteShard
from .core.devices import Device, Reading
from .core.errors import SettingError
from .core.experts import StoreStatistics
from .core.settings import Settings
from .core.state import Capacity
from .models.model import Model
from .shards import hardware
from .shards.experts.supply import Supply
from .shards.local import LocalShard
from .shards.machine import Machine
from .shards.worker import in_thread

if TYPE_CHECKING:
    from .cluster.node import Node

T = TypeVar("T")
AnyShard = LocalShard | RemoteShard

log = logging.getLogger("layershift")


class Machines:
    def __init__(self, devices: list[Device], own: Machine, nodes: Sequence[Node]) -> None:
        self.devices, self.own, self.nodes = devices, own, nodes
        self.shards: list[AnyShard] = []
        self._all: dict[str | None, Machine | Node] = {None: own, **{n.name: n for n in nodes}}

    @classmethod
    async def open(cls, settings: Settings, cleanup: AsyncExitStack) -> Self:
        devices = await in_thread(lambda: hardware.find_devices(settings.devices))
        own = Machine([device for device in devices if not device.node], settings)
        return cls(devices, own, await _open_nodes(devices, settings, cleanup))

    async def free_memory(self) -> dict[str, int]:
        free: dict[str, int] = {}
        for machine in self._all.values():
            free |= await machine.free_memory()
        return free

    async def start(self, model: Model, capacity: Capacity, cleanup: AsyncExitStack) -> None:
        await self.own.start(model, capacity, cleanup)
        for node in self.nodes:
            await node.start(model, capacity)
        self.shards = self._in_order(lambda machine: machine.shards)

    async def use(self, supply: Supply) -> None:
        for machine in self._all.values():
            await machine.use(supply)

    def readings(self) -> list[Reading]:
        return self._in_order(lambda machine: machine.readings)

    def store_statistics(self) -> StoreStatistics:
        each = (machine.store_statistics for machine in self._all.values())
        return StoreStatistics(*map(sum, zip(*each, strict=True)))

    def _in_order(self, of_devices: Callable[[Machine | Node], Sequence[T]]) -> list[T]:
        left = {name: iter(of_devices(machine)) for name, machine in self._all.items()}
        return [next(left[device.node]) for device in self.devices]


async def _open_nodes(
    devices: Sequence[Device], settings: Settings, cleanup: AsyncExitStack
) -> list[Node]:
    names = list(dict.fromkeys(device.node for device in devices if device.node))
    if not (address := settings.ray):
        if names:
            raise SettingError(
                f"--device names the node {names[0]}. Give its cluster's address with --ray."
            )
        return []
    if not find_spec("ray"):
        raise SettingError("--ray needs Ray. Install it with: pip install 'layershift[cluster]'")
    # Ray reads these as it is imported. Its signal handler would print a stack trace at SIGTERM.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1")
    await in_thread(lambda: import_module(".cluster.node", __package__))  # it takes a second
    from .cluster import joining
    from .cluster.node import Node

    await in_thread(lambda: joining.join(address))
    if not names:
        known = joining.describe(await in_thread(joining.members))
        log.warning("No node is used. Name one in --device, as NODE/cuda:0. There are %s.", known)
    nodes = []
    for name, members in (await in_thread(lambda: joining.find(names))).items():
        nodes.append(Node(name, [device for device in devices if device.node == name], settings))
        cleanup.push_async_callback(nodes[-1].close)
        await nodes[-1].open(members)
    return nodes
