"""Two digests of a model: a hash of all its bytes, and a quick fingerprint of samples of them.

Stored files are found by these. Any change here, to a constant too, orphans them all.
"""

import hashlib
import json
import zlib
from collections.abc import Iterator
from dataclasses import replace

from ..core.weights import Weight, WeightReader
from .gguf_file import GGUFFile
from .part import pieces_of

SAMPLE_BYTES = 32 << 20
SMALL_BYTES = 64 << 10  # such a tensor is read whole
WINDOWS = 2048  # shared out by size; each is a seek on a cold disk
MAX_EXPERT_WINDOWS = 8192  # with more experts than this, a window in each would take too long
LEAST_WINDOW_BYTES = 512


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
