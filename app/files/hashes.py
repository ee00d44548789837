"""The SHA-256 of each piece of a file, remembered so that a large model is hashed only once."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..core.errors import ModelError
from .atomic import atomically

FORMAT = 1
PIECE_BYTES = 16 << 20  # tensors are cut into pieces of this size. Changing it needs a new FORMAT

_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_500_000_000  # some file systems count in 2 s


class Stamp(NamedTuple):
    """Any write to a file changes its stamp. So do `touch`, `chmod` and renaming."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, descriptor: int) -> Stamp:
        status = os.fstat(descriptor)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def is_settled(self) -> bool:
        """Whether the file system's clock has moved on, so that the next write must show."""
        tick = _TICK_NS if self.ctime_ns % 10**9 else _COARSE_TICK_NS
        return abs(time.time_ns() - self.ctime_ns) > tick


class _Record(msgspec.Struct):
    format: int
    stamp: Stamp
    digests: list[bytes]


def recall(folder: Path, stamp: Stamp) -> list[bytes]:
    """The digests that were remembered for the file in exactly this state, or none."""
    with suppress(OSError, msgspec.DecodeError):
        record = msgspec.json.decode(_path(folder, stamp).read_bytes(), type=_Record)
        if (record.format, record.stamp) == (FORMAT, stamp):
            return record.digests
    return []


def remember(folder: Path, stamp: Stamp, digests: list[bytes]) -> None:
    with suppress(ModelError), atomically(_path(folder, stamp)) as draft:  # or it is hashed again
        draft.write_bytes(msgspec.json.encode(_Record(FORMAT, stamp, digests)))


def _path(folder: Path, stamp: Stamp) -> Path:
    return folder / f"{stamp.inode}-{stamp.size}.json"
