"""The layout of each tensor type in GPU memory, and the codebooks of the IQ types.

Float matrices keep the file's layout. Quantized ones are packed in panels: `PANEL` rows that are
interleaved field by field. A field at byte `offset` of a block in the file is at `offset * PANEL`
here, once for each row. So every field is aligned, and a 16-byte load fetches a word of four rows.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.weights import CODEBOOK_TYPES, Weight
from ..dequantize import Bytes, codebook

PANEL = 16


class PackedFormat(NamedTuple):
    columns: int  # of a block
    nbytes: int
    head: int = 0  # bytes of 16-bit fields (or one of 8 bits) before the 32-bit words
    tail: int = 0  # and after them
    gap: int = 16  # columns between the two runs of 16 that are stored in the same words

    def fields(self) -> list[tuple[int, int, int]]:
        """The first byte, the end and the field size of each section of a block."""
        end = self.nbytes - self.tail
        sections = (0, self.head, min(self.head, 2)), (self.head, end, 4), (end, self.nbytes, 2)
        return [(start, stop, size) for start, stop, size in sections if start < stop]


QUANTIZED = {
    "Q8_0": PackedFormat(32, 34, head=2),
    "Q4_0": PackedFormat(32, 18, head=2),
    "Q4_1": PackedFormat(32, 20, head=4),
    "Q5_0": PackedFormat(32, 22, head=2),
    "Q5_1": PackedFormat(32, 24, head=4),
    "Q2_K": PackedFormat(256, 84, tail=4, gap=32),
    "Q3_K": PackedFormat(256, 110, tail=2, gap=32),
    "Q4_K": PackedFormat(256, 144, head=4, gap=32),
    "Q5_K": PackedFormat(256, 176, head=4, gap=32),
    "Q6_K": PackedFormat(256, 210, tail=2, gap=64),
    "IQ4_NL": PackedFormat(32, 18, head=2),
    "IQ4_XS": PackedFormat(256, 136, head=4),
    "MXFP4": PackedFormat(32, 17, head=1),
    "NVFP4": PackedFormat(64, 36),
    "Q1_0": PackedFormat(128, 18, head=2),
    "Q2_0": PackedFormat(64, 18, head=2),
    "TQ1_0": PackedFormat(256, 54, tail=2),
    "TQ2_0": PackedFormat(256, 66, tail=2, gap=32),
    "IQ1_S": PackedFormat(256, 50, head=2),
    "IQ1_M": PackedFormat(256, 56),
    "IQ2_XXS": PackedFormat(256, 66, head=2),
    "IQ2_XS": PackedFormat(256, 74, head=2),
    "IQ2_S": PackedFormat(256, 82, head=2),
    "IQ3_XXS": PackedFormat(256, 98, head=2),
    "IQ3_S": PackedFormat(256, 110, head=2),
}

# The values of a non-linear type's sixteen codes. Those of FP4 are doubled, to be integers.
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def panel_rows(weight: Weight) -> int:
    return PANEL if weight.type in QUANTIZED else 1


def packed_bytes(weight: Weight) -> int:
    rows = panel_rows(weight)
    return -(-weight.rows // rows) * rows * weight.row_bytes


def pack(rows: Bytes, type: str) -> Bytes:
    """Pack [rows, bytes] from the file into flat bytes for a GPU. NumPy copies without the GIL."""
    if type not in QUANTIZED:
        return rows.reshape(-1)
    format = QUANTIZED[type]
    if missing := -len(rows) % PANEL:
        rows = np.pad(rows, ((0, missing), (0, 0)))
    blocks = rows.reshape(len(rows) // PANEL, PANEL, -1, format.nbytes)
    panels = np.empty((len(blocks), blocks.shape[2], format.nbytes * PANEL), np.uint8)
    for start, stop, size in format.fields():
        fields = blocks[..., start:stop].view(f"u{size}").transpose(0, 2, 3, 1)
        panels[..., start * PANEL : stop * PANEL].view(f"u{size}").reshape(fields.shape)[:] = fields
    return panels.reshape(-1)


@cache
def codebook_on(device: torch.device, type: str) -> Tensor | None:
    """The type's codebook as [entry, column] bytes, or None if the type has none.

    IQ1's values of -1, 0 and 1 are raised by one. The first call uploads and synchronizes, so the
    warm-up makes it, before any step or graph capture.
    """
    if type not in CODEBOOK_TYPES:
        return None
    values = codebook(type) + type.startswith("IQ1")
    return torch.from_numpy(values.astype(np.uint8)).to(device)
