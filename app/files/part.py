"""One open file of a model, read by position from any thread."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

from ..core.errors import ModelError
from .header import Header, read_header

WINDOW_BYTES = 1 << 20  # of a header, read at a time
_NO_WAIT = getattr(os, "RWF_NOWAIT", 0)  # only Linux has it
_ADVICE_BYTES = 128 << 10  # Linux cuts a longer request to the disk's read-ahead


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
        self.size = self._opened_as[0]
        self.tells_cached = bool(_NO_WAIT)  # until the file system refuses `read_cached`

    def header(self, index: int) -> Header:
        def read(offset: int, count: int) -> bytes:
            return os.pread(self._file.fileno(), max(count, WINDOW_BYTES), offset)

        try:
            return read_header(read, self.size, str(self.path), index)
        except OSError as error:
            raise self._unreadable(error) from None

    def read_into(self, offset: int, out: memoryview) -> None:
        self._require_open()
        try:
            # One call returns at most 2 GiB.
            while out and (count := os.preadv(self._file.fileno(), [out], offset)):
                out, offset = out[count:], offset + count
            changed = bool(out) or not self.is_unchanged()
        except OSError as error:
            raise self._unreadable(error) from None
        if changed:
            raise self._changed()

    def read_cached(self, offset: int, out: memoryview) -> bool:
        """As `read_into`, but gives up rather than wait for the disk."""
        self._require_open()
        try:
            count = os.preadv(self._file.fileno(), [out], offset, _NO_WAIT)
            changed = not self.is_unchanged()
        except (OSError, NotImplementedError) as error:  # `read_into` will report a real fault
            if getattr(error, "errno", None) != errno.EAGAIN:
                self.tells_cached = False
            return False
        if changed:
            raise self._changed()
        return count == len(out)

    def fileno(self) -> int:
        self._require_open()
        return self._file.fileno()

    def is_unchanged(self) -> bool:
        return self._stamp() == self._opened_as

    def will_need(self, offset: int, nbytes: int) -> None:
        """Have the system start reading these bytes into its page cache, if it can."""
        end = offset + nbytes
        with suppress(AttributeError, OSError):  # macOS has no such call
            for start in range(offset, end, _ADVICE_BYTES):
                count = min(_ADVICE_BYTES, end - start)
                os.posix_fadvise(self._file.fileno(), start, count, os.POSIX_FADV_WILLNEED)

    def close(self) -> None:
        self._file.close()

    def _require_open(self) -> None:
        if self._file.closed:
            raise ModelError(f"{self.path} has been closed. Open it again.")

    def _changed(self) -> ModelError:
        return ModelError(f"{self.path} has changed since it was opened. Restart to load it.")

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _unreadable(self, error: OSError) -> ModelError:
        return ModelError(
            f"{self.path} cannot be read: {error.strerror}. Check its permissions and its disk."
        )
