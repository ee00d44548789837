"""What a shared folder holds for one model, kept up to date cheaply."""

import logging
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

from ...core.snapshot import Snapshot
from .folder import AUTOMATIC, Folder, file_name, prefix_of
from .format import DamagedError, ForeignError, Index, read_index

log = logging.getLogger("layershift")

SETTLED_NS = 2_500_000_000  # some file systems stamp two changes within 2 s alike
_RESCAN_SECONDS = 3600  # even if nothing changes, since snapshots expire


@dataclass
class Entry:
    status: os.stat_result
    index: Index | None = None
    usable: bool = False
    retry: bool = False  # it could not be opened, which may pass


class Catalog:
    def __init__(self, folder: Folder, binding: str) -> None:
        self._folder, self._binding = folder, binding
        self._lock = threading.Lock()
        self._stamp: tuple[int, int, float] | None = None
        self._complaint: str | None = None
        self.entries: dict[str, Entry] = {}  # by file name; replaced whole, so it needs no lock
        self._written: WeakValueDictionary[str, Snapshot] = WeakValueDictionary()

    def refresh(self, force: bool = False) -> dict[str, Entry]:
        """The entries, least recently used first. One `stat` if nothing has changed."""
        with self._lock:
            try:
                status = self._folder.path.stat()
                stamp = status.st_ino, status.st_ctime_ns, time.time() // _RESCAN_SECONDS
                if force or stamp != self._stamp:
                    settled = abs(time.time_ns() - status.st_ctime_ns) > SETTLED_NS
                    self._scan()
                    self._stamp = stamp if settled else None
                self._complaint = None
            except OSError as error:
                self.entries, self._stamp = {}, None
                if not isinstance(error, FileNotFoundError) and self._complaint != error.strerror:
                    self._complaint = error.strerror
                    log.warning(
                        "Cannot list the snapshots in %s: %s. Check --cache-dir.",
                        self._folder.path,
                        error.strerror,
                    )
            return self.entries

    def expect(self, name: str, snapshot: Snapshot) -> None:
        """Its file is about to be written: list this very object, and forget any earlier file."""
        with self._lock:
            self._written[name], self._stamp = snapshot, None
            self.entries = {other: entry for other, entry in self.entries.items() if other != name}

    def discard(self, name: str) -> str:
        """Deal with a damaged file, and say what is left to do."""
        if name.endswith(AUTOMATIC):
            with suppress(OSError):
                (self._folder.path / name).unlink(missing_ok=True)
                return "It has been removed."
            return "Delete the file."
        return "Delete the file, and pin it again."

    def _scan(self) -> None:
        self._folder.tidy()
        files, entries = self._folder.files(prefix_of(self._binding)), {}
        for name, status in sorted(files.items(), key=lambda file: (file[1].st_mtime_ns, file[0])):
            known = self.entries.get(name)
            if known and not known.retry and _same_file(known.status, status):
                entries[name] = known
            else:
                entries[name] = self._open(name, status, quietly=bool(known and known.retry))
        self.entries = entries

    def _open(self, name: str, status: os.stat_result, quietly: bool) -> Entry:
        path, entry = self._folder.path / name, Entry(status)
        try:
            with path.open("rb", buffering=0) as file:
                index = read_index(file.fileno())
            snapshot = index.snapshot
            if index.binding != self._binding:
                raise ForeignError("it belongs to another model or cache type")
            if snapshot.key != path.stem[-16:] or file_name(self._binding, snapshot) != name:
                raise ForeignError("it has been renamed")
        except DamagedError as error:
            log.warning("Skipped the snapshot %s: %s. %s", path, error, self.discard(name))
        except ForeignError as error:
            log.warning("Skipped the snapshot %s: %s.", path, error)
        except OSError as error:
            entry.retry = True
            if not quietly and not isinstance(error, FileNotFoundError):  # evicted just now
                log.warning("Skipped the snapshot %s: %s.", path, error.strerror)
        else:
            entry.index = replace(index, snapshot=self._written.get(name, snapshot))
            entry.usable = True
        return entry


def _same_file(known: os.stat_result, found: os.stat_result) -> bool:
    return (known.st_ino, known.st_size) == (found.st_ino, found.st_size)
