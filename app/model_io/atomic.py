"""Atomic file writes: a temporary file is written, synced, and renamed into place."""

import errno
import glob
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..core.errors import ModelError

ABANDONED_AFTER = 3600  # seconds; a temporary file that is in use is modified far more often
TEMP_SUFFIX = r"\.[0-9a-f]{8}\.partial"  # as a regular expression


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. Raises `ModelError`."""
    try:
        if path.exists() and not path.is_file():
            raise ModelError(f"{path} is a folder or a device. Name a file to write.")
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path)
        with replacing(path) as temp:
            yield temp
    except OSError as error:
        raise write_failure(path, error) from error


@contextmanager
def replacing(path: Path, mode: int | None = None) -> Iterator[Path]:
    """Like `atomically`, but raises `OSError`. With `mode`, it creates the file with that mode."""
    temp = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        if mode is not None:
            temp.touch(mode, exist_ok=False)
            with suppress(PermissionError):  # not every file system has modes
                temp.chmod(mode)  # whatever the umask
        yield temp
        with temp.open("rb") as written:
            os.fsync(written.fileno())
        temp.replace(path)
        sync_folder(path.parent)
    finally:
        temp.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Flush a folder's entries so that they survive a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def write_failure(path: Path, error: OSError) -> ModelError:
    if is_disk_full(error):
        return ModelError(f"Cannot write {path}: the disk is full. Free space or use another disk.")
    return ModelError(f"Cannot write {path}: {error.strerror or error}. Choose another place.")


def _remove_abandoned(path: Path) -> None:
    """Delete the temporary files that killed processes left, since each may take gigabytes."""
    for temp in path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            if time.time() - temp.stat().st_mtime > ABANDONED_AFTER:
                temp.unlink()
