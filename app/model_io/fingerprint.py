"""Two digests of a model: a hash of all its bytes, and a quick fingerprint of samples of them.

Stored files are found by these digests. Any change here, even to a constant, orphans them all.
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

_FORMAT = 1  # of the files that cache the pieces' hashes
_PIECE_BYTES = 16 << 20  # tensors are hashed in such pieces. Changing it needs a new _FORMAT

_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_500_000_000  # some file systems count in 2 s

# The fingerprint reads about SAMPLE_BYTES, in windows that are spread over the tensors.
SAMPLE_BYTES = 32 << 20
SMALL_BYTES = 64 << 10  # a tensor up to this size is read whole
WINDOWS = 2048  # divided among the tensors by size; each is a seek on a cold disk
_MAX_EXPERT_WINDOWS = 8192  # with more experts than this, a window in each would take too long
_MIN_WINDOW_BYTES = 512


class Stamp(NamedTuple):
    """A file's identity and times. Any write changes it, and so do `touch`, `chmod` and renames."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, descriptor: int) -> Stamp:
        status = os.fstat(descriptor)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def is_settled(self) -> bool:
        """Whether the file system's clock has ticked since, so that a write would change it."""
        tick = _TICK_NS if self.ctime_ns % 10**9 else _COARSE_TICK_NS
        return abs(time.time_ns() - self.ctime_ns) > tick


class _StoredHashes(msgspec.Struct):
    format: int
    stamp: Stamp
    digests: list[bytes]


def content_hash(file: GGUFFile) -> str:
    """Hash the settings and every tensor byte, however the model is named or split. The first call
    for a file reads all of it."""
    digest = hashlib.sha256(describe(file))
    digests = [part.digests(file.hash_folder) for part in file.parts]
    for _, weight in sorted(file.weights.items()):
        for piece in pieces_of(weight):
            digest.update(digests[weight.part][piece])
    return digest.hexdigest()


def fingerprint(file: GGUFFile, reader: WeightReader | None = None) -> str:
    """Hash the settings and samples of the tensors, read from `reader` if there is one. It tells
    fine-tunes apart but may miss an edit of a few rows, so never reuse KV by it alone."""
    weights = [file.weights[name] for name in sorted(file.weights)]
    digest = hashlib.sha256(describe(file))
    for window in _windows(weights):
        out = memoryview(bytearray(window.nbytes))
        (reader or file).read_into(window, out)
        digest.update(out)
    return digest.hexdigest()


def is_sampled(file: GGUFFile) -> bool:
    """Whether `fingerprint` leaves some bytes out."""
    weights = list(file.weights.values())
    return sum(w.nbytes for w in _windows(weights)) < sum(w.nbytes for w in weights)


def describe(file: GGUFFile) -> bytes:
    """Serialize the parts of the header that affect the computation."""
    prefix = f"{file.architecture}."
    settings = {key: value for key, value in file.metadata.items() if key.startswith(prefix)}
    tensors = [(name, w.type, w.shape) for name, w in sorted(file.weights.items())]
    return json.dumps([file.architecture, settings, tensors], sort_keys=True).encode()


def pieces_of(weight: Weight) -> list[range]:
    """Cut a tensor's bytes into the ranges that are hashed. No piece spans two tensors, so a
    model's hash does not depend on how it is split."""
    end = weight.offset + weight.nbytes
    return [
        range(at, min(at + _PIECE_BYTES, end)) for at in range(weight.offset, end, _PIECE_BYTES)
    ]


def recall(folder: Path, stamp: Stamp) -> list[bytes]:
    """Load the cached piece hashes of the file with exactly this stamp, if there are any."""
    with suppress(OSError, msgspec.DecodeError):
        stored = msgspec.json.decode(_path(folder, stamp).read_bytes(), type=_StoredHashes)
        if (stored.format, stored.stamp) == (_FORMAT, stamp):
            return stored.digests
    return []


def remember(folder: Path, stamp: Stamp, digests: list[bytes]) -> None:
    """Cache the hashes of a file's pieces. If that fails, the next start hashes it again."""
    with suppress(ModelError), atomically(_path(folder, stamp)) as temp:
        temp.write_bytes(msgspec.json.encode(_StoredHashes(_FORMAT, stamp, digests)))


def _path(folder: Path, stamp: Stamp) -> Path:
    return folder / f"{stamp.inode}-{stamp.size}.json"


def _windows(weights: list[Weight]) -> Iterator[Weight]:
    large = [weight for weight in weights if weight.nbytes > SMALL_BYTES]
    if not large or sum(weight.nbytes for weight in weights) <= SAMPLE_BYTES:
        yield from weights
        return
    counts = _window_counts(large)
    size = max(SAMPLE_BYTES // sum(counts.values()), _MIN_WINDOW_BYTES)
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
    """Give each tensor at least one window and, if that stays quick, each expert equally many."""
    total = sum(weight.nbytes for weight in weights)
    experts = {weight.name: weight.shape[0] for weight in weights if len(weight.shape) == 3}
    if sum(experts.values()) > _MAX_EXPERT_WINDOWS:
        experts = {}
    counts = {}
    for weight in weights:
        strata = experts.get(weight.name, 1)
        counts[weight.name] = strata * max(1, WINDOWS * weight.nbytes // total // strata)
    return counts
