"""The store behind a URL: the same GGUF, on an HTTP server or in an object store."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

from ...core.errors import ExpertStoreError, ModelError, SettingError
from ...core.protocols import ExpertKey
from .base import ByteRange, ExpertModel, ReadingStore
from .fetcher import FetchedRange, Fetcher, RetryPolicy
from .registry import part_urls, public_name

WHOLE_BYTES = 8 << 20  # tensors that take no more than this in a file are compared whole
SAMPLES, SAMPLE_BYTES = 32, 64 << 10
_PROBE_BYTES = 16


class UrlStore(ReadingStore):
    """Every range must match the local file, which is read once for its checksum. Samples at the
    start only make most wrong files fail early: they would miss an edit of a few experts."""

    defaults: ClassVar[Mapping[str, str]] = {
        "threads": "8",
        "timeout": "10",
        "retries": "4",
        "storage": "{}",
    }

    def __init__(self, url: str, model: ExpertModel, options: Mapping[str, str]) -> None:
        super().__init__(model, options)
        self._parts, urls = model.file.parts, part_urls(url)
        if len(urls) != len(self._parts):
            raise SettingError(
                f"--expert-store {public_name(url)} names {len(urls)} file(s), but the model is in "
                f"{len(self._parts)}. Give the URL of {model.file.path.name}."
            )
        patience = RetryPolicy(
            self._number("timeout", 0.01, 3600),
            int(self._number("retries", 0, 100)),
            self._number("deadline", 0.01, 3600),
        )
        self._fetcher = Fetcher(urls, _storage_settings(self.options["storage"]), patience)
        self._sums: dict[ByteRange, int] = {}  # of the local file, so that it is read only once
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for part in range(len(urls)):
                self._fetch([ByteRange(part, 0, _PROBE_BYTES)])  # it settles most failures
                self._fetch(list(self._samples(part)))
            on_failure.pop_all()

    def read(self, key: ExpertKey) -> bytes:
        return b"".join(piece.data for piece in self._fetch(self.model.ranges(key)))

    def close(self) -> None:
        self._fetcher.close()
        super().close()

    def _fetch(self, ranges: Sequence[ByteRange]) -> list[FetchedRange]:
        pieces = self._fetcher.fetch(ranges)
        for span, piece in zip(ranges, pieces, strict=True):
            self._compare(span, piece)
        return pieces

    def _samples(self, part: int) -> Iterator[ByteRange]:
        """The header, and stretches from the first tensor to the end of the last."""
        size, weights = self._parts[part].size, self.model.file.weights.values()
        start = min((weight.offset for weight in weights if weight.part == part), default=size)
        is_small = size - start <= WHOLE_BYTES
        whole = size if is_small else start
        for offset in range(_PROBE_BYTES, whole, WHOLE_BYTES):
            yield ByteRange(part, offset, min(WHOLE_BYTES, whole - offset))
        for index in range(0 if is_small else SAMPLES):
            offset = start + index * (size - start - SAMPLE_BYTES) // (SAMPLES - 1)
            yield ByteRange(part, offset, SAMPLE_BYTES)

    def _compare(self, span: ByteRange, piece: FetchedRange) -> None:
        local, size = self._parts[span.part], piece.file_size
        if size not in (None, local.size):
            difference = f"it has {size:,} bytes instead of {local.size:,}"
        elif len(piece.data) != span.nbytes or zlib.crc32(piece.data) != self._local_sum(span):
            difference = f"they differ within bytes {span.offset:,}-{span.offset + span.nbytes:,}"
        else:
            return
        raise ExpertStoreError(
            f"The expert store {self._fetcher.names[span.part]} is not the same file as "
            f"{local.path.name}: {difference}. Put a copy of that file there."
        )

    def _local_sum(self, span: ByteRange) -> int:
        if span not in self._sums:
            data = memoryview(bytearray(span.nbytes))
            try:
                self._parts[span.part].read_into(span.offset, data)
            except ModelError as error:
                raise ExpertStoreError(str(error)) from error
            self._sums[span] = zlib.crc32(data)
        return self._sums[span]


def _storage_settings(typed: str) -> dict[str, Any]:
    try:
        settings = json.loads(typed)
    except ValueError:
        settings = None
    if not isinstance(settings, dict):  # not quoted, as it holds credentials
        raise SettingError('--expert-option storage takes a JSON object, such as {"anon":true}.')
    return settings
