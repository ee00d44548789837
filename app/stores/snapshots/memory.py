"""Snapshots in host memory."""

import threading
from collections import OrderedDict
from collections.abc import Mapping

from ...core.errors import SnapshotError
from ...core.protocols import Snapshot
from .format import as_bytes, check_range


class MemorySnapshotStore:
    """The host memory tier. It never copies or evicts: its owner spills what exceeds the budget."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._lock = threading.Lock()
        self._kept: OrderedDict[str, tuple[Snapshot, dict[str, memoryview]]] = OrderedDict()

    def snapshots(self) -> list[Snapshot]:
        with self._lock:
            return [snapshot for snapshot, _ in self._kept.values()]

    def is_reusable(self, snapshot: Snapshot) -> bool:
        return True

    def write(self, snapshot: Snapshot, sections: Mapping[str, memoryview]) -> None:
        views = as_bytes(snapshot, sections)
        with self._lock:
            self._kept[snapshot.key] = snapshot, views
            self._kept.move_to_end(snapshot.key)

    def read(self, snapshot: Snapshot, section: str, start: int, stop: int) -> memoryview:
        check_range(snapshot, section, start, stop)
        with self._lock:
            if snapshot.key not in self._kept:
                raise SnapshotError(f"Snapshot {snapshot.key} is no longer in memory.")
            self._kept.move_to_end(snapshot.key)
            return self._kept[snapshot.key][1][section][start:stop]

    def remove(self, snapshot: Snapshot) -> None:
        with self._lock:
            removed = self._kept.pop(snapshot.key, None)
        del removed  # outside the lock: freeing much memory takes a while
