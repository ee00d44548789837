"""The tiers off the devices: snapshots in host memory, which spill to disk in the background."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from ..core.errors import ConflictError, NotFoundError, SnapshotError
from ..core.snapshot import Snapshot, SnapshotStore
from ..core.state import Pool
from .prefixes import Index, covers

log = logging.getLogger("layershift")

Sections = Mapping[str, memoryview]

_LOOK_SECONDS = 1.0  # between looks at what another server has put on the disk
_REJECTED_SECONDS = 60
_MOST_IN_MEMORY = 4096
_MOST_BACKLOG = 1 << 30  # bytes that may wait for a slow disk
_IO = ThreadPoolExecutor(4, "snapshots")

T = TypeVar("T")


def in_io_thread(work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
    """Run blocking work for a snapshot. It never queues behind a request's work, since running
    streams may be waiting for the pages that it frees."""
    return asyncio.get_running_loop().run_in_executor(_IO, work, *arguments)


class Shelves:
    def __init__(
        self,
        pools: Collection[Pool],
        memory: SnapshotStore,
        disk: SnapshotStore | None,
        disk_ready: asyncio.Future[None],
    ) -> None:
        """Whatever is bound for the disk passes through `memory`, even if its budget is 0. Until
        `disk_ready`, the disk's snapshots can be listed and deleted, but not written or reused."""
        self.memory, self.disk, self._disk_ready = memory, disk, disk_ready
        self.index: Index[Snapshot] = Index()
        self.pins: Index[Snapshot] = Index()  # apart, or the conversations on top would hide them
        self.homes: dict[Snapshot, SnapshotStore | None] = {}  # None: still leaving the devices
        self.stale: set[Snapshot] = set()  # on disk but not reusable, and so in neither index
        self._pools = pools
        self._touched: list[Snapshot] = []
        self._rejected: dict[str, float] = {}  # until when
        self._crowded = asyncio.Event()
        self._turn = asyncio.Lock()  # to change the disk, or take stock of it

    def kept_in(self, store: SnapshotStore | None) -> list[Snapshot]:
        return [snapshot for snapshot, home in self.homes.items() if home and home is store]

    def expect(self, snapshot: Snapshot) -> None:
        self.homes[snapshot] = None
        self.index.add(snapshot)

    def put(self, snapshot: Snapshot, sections: Sections) -> None:
        """Store a snapshot that `expect` registered."""
        self.memory.write(snapshot, sections)
        self.homes[snapshot] = self.memory
        for old in self._covered(snapshot, self.memory):
            self._drop(old)
        while self._excess() > _MOST_BACKLOG + snapshot.nbytes:
            log.warning("The disk cannot keep up with snapshots, so one is dropped.")
            self._drop(self.memory.snapshots()[0])
        self._crowded.set()

    def forget(self, snapshot: Snapshot) -> None:
        if snapshot in self.stale:
            self.stale.remove(snapshot)
        elif snapshot in self.homes:
            self._index_of(snapshot).remove(snapshot)
        self.homes.pop(snapshot, None)

    def touch(self, snapshot: Snapshot) -> None:
        """Count it as used. The disk hears of that before it next makes room."""
        if self.homes.get(snapshot) is self.memory:
            _touch(self.memory, [snapshot])
        elif self.disk:
            self._touched.append(snapshot)

    def reject(self, snapshot: Snapshot) -> None:
        """One that could not be restored rests for a while: the fault may be a device's."""
        self._rejected[snapshot.key] = time.monotonic() + _REJECTED_SECONDS
        self._drop(snapshot)

    async def read(
        self, snapshot: Snapshot, ranges: list[tuple[str, int, int]]
    ) -> list[memoryview]:
        """It may go from memory to the disk between two calls."""

        def read(home: SnapshotStore) -> list[memoryview]:
            return [home.read(snapshot, *wanted) for wanted in ranges]

        if self.disk and self.homes.get(snapshot) is not self.memory:
            return await in_io_thread(read, self.disk)
        return read(self.memory)

    def needs_disk(self) -> SnapshotStore:
        if not self.disk:
            raise ConflictError(
                "Pinned snapshots live on disk. Start with --snapshot-disk above 0."
            )
        return self.disk

    async def wait_for_disk(self, seconds: float | None = None) -> bool:
        """Whether the disk became ready within that time."""
        await asyncio.wait([self._disk_ready], timeout=seconds)
        return self._disk_ready.done()

    async def save(
        self, snapshot: Snapshot, sections: Sections, replaces: Snapshot | None = None
    ) -> None:
        """Write it straight to the disk, unless the one that it `replaces` has gone meanwhile."""
        disk = self.needs_disk()
        await self.wait_for_disk()
        async with self._turn:
            if replaces and replaces not in self.homes:
                return
            await self._pass_on_touches(disk)
            await in_io_thread(disk.write, snapshot, sections)
            for old in self._covered(snapshot, disk):
                await in_io_thread(disk.remove, old)
            await self._take_stock()

    async def unpin(self, name: str) -> None:
        async with self._turn:
            listed = await in_io_thread(self.disk.snapshots) if self.disk else ()
            if not (named := [snapshot for snapshot in listed if snapshot.name == name]):
                raise NotFoundError(f"No snapshot is named {name!r:.80}. List them for the names.")
            await in_io_thread(self.needs_disk().remove, *named)
            await self._take_stock()

    async def delete_automatic(self) -> int:
        """Remove all but the pins, and count them. Those that cannot be reused go too."""
        async with self._turn:
            in_memory = self.memory.snapshots()
            for snapshot in in_memory:
                self._drop(snapshot)
            if not self.disk:
                return len(in_memory)
            on_disk = [each for each in await in_io_thread(self.disk.snapshots) if not each.name]
            for snapshot in on_disk:
                await in_io_thread(self.disk.remove, snapshot)
            await self._take_stock()
            return len(in_memory) + len(on_disk)

    async def refresh(self) -> None:
        async with self._turn:
            await self._take_stock()

    async def watch(self) -> None:
        """Runs until cancelled."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    await self._crowded.wait()
            self._crowded.clear()
            while self._excess() > 0 or len(self.memory.snapshots()) > _MOST_IN_MEMORY:
                await self.demote(self.memory.snapshots()[0])
            await self.refresh()

    async def demote(self, snapshot: Snapshot) -> None:
        """From memory to the disk, or away if it cannot go there."""
        if self.disk and snapshot in self.homes:
            read, sizes = self.memory.read, snapshot.sections.items()
            try:
                sections = {name: read(snapshot, name, 0, size) for name, size in sizes}
                await self.save(snapshot, sections, replaces=snapshot)
            except SnapshotError as error:
                log.warning("A snapshot of %d tokens is dropped. %s", snapshot.token_count, error)
        if self.homes.get(snapshot) is self.memory:
            self.forget(snapshot)
        self.memory.remove(snapshot)

    async def _take_stock(self) -> None:
        if not self.disk:
            return
        await self._pass_on_touches(self.disk)
        listed = await in_io_thread(self.disk.snapshots)
        for gone in set(self.kept_in(self.disk)).difference(listed):
            self.forget(gone)
        self._rejected = {
            k: until for k, until in self._rejected.items() if until > time.monotonic()
        }
        for snapshot in listed:
            if snapshot.key in self._rejected:
                continue
            if snapshot not in self.homes:
                self.stale.add(snapshot)
            self.homes[snapshot] = self.disk
            if snapshot in self.stale and self.disk.is_reusable(snapshot):
                self.stale.remove(snapshot)
                self._index_of(snapshot).add(snapshot)

    def _index_of(self, snapshot: Snapshot) -> Index[Snapshot]:
        return self.pins if snapshot.name else self.index

    async def _pass_on_touches(self, disk: SnapshotStore) -> None:
        touched, self._touched = self._touched, []
        if touched:
            await in_io_thread(_touch, disk, touched)

    def _covered(self, new: Snapshot, home: SnapshotStore) -> list[Snapshot]:
        near = (old for _, old in self.index.near(new.tokens, new.scope) if old.key != new.key)
        return [old for old in near if self.homes[old] is home and covers(self._pools, new, old)]

    def _drop(self, snapshot: Snapshot) -> None:
        self.memory.remove(snapshot)
        self.forget(snapshot)

    def _excess(self) -> int:
        return sum(snapshot.nbytes for snapshot in self.memory.snapshots()) - self.memory.budget


def _touch(store: SnapshotStore, snapshots: list[Snapshot]) -> None:
    for snapshot in snapshots:
        with suppress(SnapshotError):
            store.read(snapshot, next(iter(snapshot.sections), ""), 0, 0)
