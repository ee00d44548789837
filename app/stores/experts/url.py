"""The store behind a URL: the same GGUF, on an HTTP server or in an object store."""

from __future__ import annotations

import json
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, ClassVar

from ...core.errors import ExpertStoreError, ModelError, SettingError
from ...core.experts import ExpertKey
from .address import part_urls, public_name
from .fetcher import Fetcher, Patience
from .model import ByteRange, ExpertModel
from .reading import ReadingStore
from .remote import Piece, Version

WHOLE_BYTES = 8 << 20  # tensors that take no more than this in a file are compared whole
SAMPLES, SAMPLE_BYTES = 32, 64 << 10
_PROBE_BYTES = 16
_CHANGED = "has changed, and is no longer"


class UrlStore(ReadingStore):
    """Only the version of a file that was checked at the start is trusted. Bytes of any other,
    or from a server that names no versions, must match the local file."""

    defaults: ClassVar[Mapping[str, str]] = {
        "threads": "8",
        "timeout": "10",
        "retries": "4",
        "deadline": "60",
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
        patience = Patience(
            self._number("timeout", 0.01, 3600),
            int(self._number("retries", 0, 100)),
            self._number("deadline", 0.01, 3600),
        )
        self._fetcher = Fetcher(urls, _storage_settings(self.options["storage"]), patience)
        self._sums: dict[ByteRange, int] = {}  # of the local file, so that it is read only once
        self._rechecking = threading.Lock()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._checked = [self._check(part, "is not") for part in range(len(urls))]
            on_failure.pop_all()
        self._trusted = [
            {version for version in seen if version.validator and len(seen) == 1}
            for seen in self._checked
        ]

    def read(self, key: ExpertKey) -> bytes:
        ranges = self.model.ranges(key)
        pieces = self._fetcher.fetch(ranges)
        for span, piece in zip(ranges, pieces, strict=True):
            if piece.version not in self._trusted[span.part] or len(piece.data) != span.nbytes:
                self._compare(span, piece, _CHANGED)
                self._recheck(span.part, piece.version)
        return b"".join(piece.data for piece in pieces)

    def close(self) -> None:
        self._fetcher.close()
        super().close()

    def _recheck(self, part: int, version: Version) -> None:
        """A new version may be the same file again: put back, touched, or on another mirror."""
        with self._rechecking:
            if version not in self._checked[part]:
                self._checked[part] |= {version, *self._check(part, _CHANGED)}

    def _check(self, part: int, verdict: str) -> set[Version]:
        seen = set()
        # One small request goes first: it settles most failures.
        for ranges in ([ByteRange(part, 0, _PROBE_BYTES)], list(self._samples(part))):
            for span, piece in zip(ranges, self._fetcher.fetch(ranges), strict=True):
                self._compare(span, piece, verdict)
                seen.add(piece.version)
        return seen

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

    def _compare(self, span: ByteRange, piece: Piece, verdict: str) -> None:
        local, size = self._parts[span.part], piece.version.size
        if size not in (None, local.size):
            difference = f"it has {size:,} bytes instead of {local.size:,}"
        elif len(piece.data) != span.nbytes or zlib.crc32(piece.data) != self._local_sum(span):
            difference = f"they differ within bytes {span.offset:,}-{span.offset + span.nbytes:,}"
        else:
            return
        raise ExpertStoreError(
            f"The expert store {self._fetcher.names[span.part]} {verdict} the same file as "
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
