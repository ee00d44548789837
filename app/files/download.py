"""Reads a file on the hub by ranges: a part of it, or all of it with resumption.

The hub's own client starts again from zero after an interruption, and leaves the bytes behind if it
is killed. So large files are fetched here, into the place in its cache where it looks for them.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import constants, errors, get_session
from huggingface_hub.utils import WeakFileLock, build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from ..core.errors import ModelError

_REQUEST_BYTES = 1 << 30  # the hub refuses to send more than 50 GB in one answer
_HASH_BYTES = 1 << 20
_RETRY_SECONDS = (0.1, 1, 2, 4)  # before each new try that follows a try without progress


@dataclass(frozen=True)
class HubFile:
    name: str  # for messages
    url: str
    size: int
    blob: Path  # where the hub's cache keeps its bytes
    sha256: str | None  # if the hub lists it

    @property
    def partial(self) -> Path:
        return self.blob.with_name(f"{self.blob.name}.incomplete")

    @property
    def missing_bytes(self) -> int:
        for path in self.blob, self.partial:
            with suppress(FileNotFoundError):
                return max(0, self.size - path.stat().st_size)
        return self.size

    def read(self, start: int, stop: int) -> bytes:
        """These bytes, from the disk if an earlier download got that far."""
        for path in self.blob, self.partial:
            with suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(start)
                if len(data := file.read(stop - start)) == stop - start:
                    return data
        return b"".join(self._stream(start, stop))

    def download(self, progress: Callable[[int, int], None]) -> None:
        """Complete the blob. A second process waits for the first, as with the hub's client."""
        repository = self.blob.parents[1]
        lock = repository.parent / ".locks" / repository.name / f"{self.blob.name}.lock"
        for folder in lock.parent, self.blob.parent:
            folder.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if self.blob.exists():
                return
            for abandoned in self.blob.parent.glob(f"{self.blob.name}.*.incomplete"):
                abandoned.unlink(missing_ok=True)  # by the hub's client, which cannot resume it
            with self.partial.open("a+b") as file:
                sha256 = self._append_rest(file, progress)
            if self.partial.stat().st_size != self.size or self.sha256 not in (None, sha256):
                self.partial.unlink()
                raise ModelError(f"{self.name} arrived damaged, and was deleted. Try again.")
            self.partial.replace(self.blob)

    def _append_rest(self, file: BinaryIO, progress: Callable[[int, int], None]) -> str:
        """Returns the SHA-256 of the whole file."""
        digest = hashlib.sha256()
        file.seek(0)
        while chunk := file.read(_HASH_BYTES):
            digest.update(chunk)
            progress(file.tell(), self.size)
        for chunk in self._stream(file.tell(), self.size):
            file.write(chunk)
            file.flush()  # so that it outlives a process that is killed
            digest.update(chunk)
            progress(file.tell(), self.size)
        return digest.hexdigest()

    def _stream(self, start: int, stop: int) -> Iterator[bytes]:
        """These bytes. A connection that breaks is made again, for as long as that gains some."""
        pauses = iter(_RETRY_SECONDS)
        while start < stop:
            try:
                with closing(self._request(start, min(stop, start + _REQUEST_BYTES))) as chunks:
                    for chunk in chunks:
                        start, pauses = start + len(chunk), iter(_RETRY_SECONDS)
                        yield chunk
            except Exception as error:  # its class depends on the client's HTTP library
                if _is_final(error) or (pause := next(pauses, None)) is None:
                    raise
                time.sleep(pause)

    def _request(self, start: int, stop: int) -> Generator[bytes, None, None]:
        asked = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with get_session().stream(
            "GET",
            self.url,
            headers=build_hf_headers() | asked,
            follow_redirects=True,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        ) as response:
            hf_raise_for_status(response)
            at = start if response.status_code == 206 else 0  # some mirrors ignore the range
            for chunk in response.iter_bytes():
                if wanted := chunk[max(0, start - at) : stop - at]:
                    yield wanted
                if (at := at + len(chunk)) >= stop:
                    return
        raise ConnectionError("the answer ended early")


def _is_final(error: Exception) -> bool:
    """Whether the hub refused, so that asking again cannot help."""
    if not isinstance(error, errors.HfHubHTTPError):
        return False
    return error.response.status_code < 500 and error.response.status_code not in (408, 429)
