"""KV offload: the tiers of the prefix cache in host memory and on disk."""

from __future__ import annotations

import asyncio
import heapq
import logging
import time
from collections.abc import Awaitable, Collection, Iterator, Mapping
from contextlib import suppress

from ...core.concurrency import Tasks, ThreadPool
from ...core.errors import ConflictError, NotFoundError, SnapshotError
from ...core.kv_spec import KVPool
from ...core.protocols import Snapshot, SnapshotStore
from ...core.sequence import CacheKey
from .prefix_cache import PrefixIndex, covers

log = logging.getLogger("layershift")

Sections = Mapping[str, memoryview]

# Running sequences may be waiting for the pages that this work frees, so it has its own threads.
IO_THREADS = ThreadPool("snapshots", 4)

_RESCAN_SECONDS = 1.0  # between looks at what other servers have put on the disk
_REJECTED_SECONDS = 60
_MAX_IN_MEMORY = 4096  # snapshots
_MAX_BACKLOG = 1 << 30  # bytes that may wait in memory for a slow disk


class TieredStore:
    """Snapshots in host memory, which spill to disk in the background, and one index of both.

    Everything that is evicted from the devices passes through `memory`, even if its budget is 0.
    """

    def __init__(
        self,
        pools: Collection[KVPool],
        memory: SnapshotStore,
        disk: SnapshotStore | None,
        disk_ready: asyncio.Future[None],
    ) -> None:
        """Until `disk_ready`, the disk can be listed and deleted from, but not written or read."""
        self.memory, self.disk, self._disk_ready = memory, disk, disk_ready
        self._pools = pools
        self._automatic: PrefixIndex[Snapshot] = PrefixIndex()
        self._pins: PrefixIndex[Snapshot] = PrefixIndex()  # or conversations would crowd them out
        self._tiers: dict[Snapshot, SnapshotStore | None] = {}  # None: still leaving the devices
        self._stale: set[Snapshot] = set()  # on disk but not reusable, and so in neither index
        self._arrivals: dict[Snapshot, asyncio.Task[None]] = {}
        self._touched: list[Snapshot] = []  # uses that the disk has not been told of
        self._rejected: dict[str, float] = {}  # by key: until when
        self._has_grown = asyncio.Event()
        self._disk_lock = asyncio.Lock()  # held to change the disk, or to list it
        self._tasks = Tasks()

    def near(self, key: CacheKey) -> Iterator[tuple[int, Snapshot]]:
        found = self._automatic.near(key), self._pins.near(key._replace(namespace=""))
        return heapq.merge(*found, key=lambda pair: -pair[0])

    def kept_in(self, tier: SnapshotStore | None) -> list[Snapshot]:
        return [snapshot for snapshot, own in self._tiers.items() if own and own is tier]

    def is_stale(self, snapshot: Snapshot) -> bool:
        """Whether it is on disk, but other weights, code or kernels computed it."""
        return snapshot in self._stale

    def touch(self, snapshot: Snapshot) -> None:
        """Count a snapshot as used. The disk is told before it next evicts anything."""
        if self._tiers.get(snapshot) is self.memory:
            _touch(self.memory, [snapshot])
        elif self.disk:
            self._touched.append(snapshot)

    def add(self, snapshot: Snapshot, sections: Awaitable[Sections]) -> None:
        """Index a snapshot now, and put it in memory once its sections have been read.

        A preempted sequence may look for it at once. Its load then waits for the sections.
        """
        self._tiers[snapshot] = None
        self._automatic.add(snapshot)
        self._arrivals[snapshot] = self._tasks.spawn(self._receive(snapshot, sections))

    async def wait_for_arrivals(self) -> None:
        await self._tasks.wait()

    async def read(
        self, snapshot: Snapshot, ranges: list[tuple[str, int, int]]
    ) -> list[memoryview]:
        """Read (section, start, stop) ranges from whichever tier has the snapshot now."""

        def read(tier: SnapshotStore) -> list[memoryview]:
            return [tier.read(snapshot, *wanted) for wanted in ranges]

        if arrival := self._arrivals.get(snapshot):
            await asyncio.wait([arrival])
        if self.disk and self._tiers.get(snapshot) is not self.memory:
            return await IO_THREADS.run(read, self.disk)
        return read(self.memory)

    def reject(self, snapshot: Snapshot) -> None:
        """Hide a snapshot that failed to load. Its file stays, as a device may be at fault."""
        self._rejected[snapshot.key] = time.monotonic() + _REJECTED_SECONDS
        self._drop(snapshot)

    def require_disk(self) -> SnapshotStore:
        if not self.disk:
            raise ConflictError(
                "Pinned snapshots live on disk. Start with --snapshot-disk above 0."
            )
        return self.disk

    async def wait_for_disk(self, seconds: float | None = None) -> bool:
        """Return whether the disk became ready within that time."""
        await asyncio.wait([self._disk_ready], timeout=seconds)
        return self._disk_ready.done()

    async def write_to_disk(
        self, snapshot: Snapshot, sections: Sections, replaces: Snapshot | None = None
    ) -> None:
        """Write a snapshot to disk, unless the one that it `replaces` was deleted meanwhile."""
        disk = self.require_disk()
        await self.wait_for_disk()
        async with self._disk_lock:
            if replaces and replaces not in self._tiers:
                return
            await self._report_touches(disk)
            await IO_THREADS.run(disk.write, snapshot, sections)
            for old in self._covered(snapshot, disk):
                await IO_THREADS.run(disk.remove, old)
            await self._rescan()

    async def demote(self, snapshot: Snapshot) -> None:
        """Move a snapshot from memory to disk, or drop it if the disk cannot take it."""
        if self.disk and snapshot in self._tiers:
            read, sizes = self.memory.read, snapshot.sections.items()
            try:
                sections = {name: read(snapshot, name, 0, size) for name, size in sizes}
                await self.write_to_disk(snapshot, sections, replaces=snapshot)
            except SnapshotError as error:
                log.warning("A snapshot of %d tokens is dropped. %s", snapshot.token_count, error)
        if self._tiers.get(snapshot) is self.memory:
            self._forget(snapshot)
        self.memory.remove(snapshot)

    async def delete_pin(self, name: str) -> None:
        async with self._disk_lock:
            listed = await IO_THREADS.run(self.disk.snapshots) if self.disk else ()
            if not (named := [snapshot for snapshot in listed if snapshot.name == name]):
                raise NotFoundError(f"No snapshot is named {name!r:.80}. List them for the names.")
            await IO_THREADS.run(self.require_disk().remove, *named)
            await self._rescan()

    async def delete_automatic(self) -> int:
        """Delete every snapshot but the pins, stale ones included, and return their number."""
        await self.wait_for_arrivals()
        async with self._disk_lock:
            in_memory = self.memory.snapshots()
            for snapshot in in_memory:
                self._drop(snapshot)
            if not self.disk:
                return len(in_memory)
            on_disk = [each for each in await IO_THREADS.run(self.disk.snapshots) if not each.name]
            for snapshot in on_disk:
                await IO_THREADS.run(self.disk.remove, snapshot)
            await self._rescan()
            return len(in_memory) + len(on_disk)

    async def refresh(self) -> None:
        """Bring the index up to date with the disk, which other servers may share."""
        async with self._disk_lock:
            await self._rescan()

    async def run(self) -> None:
        """Keep memory within its budget, and follow the disk. Runs until cancelled."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RESCAN_SECONDS):
                    await self._has_grown.wait()
            self._has_grown.clear()
            while self._excess() > 0 or len(self.memory.snapshots()) > _MAX_IN_MEMORY:
                await self.demote(self.memory.snapshots()[0])
            await self.refresh()

    async def close(self) -> None:
        await self._tasks.close()

    async def _receive(self, snapshot: Snapshot, sections: Awaitable[Sections]) -> None:
        try:
            self.memory.write(snapshot, await sections)
        except SnapshotError as error:
            log.warning("%s", error)
            return self._forget(snapshot)
        finally:
            del self._arrivals[snapshot]
        self._tiers[snapshot] = self.memory
        for old in self._covered(snapshot, self.memory):
            self._drop(old)
        while self._excess() > _MAX_BACKLOG + snapshot.nbytes:
            log.warning("The disk cannot keep up with snapshots, so one is dropped.")
            self._drop(self.memory.snapshots()[0])
        return self._has_grown.set()

    async def _rescan(self) -> None:
        if not self.disk:
            return
        await self._report_touches(self.disk)
        listed = await IO_THREADS.run(self.disk.snapshots)
        for gone in set(self.kept_in(self.disk)).difference(listed):
            self._forget(gone)
        now = time.monotonic()
        self._rejected = {key: until for key, until in self._rejected.items() if until > now}
        for snapshot in listed:
            if snapshot.key in self._rejected:
                continue
            if snapshot not in self._tiers:
                self._stale.add(snapshot)
            self._tiers[snapshot] = self.disk
            if snapshot in self._stale and self.disk.is_reusable(snapshot):
                self._stale.remove(snapshot)
                self._index_of(snapshot).add(snapshot)

    async def _report_touches(self, disk: SnapshotStore) -> None:
        touched, self._touched = self._touched, []
        if touched:
            await IO_THREADS.run(_touch, disk, touched)

    def _index_of(self, snapshot: Snapshot) -> PrefixIndex[Snapshot]:
        return self._pins if snapshot.name else self._automatic

    def _covered(self, new: Snapshot, tier: SnapshotStore) -> list[Snapshot]:
        """The automatic snapshots in a tier that `new` makes redundant."""
        near = (old for _, old in self._automatic.near(new.cache_key) if old.key != new.key)
        return [old for old in near if self._tiers[old] is tier and covers(self._pools, new, old)]

    def _forget(self, snapshot: Snapshot) -> None:
        if snapshot in self._stale:
            self._stale.remove(snapshot)
        elif snapshot in self._tiers:
            self._index_of(snapshot).remove(snapshot)
        self._tiers.pop(snapshot, None)

    def _drop(self, snapshot: Snapshot) -> None:
        self.memory.remove(snapshot)
        self._forget(snapshot)

    def _excess(self) -> int:
        return sum(snapshot.nbytes for snapshot in self.memory.snapshots()) - self.memory.budget


def _touch(store: SnapshotStore, snapshots: list[Snapshot]) -> None:
    """Read no bytes of each snapshot, which is how a store learns of a use."""
    for snapshot in snapshots:
        with suppress(SnapshotError):
            store.read(snapshot, next(iter(snapshot.sections), ""), 0, 0)
