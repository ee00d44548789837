"""The folder that all models and servers share: its file names, its lock and its budget."""

import fcntl
import os
import re
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...core.errors import SnapshotError
from ...core.sizes import show_size
from ...core.snapshot import Snapshot
from ...files.atomic import DRAFT_SUFFIX, sync_folder

PINNED, AUTOMATIC = ".pinned", ".snapshot"
MAX_AUTOMATIC = 1024  # files; every start reads the header of each
LOCK_SECONDS = 60.0

_NAME = r"[0-9a-f]{16}-[0-9a-f]{16}\.(pinned|snapshot)"
_FILE, _DRAFT = re.compile(_NAME), re.compile(_NAME + DRAFT_SUFFIX)


def prefix_of(binding: str) -> str:
    return f"{binding:0<16.16}-"


def file_name(binding: str, snapshot: Snapshot) -> str:
    name = prefix_of(binding) + snapshot.key + (AUTOMATIC if snapshot.name is None else PINNED)
    if not _FILE.fullmatch(name):
        raise SnapshotError(f"A snapshot's binding and key are hex digits; got {name!r:.80}.")
    return name


class Folder:
    """A writer holds the lock from making room to its rename, so a draft without one is dead."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def files(self, prefix: str = "") -> dict[str, os.stat_result]:
        """Whatever else lies here is not ours to count or to delete."""
        found = {}
        for name in self._names(_FILE):
            with suppress(FileNotFoundError):
                if name.startswith(prefix):
                    found[name] = (self.path / name).stat()
        return {name: status for name, status in found.items() if stat.S_ISREG(status.st_mode)}

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Make the folder if need be, and be its only writer."""
        with suppress(FileExistsError):
            self.path.mkdir(0o700, parents=True)
            self.path.chmod(0o700)  # whatever the umask
            sync_folder(self.path.parent)
        with self._locked(LOCK_SECONDS) as descriptor:
            if (mode := os.fstat(descriptor).st_mode) & 0o077:
                with suppress(OSError):  # it may be another user's; the files are still private
                    os.fchmod(descriptor, mode & 0o700)
            self._remove_drafts()
            yield

    def tidy(self) -> None:
        """Remove the drafts of killed processes, unless somebody is writing."""
        with suppress(OSError, SnapshotError):
            if self._names(_DRAFT):
                with self._locked(0):
                    self._remove_drafts()

    def make_room(self, name: str, nbytes: int, budget: int, replaced: Collection[str]) -> None:
        """Evict for a new file, least recently used first. Those that it replaces do not count."""
        files = {other: status for other, status in self.files().items() if other not in replaced}
        pinned = sum(status.st_size for other, status in files.items() if other.endswith(PINNED))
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
        automatic = [other for other in files if other.endswith(AUTOMATIC)]
        automatic.sort(key=lambda other: files[other].st_mtime_ns, reverse=True)
        excess = nbytes + sum(status.st_size for status in files.values()) - budget
        while excess > 0 or len(automatic) + name.endswith(AUTOMATIC) > MAX_AUTOMATIC:
            oldest = automatic.pop()
            (self.path / oldest).unlink(missing_ok=True)
            excess -= files[oldest].st_size

    def touch(self, name: str) -> None:
        """A file's time is its last use. The folder's tells every server to look again."""
        now = time.time_ns()  # finer than the kernel's own stamp, which would leave ties
        with suppress(OSError):  # a read-only folder still serves
            os.utime(self.path / name, ns=(now, now))
            os.utime(self.path)

    @contextmanager
    def _locked(self, seconds: float) -> Iterator[int]:
        """The kernel frees the lock of a killed process, but not that of a suspended one."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        deadline = time.monotonic() + seconds
        try:
            while not _try_lock(descriptor):
                if time.monotonic() >= deadline:
                    raise SnapshotError(
                        f"Another save has kept {self.path} locked for {seconds:.0f} s. "
                        "End the server that is stuck, or use another --cache-dir."
                    )
                time.sleep(0.01)
            yield descriptor
        finally:
            os.close(descriptor)

    def _names(self, pattern: re.Pattern[str]) -> list[str]:
        return list(filter(pattern.fullmatch, os.listdir(self.path)))  # noqa: PTH208 (much faster)

    def _remove_drafts(self) -> None:
        for name in self._names(_DRAFT):
            with suppress(OSError):
                (self.path / name).unlink()


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
