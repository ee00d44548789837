"""The store behind a URL: the same GGUF, on an HTTP server or in an object store."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

from ...core.errors import ExpertStoreError, ModelError, SettingError
from ...core.protocols import ExpertKey
from ...model_io.gguf_reader import part_names
from .base import ByteRange, ExpertModel, ReadingStore
from .fetcher import FetchedRange, Fetcher, RetryPolicy
from .registry import public_name

WHOLE_BYTES = 8 << 20  # a file whose tensors take no more than this is compared whole
SAMPLES, SAMPLE_BYTES = 32, 64 << 10
_PROBE_BYTES = 16


class UrlStore(ReadingStore):
    """Reads experts from a remote copy of the GGUF, and checks each against the local file's CRC.

    The samples compared at startup make most wrong files fail early, but can miss a small edit.
    """

    defaults: ClassVar[Mapping[str, str]] = {
        "threads": "8",
        "timeout": "10",
        "retries": "4",
        "storage": "{}",
    }

    def __init__(self, url: str, model: ExpertModel, options: Mapping[str, str]) -> None:
        super().__init__(model, options)
        self._parts, urls = model.file.parts, _part_urls(url)
        if len(urls) != len(self._parts):
            raise SettingError(
                f"--expert-store {public_name(url)} names {len(urls)} file(s), but the model is in "
                f"{len(self._parts)}. Give the URL of {model.file.path.name}."
            )
        policy = RetryPolicy(
            self._number("timeout", 0.01, 3600),
            int(self._number("retries", 0, 100)),
            self._number("deadline", 0.01, 3600),
        )
        self._fetcher = Fetcher(urls, _storage_settings(self.options["storage"]), policy)
        self._checksums: dict[ByteRange, int] = {}  # of the local file, which is read only once
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for part in range(len(urls)):
                self._fetch([ByteRange(part, 0, _PROBE_BYTES)])  # most failures show here
                self._fetch(list(self._samples(part)))
            on_failure.pop_all()

    def read(self, key: ExpertKey) -> bytes:
        return b"".join(fetched.data for fetched in self._fetch(self.model.ranges(key)))

    def close(self) -> None:
        self._fetcher.close()
        super().close()

    def _fetch(self, ranges: Sequence[ByteRange]) -> list[FetchedRange]:
        results = self._fetcher.fetch(ranges)
        for where, fetched in zip(ranges, results, strict=True):
            self._compare(where, fetched)
        return results

    def _samples(self, part: int) -> Iterator[ByteRange]:
        """Yield the ranges to compare: the header, and samples spread over all the tensors."""
        size, weights = self._parts[part].size, self.model.file.weights.values()
        start = min((weight.offset for weight in weights if weight.part == part), default=size)
        is_small = size - start <= WHOLE_BYTES
        whole = size if is_small else start
        for offset in range(_PROBE_BYTES, whole, WHOLE_BYTES):
            yield ByteRange(part, offset, min(WHOLE_BYTES, whole - offset))
        for index in range(0 if is_small else SAMPLES):
            offset = start + index * (size - start - SAMPLE_BYTES) // (SAMPLES - 1)
            yield ByteRange(part, offset, SAMPLE_BYTES)

    def _compare(self, where: ByteRange, fetched: FetchedRange) -> None:
        local, (data, size) = self._parts[where.part], fetched
        if size not in (None, local.size):
            difference = f"it has {size:,} bytes instead of {local.size:,}"
        elif len(data) != where.nbytes or zlib.crc32(data) != self._local_checksum(where):
            end = where.offset + where.nbytes
            difference = f"they differ within bytes {where.offset:,}-{end:,}"
        else:
            return
        raise ExpertStoreError(
            f"The expert store {self._fetcher.names[where.part]} is not the same file as "
            f"{local.path.name}: {difference}. Put a copy of that file there."
        )

    def _local_checksum(self, where: ByteRange) -> int:
        if where not in self._checksums:
            data = memoryview(bytearray(where.nbytes))
            try:
                self._parts[where.part].read_into(where.offset, data)
            except ModelError as error:
                raise ExpertStoreError(str(error)) from error
            self._checksums[where] = zlib.crc32(data)
        return self._checksums[where]


def _part_urls(url: str) -> list[str]:
    path, mark, query = url.partition("?")
    folder, slash, name = path.rpartition("/")
    return [folder + slash + part + mark + query for part in part_names(name)]


def _storage_settings(typed: str) -> dict[str, Any]:
    try:
        settings = json.loads(typed)
    except ValueError:
        settings = None
    if not isinstance(settings, dict):  # not quoted, as it holds credentials
        raise SettingError('--expert-option storage takes a JSON object, such as {"anon":true}.')
    return settings
