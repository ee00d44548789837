"""A model's identity: quick on a huge file, yet it tells two fine-tunes apart.

Stored snapshots are bound to it. Any change here, to a constant too, orphans them all.
"""

import hashlib
import json
import zlib
from collections.abc import Iterator
from dataclasses import replace

from ..core.weights import Weight, WeightReader
from .gguf_file import GGUFFile

SAMPLE_BYTES = 32 << 20
SMALL_BYTES = 64 << 10  # such a tensor is read whole
WINDOWS = 2048  # shared out by size; each is a seek on a cold disk
MAX_EXPERT_WINDOWS = 8192  # with more experts than this, a window in each would take too long
LEAST_WINDOW_BYTES = 512


def fingerprint(file: GGUFFile, reader: WeightReader | None = None) -> str:
    """Of what the model computes, however it is named or split. `reader` may supply the bytes."""
    weights = [file.weights[name] for name in sorted(file.weights)]
    prefix = f"{file.architecture}."
    settings = {key: value for key, value in file.metadata.items() if key.startswith(prefix)}
    tensors = [(weight.name, weight.type, weight.shape) for weight in weights]
    described = json.dumps([file.architecture, settings, tensors], sort_keys=True)
    digest = hashlib.sha256(described.encode())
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
