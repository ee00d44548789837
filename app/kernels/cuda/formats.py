"""The tensor types, and how their weights lie on a card.

Float matrices lie as in the file. Quantized ones lie in panels: `PANEL` rows, interleaved field by
field, so a field at byte `offset` of a block in the file is at `offset * PANEL` here, once for each
row. That aligns every field, and one 16-byte load fetches the same word of four rows.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...core.weights import Weight
from ..dequantize import Bytes

PANEL = 16


class Format(NamedTuple):
    columns: int  # of a block
    nbytes: int
    head: int = 0  # bytes of 16-bit fields (or one of 8 bits) before the 32-bit words
    tail: int = 0  # and after them
    gap: int = 16  # columns between the two runs of 16 that a decoder takes from the same words

    def fields(self) -> list[tuple[int, int, int]]:
        """The first byte, the end and the field size of each stretch of a block."""
        end = self.nbytes - self.tail
        stretches = (0, self.head, min(self.head, 2)), (self.head, end, 4), (end, self.nbytes, 2)
        return [(start, stop, size) for start, stop, size in stretches if start < stop]


QUANTIZED = {
    "Q8_0": Format(32, 34, head=2),
    "Q4_0": Format(32, 18, head=2),
    "Q4_1": Format(32, 20, head=4),
    "Q5_0": Format(32, 22, head=2),
    "Q5_1": Format(32, 24, head=4),
    "Q2_K": Format(256, 84, tail=4, gap=32),
    "Q3_K": Format(256, 110, tail=2, gap=32),
    "Q4_K": Format(256, 144, head=4, gap=32),
    "Q5_K": Format(256, 176, head=4, gap=32),
    "Q6_K": Format(256, 210, tail=2, gap=64),
    "IQ4_NL": Format(32, 18, head=2),
    "IQ4_XS": Format(256, 136, head=4),
    "MXFP4": Format(32, 17, head=1),
    "NVFP4": Format(64, 36),
    "Q1_0": Format(128, 18, head=2),
    "Q2_0": Format(64, 18, head=2),
    "TQ1_0": Format(256, 54, tail=2),
    "TQ2_0": Format(256, 66, tail=2, gap=32),
    "IQ1_S": Format(256, 50, head=2),
    "IQ1_M": Format(256, 56),
    "IQ2_XXS": Format(256, 66, head=2),
    "IQ2_XS": Format(256, 74, head=2),
    "IQ2_S": Format(256, 82, head=2),
    "IQ3_XXS": Format(256, 98, head=2),
    "IQ3_S": Format(256, 110, head=2),
}

# What the sixteen codes of a non-linear type stand for. Those of FP4 are doubled, to be whole.
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def panel_rows(weight: Weight) -> int:
    return PANEL if weight.type in QUANTIZED else 1


def packed_bytes(weight: Weight) -> int:
    rows = panel_rows(weight)
    return -(-weight.rows // rows) * rows * weight.row_bytes


def pack(rows: Bytes, type: str) -> Bytes:
    """[rows, bytes] as in the file, to flat bytes as on a card. NumPy copies without the GIL."""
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
