"""The folder that all models and servers share: its file names, its budget and its expiry."""

import fcntl
import os
import re
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ...core.errors import SnapshotError
from ...core.sizes import show_size
from ...core.snapshot import EXPIRY_DAYS, Snapshot
from ...files.atomic import ABANDONED_AFTER, DRAFT_SUFFIX, drafting, sync_folder

PINNED, AUTOMATIC = ".pinned", ".snapshot"
MAX_AUTOMATIC = 1024  # files; every start reads the header of each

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
    """No server ever waits for another, since that one may be suspended.

    A writer gives its draft its full size before it makes room, so two writers cannot both miss
    each other. It locks its own draft only, so a draft without a lock is dead.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def files(self, prefix: str = "") -> dict[str, os.stat_result]:
        """The finished files. Whatever else lies here is not ours to count or to delete."""
        return self._statuses(_FILE, prefix)

    @contextmanager
    def writing(
        self, name: str, nbytes: int, budget: int, replaced: Collection[str]
    ) -> Iterator[BinaryIO]:
        """Make room for a file and yield it. It appears, whole, only if the block succeeds."""
        self._make_private()
        self.tidy()
        with ExitStack() as until_renamed, drafting(self.path / name, mode=0o600) as draft:
            file = until_renamed.enter_context(draft.open("r+b"))
            fcntl.flock(file, fcntl.LOCK_EX)
            file.truncate(nbytes)
            self._make_room(name, nbytes, budget, {draft.name, *replaced})
            yield file
            file.flush()

    def tidy(self) -> None:
        """Remove the drafts of killed processes, and automatic snapshots that have expired."""
        now = time.time()
        for name, status in self._statuses(_DRAFT).items():
            if status.st_size or now - status.st_mtime > ABANDONED_AFTER:  # or not yet locked
                with suppress(OSError), (self.path / name).open("rb") as draft:
                    fcntl.flock(draft, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    (self.path / name).unlink()
        for name, status in self.files().items():
            if name.endswith(AUTOMATIC) and now - status.st_mtime > EXPIRY_DAYS * 86_400:
                with suppress(OSError):
                    (self.path / name).unlink()

    def touch(self, name: str) -> None:
        """A file's time is its last use. The folder's tells every server to look again."""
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
        """Evict automatic snapshots, the least recently used first. Other writers' drafts count."""
        found = self._statuses(_DRAFT) | self.files()  # in this order, no rename hides one
        files = {other: status for other, status in found.items() if other not in uncounted}
        pinned = sum(status.st_size for other, status in files.items() if PINNED in other)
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
        automatic = [other for other in files if AUTOMATIC in other]
        automatic.sort(key=lambda other: files[other].st_mtime_ns, reverse=True)
        excess = nbytes + sum(status.st_size for status in files.values()) - budget
        while excess > 0 or len(automatic) + name.endswith(AUTOMATIC) > MAX_AUTOMATIC:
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
