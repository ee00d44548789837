"""The header of one GGUF file: its metadata, and where its tensors lie.

`gguf.GGUFReader` takes tens of seconds and gigabytes on a large vocabulary, hence this reader.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT

from ..core.errors import ModelError
from ..core.tensor_types import TENSOR_TYPES
from ..core.weights import Weight
from .cursor import Cursor, Read
from .foreign import SNIFF_BYTES, describe_foreign

VERSIONS = (2, 3)
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 18
MAX_DIMENSIONS = 4

TYPES_BY_NUMBER = {kind.number: kind for kind in TENSOR_TYPES.values()}
UNSUPPORTED_TYPE_NAMES = {
    4: "Q4_2",
    5: "Q4_3",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
} | {kind.value: kind.name for kind in GGML_QUANT_SIZES if kind.name not in TENSOR_TYPES}


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    weights: dict[str, Weight]


def read_header(read: Read, size: int, name: str, part: int = 0) -> Header:
    """Parse and check a file of `size` bytes. `name` is what messages call it."""
    start = read(0, SNIFF_BYTES)[:SNIFF_BYTES]
    if not start.startswith(b"GGUF"):
        raise ModelError(f"{name} {describe_foreign(start)}")
    cursor = Cursor(read, size, name)
    cursor.take(4)
    _check_version(cursor)
    tensor_count, key_count = cursor.u64(), cursor.u64()
    if tensor_count > MAX_TENSORS or key_count > MAX_KEYS:
        raise cursor.damaged(f"it claims {tensor_count:,} tensors and {key_count:,} keys")
    metadata = _read_metadata(cursor, key_count)

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.damaged(f"its alignment, {alignment!r:.40}, is not a power of two")
    relative = [_read_weight(cursor, alignment) for _ in range(tensor_count)]
    data_start = cursor.position + -cursor.position % alignment

    weights: dict[str, Weight] = {}
    for weight in relative:
        if weight.name in weights:
            raise cursor.damaged(f"tensor {weight.name!r:.80} appears twice")
        weights[weight.name] = replace(weight, part=part, offset=data_start + weight.offset)
    _check_extents(cursor, sorted(weights.values(), key=lambda weight: weight.offset))
    return Header(metadata, weights)


def _check_version(cursor: Cursor) -> None:
    raw = cursor.take(4)
    if int.from_bytes(raw, "big") in VERSIONS:
        raise ModelError(f"{cursor.name} is a big-endian GGUF. Download the little-endian one.")
    if (version := int.from_bytes(raw, "little")) not in VERSIONS:
        remedy = "Download a newer file" if version < VERSIONS[0] else "Upgrade layershift"
        raise ModelError(
            f"{cursor.name} is GGUF version {version}; versions 2 and 3 are supported. {remedy}."
        )


def _read_metadata(cursor: Cursor, count: int) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for _ in range(count):
        key = cursor.string()
        if key in metadata:
            raise cursor.damaged(f"key {key!r:.80} appears twice")
        metadata[key] = cursor.value(cursor.u32())
    return metadata


def _read_weight(cursor: Cursor, alignment: int) -> Weight:
    """The next tensor's description; its offset counts from the start of the data."""
    name, rank = cursor.string(), cursor.u32()
    tensor = f"tensor {name!r:.80}"
    if rank > MAX_DIMENSIONS:
        raise cursor.damaged(f"{tensor} has {rank} dimensions")
    shape = tuple(reversed([cursor.u64() for _ in range(rank)])) or (1,)
    type_id, offset = cursor.u32(), cursor.u64()
    if type_id not in TYPES_BY_NUMBER:
        raise ModelError(
            f"{cursor.name} holds {tensor} in the unsupported type "
            f"{UNSUPPORTED_TYPE_NAMES.get(type_id, type_id)}. Use a file made of these: "
            f"{', '.join(sorted(TENSOR_TYPES))}."
        )
    kind = TYPES_BY_NUMBER[type_id]
    block = kind.columns
    if 0 in shape:
        raise cursor.damaged(f"{tensor} has a dimension of zero")
    if shape[-1] % block:
        raise cursor.damaged(
            f"{tensor} has rows of {shape[-1]}, no multiple of {kind.name}'s block of {block}"
        )
    if offset % alignment:
        raise cursor.damaged(f"{tensor} is not aligned to {alignment} bytes")
    return Weight(name, kind.name, shape, kind.bytes_of(math.prod(shape)), offset=offset)


def _check_extents(cursor: Cursor, in_file_order: list[Weight]) -> None:
    for first, second in pairwise(in_file_order):
        if first.offset + first.nbytes > second.offset:
            raise cursor.damaged(f"tensors {first.name!r:.80} and {second.name!r:.80} overlap")
    needed = max((weight.offset + weight.nbytes for weight in in_file_order), default=0)
    if needed > cursor.file_size:
        raise ModelError(
            f"{cursor.name} is truncated: it has {cursor.file_size:,} of {needed:,} bytes. "
            "Let the download finish, or download it again."
        )
