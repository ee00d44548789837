"""The snapshot folder that models and servers share: its names, budget, expiry and listing."""

from __future__ import annotations

import fcntl
import logging
import os
import re
import secrets
import stat
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO
from weakref import WeakValueDictionary

from ...core.config import show_size
from ...core.errors import SnapshotError
from ...core.protocols import EXPIRY_DAYS, Snapshot
from ...model_io.atomic import ABANDONED_AFTER, TEMP_SUFFIX, replacing, sync_folder
from .format import DamagedError, IncompatibleError, SnapshotIndex, read_index

_PINNED, _AUTOMATIC = ".pinned", ".snapshot"
MAX_AUTOMATIC = 1024  # files; every start reads the header of each
SETTLED_NS = 2_500_000_000  # some file systems give two changes within 2 s the same time
_RESCAN_SECONDS = 3600  # even if nothing changes, since snapshots expire
_SECRET_BYTES = 32
_NAME = r"[0-9a-f]{16}-[0-9a-f]{16}\.(pinned|snapshot)"
_FILE, _TEMP_FILE = re.compile(_NAME), re.compile(_NAME + TEMP_SUFFIX)

log = logging.getLogger("layershift")


class SnapshotFolder:
    """Writes and evicts snapshot files. No server waits for another, which may be suspended.

    A writer sizes its temporary file before it makes room, so two writers cannot both miss each
    other. It locks only that file, so a temporary file without a lock is abandoned.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def files(self, prefix: str = "") -> dict[str, os.stat_result]:
        """List the finished snapshot files. Foreign files are neither counted nor deleted."""
        return self._statuses(_FILE, prefix)

    @contextmanager
    def writing(
        self, name: str, nbytes: int, budget: int, replaced: Collection[str]
    ) -> Iterator[BinaryIO]:
        """Make room for a file and yield it. It appears, whole, only if the block succeeds."""
        self._make_private()
        self.clean_up()
        with ExitStack() as until_renamed, replacing(self.path / name, mode=0o600) as temp:
            file = until_renamed.enter_context(temp.open("r+b"))
            fcntl.flock(file, fcntl.LOCK_EX)
            file.truncate(nbytes)
            self._make_room(name, nbytes, budget, {temp.name, *replaced})
            yield file
            file.flush()

    def clean_up(self) -> None:
        """Remove killed processes' temporary files, and automatic snapshots that have expired."""
        now = time.time()
        for name, status in self._statuses(_TEMP_FILE).items():
            if status.st_size or now - status.st_mtime > ABANDONED_AFTER:  # else not locked yet
                with suppress(OSError), (self.path / name).open("rb") as temp:
                    fcntl.flock(temp, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    (self.path / name).unlink()
        for name, status in self.files().items():
            if name.endswith(_AUTOMATIC) and now - status.st_mtime > EXPIRY_DAYS * 86_400:
                with suppress(OSError):
                    (self.path / name).unlink()

    def touch(self, name: str) -> None:
        """Mark a file as just used, and touch the folder so that every server lists it again."""
        now = time.time_ns()  # finer than the kernel's own stamp, which would leave ties
        with suppress(OSError):  # a read-only folder still serves
            os.utime(self.path / name, ns=(now, now))
            os.utime(self.path)

    def _make_private(self) -> None:
        with suppress(FileExistsError):
            self.path.mkdir(0o700, parents=True)
            self.path.chmod(0o700)  # whatever the umask
            sync_folder(self.path.parent)
        if stat.S_ISDIR(mode := self.path.stat().st_mode) and mode & 0o077:
            with suppress(OSError):  # it may be another user's; the files are still private
                self.path.chmod(mode & 0o700)

    def _make_room(self, name: str, nbytes: int, budget: int, uncounted: Collection[str]) -> None:
        """Evict the least recently used automatic snapshots. Files being written count too."""
        found = self._statuses(_TEMP_FILE) | self.files()  # in this order, no rename hides one
        files = {other: status for other, status in found.items() if other not in uncounted}
        pinned = sum(status.st_size for other, status in files.items() if _PINNED in other)
        if nbytes > budget:
            raise SnapshotError(
                f"A snapshot of {show_size(nbytes)} is larger than the disk budget of "
                f"{show_size(budget)}. Raise --snapshot-disk."
            )
        if pinned + nbytes > budget:
            raise SnapshotError(
                f"A snapshot of {show_size(nbytes)} does not fit: pinned ones in {self.path} take "
                f"{show_size(pinned)} of {show_size(budget)}. Delete some or raise --snapshot-disk."
            )
        automatic = [other for other in files if _AUTOMATIC in other]
        automatic.sort(key=lambda other: files[other].st_mtime_ns, reverse=True)
        excess = nbytes + sum(status.st_size for status in files.values()) - budget
        while excess > 0 or len(automatic) + name.endswith(_AUTOMATIC) > MAX_AUTOMATIC:
            oldest = automatic.pop()
            (self.path / oldest).unlink(missing_ok=True)
            excess -= files[oldest].st_size

    def _statuses(self, pattern: re.Pattern[str], prefix: str = "") -> dict[str, os.stat_result]:
        found = {}
        for name in filter(pattern.fullmatch, os.listdir(self.path)):  # noqa: PTH208 (much faster)
            with suppress(FileNotFoundError):
                if name.startswith(prefix):
                    found[name] = (self.path / name).stat()
        return {name: status for name, status in found.items() if stat.S_ISREG(status.st_mode)}


@dataclass
class CatalogEntry:
    status: os.stat_result
    index: SnapshotIndex | None = None
    usable: bool = False
    retry: bool = False  # opening it failed, perhaps only for the moment


class Catalog:
    """A cached listing of one binding's snapshot files, with the parsed index of each."""

    def __init__(self, folder: SnapshotFolder, binding: str) -> None:
        self._folder, self._binding = folder, binding
        self._lock = threading.Lock()
        self._stamp: tuple[int, int, float] | None = None
        self._last_warning: str | None = None
        self.entries: dict[
            str, CatalogEntry
        ] = {}  # by file name; replaced whole, so it needs no lock
        self._written: WeakValueDictionary[str, Snapshot] = WeakValueDictionary()

    def refresh(self, force: bool = False) -> dict[str, CatalogEntry]:
        """Return the entries, least recently used first. An unchanged folder costs one `stat`."""
        with self._lock:
            try:
                status = self._folder.path.stat()
                stamp = status.st_ino, status.st_ctime_ns, time.time() // _RESCAN_SECONDS
                if force or stamp != self._stamp:
                    settled = abs(time.time_ns() - status.st_ctime_ns) > SETTLED_NS
                    self._scan()
                    self._stamp = stamp if settled else None
                self._last_warning = None
            except OSError as error:
                self.entries, self._stamp = {}, None
                if (
                    not isinstance(error, FileNotFoundError)
                    and self._last_warning != error.strerror
                ):
                    self._last_warning = error.strerror
                    log.warning(
                        "Cannot list the snapshots in %s: %s. Check --cache-dir.",
                        self._folder.path,
                        error.strerror,
                    )
            return self.entries

    def expect(self, name: str, snapshot: Snapshot) -> None:
        """Forget any earlier file of this name, and list this very object once it is written."""
        with self._lock:
            self._written[name], self._stamp = snapshot, None
            self.entries = {other: entry for other, entry in self.entries.items() if other != name}

    def discard(self, name: str) -> str:
        """Remove a damaged file unless it is pinned, and return what the user has left to do."""
        if name.endswith(_AUTOMATIC):
            with suppress(OSError):
                (self._folder.path / name).unlink(missing_ok=True)
                return "It has been removed."
            return "Delete the file."
        return "Delete the file, and pin it again."

    def _scan(self) -> None:
        self._folder.clean_up()
        files, entries = self._folder.files(_prefix_of(self._binding)), {}
        for name, status in sorted(files.items(), key=lambda file: (file[1].st_mtime_ns, file[0])):
            known = self.entries.get(name)
            if known and not known.retry and _same_file(known.status, status):
                entries[name] = known
            else:
                entries[name] = self._open(name, status, quietly=bool(known and known.retry))
        self.entries = entries

    def _open(self, name: str, status: os.stat_result, quietly: bool) -> CatalogEntry:
        path, entry = self._folder.path / name, CatalogEntry(status)
        try:
            with path.open("rb", buffering=0) as file:
                index = read_index(file.fileno())
            snapshot = index.snapshot
            if index.binding != self._binding:
                raise IncompatibleError("it belongs to another model or cache type")
            if snapshot.key != path.stem[-16:] or file_name(self._binding, snapshot) != name:
                raise IncompatibleError("it has been renamed")
        except DamagedError as error:
            log.warning("Skipped the snapshot %s: %s. %s", path, error, self.discard(name))
        except IncompatibleError as error:
            log.warning("Skipped the snapshot %s: %s.", path, error)
        except OSError as error:
            entry.retry = True
            if not quietly and not isinstance(error, FileNotFoundError):  # evicted just now
                log.warning("Skipped the snapshot %s: %s.", path, error.strerror)
        else:
            entry.index = replace(index, snapshot=self._written.get(name, snapshot))
            entry.usable = True
        return entry


def file_name(binding: str, snapshot: Snapshot) -> str:
    name = _prefix_of(binding) + snapshot.key + (_AUTOMATIC if snapshot.name is None else _PINNED)
    if not _FILE.fullmatch(name):
        raise SnapshotError(f"A snapshot's binding and key are hex digits; got {name!r:.80}.")
    return name


def _prefix_of(binding: str) -> str:
    return f"{binding:0<16.16}-"


def load_scope_secret(folder: Path, is_kept: bool) -> bytes:
    """Load or create the secret, kept beside the folder, that turns cache salts into scopes.

    This blocks. If the secret is not kept, or cannot be, a new one lasts until the process ends.
    """
    secret, path = secrets.token_bytes(_SECRET_BYTES), folder.with_name("scope-secret.1")
    if not is_kept:
        return secret
    with suppress(OSError):
        if not path.exists() or path.stat().st_size != _SECRET_BYTES:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, mode=0o600) as temp:
                temp.write_bytes(secret)
        secret = path.read_bytes()
    return secret


def _same_file(known: os.stat_result, found: os.stat_result) -> bool:
    return (known.st_ino, known.st_size) == (found.st_ino, found.st_size)
