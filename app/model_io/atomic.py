"""Writes a file so that it either is whole or does not exist."""

import errno
import glob
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..core.errors import ModelError

ABANDONED_AFTER = 3600  # seconds; a draft that is being written is touched all the time
DRAFT_SUFFIX = r"\.[0-9a-f]{8}\.partial"  # as a regular expression


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a draft's path, beside `path`. It takes that name only if the block succeeds."""
    try:
        if path.exists() and not path.is_file():
            raise ModelError(f"{path} is a folder or a device. Name a file to write.")
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(path)
        with drafting(path) as draft:
            yield draft
    except OSError as error:
        raise write_failure(path, error) from error


@contextmanager
def drafting(path: Path, mode: int | None = None) -> Iterator[Path]:
    """The core of `atomically`, which raises OSError. With `mode`, the draft is made with it."""
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        if mode is not None:
            draft.touch(mode, exist_ok=False)
            with suppress(PermissionError):  # not every file system has modes
                draft.chmod(mode)  # whatever the umask
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(path)
        sync_folder(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Make its names outlast a power cut, on the file systems that can."""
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


def _remove_abandoned_drafts(path: Path) -> None:
    """A killed process could not clean up, and its draft may be gigabytes."""
    for draft in path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > ABANDONED_AFTER:
                draft.unlink()
