"""One open file of a model, read by position from any thread."""

import os
import stat
from pathlib import Path

from ..core.errors import ModelError
from .header import Header, read_header


class Part:
    """It stays open, so layers can still move after it is renamed or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            mode = path.stat().st_mode
            if not stat.S_ISREG(mode):  # opening a pipe would wait for ever
                kind = "a directory" if stat.S_ISDIR(mode) else "not a regular file"
                raise ModelError(f"{path} is {kind}. Pass a .gguf file.")
            self._file = path.open("rb", buffering=0)
        except (FileNotFoundError, NotADirectoryError):
            raise ModelError(f"{path} does not exist. Check the path.") from None
        except OSError as error:
            raise self._unreadable(error) from None
        self._opened_as = self._stamp()

    def header(self, index: int) -> Header:
        try:
            return read_header(self._file.fileno(), str(self.path), index)
        except OSError as error:
            raise self._unreadable(error) from None

    def read_into(self, offset: int, out: memoryview) -> None:
        if self._file.closed:
            raise ModelError(f"{self.path} has been closed. Open it again.")
        try:
            # One call returns at most 2 GiB.
            while out and (count := os.preadv(self._file.fileno(), [out], offset)):
                out, offset = out[count:], offset + count
            changed = bool(out) or self._stamp() != self._opened_as
        except OSError as error:
            raise self._unreadable(error) from None
        if changed:
            raise ModelError(f"{self.path} has changed since it was opened. Restart to load it.")

    def close(self) -> None:
        self._file.close()

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _unreadable(self, error: OSError) -> ModelError:
        return ModelError(
            f"{self.path} cannot be read: {error.strerror}. Check its permissions and its disk."
        )
