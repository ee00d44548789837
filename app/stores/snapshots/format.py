"""Encodes and reads snapshot files, in formats 1 and 2. docs/prefix-caching.md describes them.

A section's checksums are running ones, so any run of its blocks is verified in a single call, which
releases the GIL once.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from ...core.errors import SnapshotError
from ...core.protocols import Snapshot

_MAGIC = b"LSHFSNAP"
_VERSION = 2
BLOCK = 256 << 10
_MAX_INDEX_BYTES = 64 << 20  # header, tokens and checksums; ten million tokens fit

_START = struct.Struct("<8sII")  # magic, version, checksum of the lengths and the index
_LENGTHS = struct.Struct("<III")  # in bytes: header, tokens, checksums
_INDEX_AT = _START.size + _LENGTHS.size

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


class DamagedError(SnapshotError):
    """The bytes are not those that were written. The message is the cause alone."""


class IncompatibleError(SnapshotError):
    """The file may be intact, but this reader cannot use it. The message is the cause alone."""


class SnapshotHeader(msgspec.Struct):
    binding: str
    key: str
    name: str | None
    checkpoints: tuple[_Count, ...]
    essential: _Count
    created: float
    sections: list[tuple[str, _Count]]  # in the file's order
    origin: str = ""  # format 1 lacks these two
    scope: str = ""


@dataclass(frozen=True)
class SnapshotIndex:
    """Everything in a snapshot file except the sections' bytes."""

    binding: str
    origin: str
    snapshot: Snapshot
    places: Mapping[str, tuple[int, int]]  # of each section: its offset, and its first checksum
    checksums: bytes
    file_bytes: int


def encode(
    binding: str, origin: str, snapshot: Snapshot, sections: Mapping[str, memoryview]
) -> bytes:
    """Encode the start of a file. The sections follow it, in the order of `snapshot.sections`."""
    fields = snapshot.key, snapshot.name, snapshot.checkpoints, snapshot.essential, snapshot.created
    sums = [crc for name in snapshot.sections for crc in _running_checksums(sections[name])]
    try:
        sizes = list(snapshot.sections.items())
        header = msgspec.json.encode(
            SnapshotHeader(binding, *fields, sizes, origin, snapshot.scope)
        )
        parts = header, snapshot.tokens, struct.pack(f"<{len(sums)}I", *sums)
        _check_index_size(sum(map(len, parts)))
        _decode(*parts)  # never write what would not open
    except (UnicodeError, TypeError, DamagedError) as error:
        raise SnapshotError(f"Snapshot {snapshot.key} cannot be stored: {error}.") from None
    checked = b"".join((_LENGTHS.pack(*map(len, parts)), *parts))
    return _START.pack(_MAGIC, _VERSION, zlib.crc32(checked)) + checked


def read_index(descriptor: int) -> SnapshotIndex:
    """Read the index. Lengths are checked against the file's size, and fields by the checksum."""
    magic, version, checksum = _START.unpack(_read(descriptor, 0, _START.size))
    if magic != _MAGIC or version < 1:
        raise DamagedError("it does not start as a snapshot does")
    if version > _VERSION:
        raise IncompatibleError(f"it has format {version}, which needs a newer layershift")
    lengths = _read(descriptor, _START.size, _LENGTHS.size)
    header, tokens, checksums = _LENGTHS.unpack(lengths)
    _check_index_size(header + tokens + checksums)
    raw = _read(descriptor, _INDEX_AT, header + tokens + checksums)
    if zlib.crc32(raw, zlib.crc32(lengths)) != checksum:
        raise DamagedError("its header fails its checksum")
    index = _decode(*map(bytes, (raw[:header], raw[header:][:tokens], raw[header + tokens :])))
    if (size := os.fstat(descriptor).st_size) != index.file_bytes:
        raise DamagedError(f"it has {size:,} bytes instead of {index.file_bytes:,}")
    return index


def read_range(
    descriptor: int, index: SnapshotIndex, section: str, start: int, stop: int
) -> memoryview:
    """Read part of a section, and verify only the blocks that hold it."""
    if start == stop:
        return memoryview(b"")
    offset, first_checksum = index.places[section]
    first, end = start // BLOCK, _blocks(stop)

    def checksum_before(block: int) -> int:
        at = 4 * (first_checksum + block)
        return int.from_bytes(index.checksums[at - 4 : at], "little") if block else 0

    skipped = first * BLOCK
    count = min(end * BLOCK, index.snapshot.sections[section]) - skipped
    blocks = _read(descriptor, offset + skipped, count)
    if zlib.crc32(blocks, checksum_before(first)) != checksum_before(end):
        raise DamagedError(f"its section {section!r:.80} fails its checksum")
    return blocks[start - skipped : stop - skipped]


def _decode(raw_header: bytes, tokens: bytes, checksums: bytes) -> SnapshotIndex:
    try:
        header = msgspec.json.decode(raw_header, type=SnapshotHeader)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DamagedError(f"its header is malformed ({str(error)!r:.100})") from None
    places, blocks = {}, 0
    offset = _INDEX_AT + len(raw_header) + len(tokens) + len(checksums)
    for name, nbytes in header.sections:
        places[name] = offset, blocks
        offset, blocks = offset + nbytes, blocks + _blocks(nbytes)
    if (
        len(tokens) % 4
        or len(checksums) != 4 * blocks
        or len(places) != len(header.sections)
        or max(header.checkpoints, default=0) > len(tokens) // 4
    ):
        raise DamagedError("its header contradicts its contents")
    snapshot = Snapshot(
        key=header.key,
        tokens=tokens,
        checkpoints=header.checkpoints,
        essential=header.essential,
        sections=dict(header.sections),
        created=header.created,
        name=header.name,
        scope=header.scope,
    )
    return SnapshotIndex(header.binding, header.origin, snapshot, places, checksums, offset)


def _check_index_size(nbytes: int) -> None:
    if nbytes > _MAX_INDEX_BYTES:
        raise DamagedError(f"its header and tokens claim more than {_MAX_INDEX_BYTES >> 20} MiB")


def _blocks(nbytes: int) -> int:
    return -(-nbytes // BLOCK)


def _running_checksums(section: memoryview) -> Iterator[int]:
    checksum = 0
    for start in range(0, len(section), BLOCK):
        yield (checksum := zlib.crc32(section[start : start + BLOCK], checksum))


def _read(descriptor: int, offset: int, count: int) -> memoryview:
    if offset + count <= os.fstat(descriptor).st_size:
        rest = whole = np.empty(count, np.uint8).data  # a bytearray is zeroed, under the GIL
        while rest and (got := os.preadv(descriptor, [rest], offset)):
            rest, offset = rest[got:], offset + got
        if not rest:
            return whole
    raise DamagedError("it is truncated")


def as_bytes(snapshot: Snapshot, sections: Mapping[str, memoryview]) -> dict[str, memoryview]:
    """Check the sections against the snapshot, and return flat views of them in its order."""
    if {name: view.nbytes for name, view in sections.items()} != dict(snapshot.sections):
        raise SnapshotError(f"Snapshot {snapshot.key} was given other sections than it declares.")
    return {
        name: sections[name].cast("B") if nbytes else memoryview(b"")  # no cast of an empty shape
        for name, nbytes in snapshot.sections.items()
    }


def check_range(snapshot: Snapshot, section: str, start: int, stop: int) -> None:
    if not 0 <= start <= stop <= snapshot.sections.get(section, -1):
        raise SnapshotError(
            f"Snapshot {snapshot.key} has no bytes {start} to {stop} of {section!r:.80}."
        )
