"""The SHA-256 of each piece of a file, remembered so that a large model is hashed only once.

Two digests of a model: a hash of all its bytes, and a quick fingerprint of samples of them.

Stored files are found by these. Any change here, to a constant too, orphans them all.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from ..core.errors import ModelError
from ..core.weights import Weight, WeightReader
from .atomic import atomically

if TYPE_CHECKING:
    from .gguf_reader import GGUFFile

FORMAT = 1
PIECE_BYTES = 16 << 20  # tensors are cut into pieces of this size. Changing it needs a new FORMAT

_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_500_000_000  # some file systems count in 2 s
SAMPLE_BYTES = 32 << 20
SMALL_BYTES = 64 << 10  # such a tensor is read whole
WINDOWS = 2048  # shared out by size; each is a seek on a cold disk
MAX_EXPERT_WINDOWS = 8192  # with more experts than this, a window in each would take too long
LEAST_WINDOW_BYTES = 512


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


class _StoredHashes(msgspec.Struct):
    format: int
    stamp: Stamp
    digests: list[bytes]


def recall(folder: Path, stamp: Stamp) -> list[bytes]:
    """The digests that were remembered for the file in exactly this state, or none."""
    with suppress(OSError, msgspec.DecodeError):
        record = msgspec.json.decode(_path(folder, stamp).read_bytes(), type=_StoredHashes)
        if (record.format, record.stamp) == (FORMAT, stamp):
            return record.digests
    return []


def remember(folder: Path, stamp: Stamp, digests: list[bytes]) -> None:
    with suppress(ModelError), atomically(_path(folder, stamp)) as draft:  # or it is hashed again
        draft.write_bytes(msgspec.json.encode(_StoredHashes(FORMAT, stamp, digests)))


def _path(folder: Path, stamp: Stamp) -> Path:
    return folder / f"{stamp.inode}-{stamp.size}.json"


def content_hash(file: GGUFFile) -> str:
    """Of the settings and every tensor byte, however the model is named or split. The first call
    for a file reads all of it."""
    digest = hashlib.sha256(describe(file))
    digests = [part.digests(file.hash_folder) for part in file.parts]
    for _, weight in sorted(file.weights.items()):
        for piece in pieces_of(weight):
            digest.update(digests[weight.part][piece])
    return digest.hexdigest()


def describe(file: GGUFFile) -> bytes:
    """What the header says about the computation."""
    prefix = f"{file.architecture}."
    settings = {key: value for key, value in file.metadata.items() if key.startswith(prefix)}
    tensors = [(name, w.type, w.shape) for name, w in sorted(file.weights.items())]
    return json.dumps([file.architecture, settings, tensors], sort_keys=True).encode()


def is_sampled(file: GGUFFile) -> bool:
    """Whether `fingerprint` leaves some bytes out."""
    weights = list(file.weights.values())
    return sum(w.nbytes for w in _windows(weights)) < sum(w.nbytes for w in weights)


def fingerprint(file: GGUFFile, reader: WeightReader | None = None) -> str:
    """It tells fine-tunes apart, but may miss an edit of a few rows: never trust state by it alone.
    `reader` may supply the bytes."""
    weights = [file.weights[name] for name in sorted(file.weights)]
    digest = hashlib.sha256(describe(file))
    for window in _windows(weights):
        out = memoryview(bytearray(window.nbytes))
        (reader or file).read_into(window, out)
        digest.update(out)
    return digest.hexdigest()


def _windows(weights: list[Weight]) -> Iterator[Weight]:
    large = [weight for weight in weights if weight.nbytes > SMALL_BYTES]
    if not large or sum(weight.nbytes for weight in weights) <= SAMPLE_BYTES:
        yield from weights
        return
    counts = _window_counts(large)
    size = max(SAMPLE_BYTES // sum(counts.values()), LEAST_WINDOW_BYTES)
    for weight in weights:
        count = counts.get(weight.name)
        if count is None or count * size >= weight.nbytes:
            yield weight
            continue
        # Tensors of one shape are sampled at different rows and experts.
        shift = zlib.crc32(weight.name.encode()) % (weight.nbytes // count - size + 1)
        for index in range(count):
            offset = weight.offset + index * weight.nbytes // count + shift
            yield replace(weight, type="I8", shape=(size,), nbytes=size, offset=offset)


def _window_counts(weights: list[Weight]) -> dict[str, int]:
    """At least one for each tensor and, if that stays quick, equally many for each expert."""
    total = sum(weight.nbytes for weight in weights)
    experts = {weight.name: weight.shape[0] for weight in weights if len(weight.shape) == 3}
    if sum(experts.values()) > MAX_EXPERT_WINDOWS:
        experts = {}
    counts = {}
    for weight in weights:
        stretches = experts.get(weight.name, 1)
        counts[weight.name] = stretches * max(1, WINDOWS * weight.nbytes // total // stretches)
    return counts


def pieces_of(weight: Weight) -> list[range]:
    """Its bytes in the file, as they are hashed. No piece spans two tensors, so a model's hash does
    not depend on how it is split."""
    end = weight.offset + weight.nbytes
    return [range(at, min(at + PIECE_BYTES, end)) for at in range(weight.offset, end, PIECE_BYTES)]
