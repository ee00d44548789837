"""Snapshots in a folder, which other models and servers may share."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from ...core.errors import SnapshotError
from ...core.protocols import Origin, Snapshot
from ...model_io.atomic import is_disk_full, sync_folder
from .folder import Catalog, SnapshotFolder, file_name
from .format import DamagedError, as_bytes, check_range, encode, read_range


class DiskSnapshotStore:
    """The disk tier. It lists only the snapshots with its `binding`, a hex digest of the model and
    the KV's shape, and writes or reuses none before `identify` is called."""

    def __init__(self, folder: Path, budget: int, binding: str) -> None:
        self.budget = budget
        self._origin: Origin | None = None
        self._binding = binding
        self._folder = SnapshotFolder(folder)
        self._catalog = Catalog(self._folder, binding)

    def identify(self, origin: Origin) -> None:
        """Set what computes this server's KV. It is known late, since hashing a model is slow."""
        self._origin = origin

    def snapshots(self) -> list[Snapshot]:
        entries = self._catalog.refresh().values()
        found = [entry.index.snapshot for entry in entries if entry.index and entry.usable]
        # A crash while a pin was being replaced leaves two of one name.
        pins = sorted((snapshot for snapshot in found if snapshot.name is not None), key=_age_key)
        newest = {pin.name: pin for pin in pins}
        return [snapshot for snapshot in found if newest.get(snapshot.name, snapshot) is snapshot]

    def is_reusable(self, snapshot: Snapshot) -> bool:
        entry = self._catalog.entries.get(file_name(self._binding, snapshot))
        if not (self._origin and entry and entry.index):
            return False
        if entry.index.origin:
            return entry.index.origin == self._origin.digest
        return snapshot.created > self._origin.format_1_since

    def write(self, snapshot: Snapshot, sections: Mapping[str, memoryview]) -> None:
        if not self._origin:
            raise SnapshotError("The model could not be hashed. Restart to save snapshots.")
        name, views = file_name(self._binding, snapshot), as_bytes(snapshot, sections)
        index = encode(self._binding, self._origin.digest, snapshot, views)
        parts = [memoryview(index), *views.values()]
        try:
            replaced, nbytes = self._pins_named_like(snapshot), sum(map(len, parts))
            with self._folder.writing(name, nbytes, self.budget, {name, *replaced}) as file:
                self._catalog.expect(name, snapshot)
                file.writelines(parts)
                # Of several pins with one name the newest counts, so none may be newer than this.
                self._unlink(n for n, old in replaced.items() if _age_key(old) > _age_key(snapshot))
            self._folder.touch(name)
            pins = self._pins_named_like(snapshot)
            self._unlink(sorted(pins, key=lambda each: _age_key(pins[each]))[:-1])
        except FileNotFoundError as error:
            if snapshot.name is not None:  # an unpinned one was evicted by another writer
                raise self._failure("write a snapshot to", error) from error
        except OSError as error:
            raise self._failure("write a snapshot to", error) from error

    def read(self, snapshot: Snapshot, section: str, start: int, stop: int) -> memoryview:
        name = file_name(self._binding, snapshot)
        path = self._folder.path / name
        gone = f"The snapshot {path} is gone: this server or another has replaced or evicted it."
        entry = self._catalog.entries.get(name) or self._catalog.refresh().get(name)
        if not (entry and entry.index and entry.usable):
            unusable = f"The snapshot {path} is unusable. An earlier warning says why."
            raise SnapshotError(unusable if entry and path.exists() else gone)
        check_range(entry.index.snapshot, section, start, stop)
        self._folder.touch(name)  # first, so that nobody evicts it between two reads
        try:
            with path.open("rb", buffering=0) as file:
                return read_range(file.fileno(), entry.index, section, start, stop)
        except DamagedError as error:
            entry.usable = False
            remedy = self._catalog.discard(name)
            raise SnapshotError(f"The snapshot {path} is damaged: {error}. {remedy}") from None
        except FileNotFoundError:
            raise SnapshotError(gone) from None
        except OSError as error:
            entry.usable, entry.retry = False, True
            raise self._failure("read a snapshot in", error) from error

    def remove(self, snapshot: Snapshot) -> None:
        pins = self._pins_named_like(snapshot)  # an older pin would reappear in its place
        older = [name for name, other in pins.items() if _age_key(other) < _age_key(snapshot)]
        try:
            self._unlink([*older, file_name(self._binding, snapshot)])
            if snapshot.name is not None:
                sync_folder(self._folder.path)
        except OSError as error:
            raise self._failure("remove a snapshot from", error) from error

    def _pins_named_like(self, snapshot: Snapshot) -> dict[str, Snapshot]:
        """The pins with this one's name, by file, including those with damaged sections."""
        if snapshot.name is None:
            return {}
        return {
            name: entry.index.snapshot
            for name, entry in self._catalog.refresh(force=True).items()
            if entry.index and entry.index.snapshot.name == snapshot.name
        }

    def _unlink(self, names: Iterable[str]) -> None:
        for name in names:
            (self._folder.path / name).unlink(missing_ok=True)

    def _failure(self, action: str, error: OSError) -> SnapshotError:
        problem = (
            "the disk is full. Free space, lower --snapshot-disk"
            if is_disk_full(error)
            else f"{error.strerror or error}. Check that folder"
        )
        return SnapshotError(
            f"Cannot {action} {self._folder.path}: {problem}, or use another --cache-dir."
        )


def _age_key(snapshot: Snapshot) -> tuple[float, str]:
    """A sort key that puts older snapshots first, in the same order on every server."""
    return snapshot.created, snapshot.key
