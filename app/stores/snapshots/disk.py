"""Snapshots in a folder, which other models and servers may share."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from ...core.errors import SnapshotError
from ...core.snapshot import Snapshot
from ...files.atomic import drafting, is_disk_full, sync_folder
from .catalog import Catalog
from .folder import Folder, file_name
from .format import DamagedError, encode, read_range
from .sections import as_bytes, check_range


class DiskStore:
    """`binding` is a hex digest of all that a snapshot depends on: only those alike are listed."""

    def __init__(self, folder: Path, budget: int, binding: str) -> None:
        self.budget = budget
        self._binding = binding
        self._folder = Folder(folder)
        self._catalog = Catalog(self._folder, binding)

    def snapshots(self) -> list[Snapshot]:
        entries = self._catalog.refresh().values()
        found = [entry.index.snapshot for entry in entries if entry.index and entry.usable]
        # A crash while a pin was being replaced leaves two of one name.
        pins = sorted((snapshot for snapshot in found if snapshot.name is not None), key=_birth)
        newest = {pin.name: pin for pin in pins}
        return [snapshot for snapshot in found if newest.get(snapshot.name, snapshot) is snapshot]

    def write(self, snapshot: Snapshot, sections: Mapping[str, memoryview]) -> None:
        name, views = file_name(self._binding, snapshot), as_bytes(snapshot, sections)
        parts = [memoryview(encode(self._binding, snapshot, views)), *views.values()]
        try:
            with self._folder.writing():
                older = self._namesakes(snapshot).keys() - {name}
                self._folder.make_room(name, sum(map(len, parts)), self.budget, {name, *older})
                self._catalog.expect(name, snapshot)
                path = self._folder.path / name
                with drafting(path, mode=0o600) as draft, draft.open("r+b") as file:
                    file.writelines(parts)
                self._folder.touch(name)
                self._unlink(older)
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
        namesakes = self._namesakes(snapshot)  # an older one would come to light in its place
        older = [name for name, other in namesakes.items() if _birth(other) < _birth(snapshot)]
        try:
            self._unlink([*older, file_name(self._binding, snapshot)])
            if snapshot.name is not None:
                sync_folder(self._folder.path)
        except OSError as error:
            raise self._failure("remove a snapshot from", error) from error

    def _namesakes(self, snapshot: Snapshot) -> dict[str, Snapshot]:
        """The pins of its name, by file; also those whose sections proved damaged."""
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


def _birth(snapshot: Snapshot) -> tuple[float, str]:
    """Older ones sort first, alike on every server."""
    return snapshot.created, snapshot.key
