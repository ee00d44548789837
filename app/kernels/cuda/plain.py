"""Rows of a packed matrix in plain torch, for a card without Triton. Nothing waits for the card."""

from __future__ import annotations

import torch
from torch import Tensor

from ...core.weights import Weight
from .formats import IQ4_LEVELS, MXFP4_LEVELS, PANEL, QUANTIZED

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def look_up(weight: Weight, data: Tensor, rows: Tensor) -> Tensor:
    if weight.type in _FLOATS:
        return data.view(_FLOATS[weight.type]).view(weight.rows, -1).index_select(0, rows).float()
    format = QUANTIZED[weight.type]
    panels = data.view(-1, weight.columns // format.columns, format.nbytes * PANEL)
    stretches = (
        panels[..., start * PANEL : stop * PANEL].unflatten(2, (-1, PANEL, size))
        for start, stop, size in format.fields()
    )
    blocks = torch.cat([s[rows // PANEL, :, :, rows % PANEL].flatten(2) for s in stretches], 2)
    return _decode(weight.type, blocks.flatten(0, 1)).reshape(len(rows), weight.columns)


def _decode(type: str, b: Tensor) -> Tensor:
    """[block, bytes] as in the file, to [block, columns]."""
    match type:
        case "Q8_0":
            return _half(b, 0) * b[:, 2:].view(torch.int8)
        case "Q4_0":
            return _half(b, 0) * (_bits(b[:, 2:], 4, 16) - 8)
        case "Q4_1":
            return _half(b, 0) * _bits(b[:, 4:], 4, 16) + _half(b, 2)
        case "Q5_0":
            return _half(b, 0) * (_bits(b[:, 6:], 4, 16) + 16 * _bits(b[:, 2:6], 1, 1) - 16)
        case "Q5_1":
            codes = _bits(b[:, 8:], 4, 16) + 16 * _bits(b[:, 4:8], 1, 1)
            return _half(b, 0) * codes + _half(b, 2)
        case "Q2_K":
            scales, mins = _bits(b[:, :16], 4, 16).chunk(2, 1)
            return _runs(_bits(b[:, 16:80], 2, 32), _half(b, 80) * scales, _half(b, 82) * mins)
        case "Q3_K":
            scales = _bits(b[:, 96:104], 4, 8) + 16 * _bits(b[:, 104:108], 2, 4) - 32
            codes = _bits(b[:, 32:96], 2, 32) + 4 * _bits(b[:, :32], 1, 32) - 4
            return _runs(codes, _half(b, 108) * scales)
        case "Q4_K":
            return _runs(_bits(b[:, 16:], 4, 32), *_six_bit_scales(b))
        case "Q5_K":
            codes = _bits(b[:, 48:], 4, 32) + 16 * _bits(b[:, 16:48], 1, 32)
            return _runs(codes, *_six_bit_scales(b))
        case "Q6_K":
            codes = _bits(b[:, :128], 4, 64) + 16 * _bits(b[:, 128:192], 2, 32) - 32
            return _runs(codes, _half(b, 208) * b[:, 192:208].view(torch.int8))
        case "IQ4_NL":
            return _half(b, 0) * _levels(IQ4_LEVELS, _bits(b[:, 2:], 4, 16))
        case "IQ4_XS":
            scales = _bits(b[:, 4:8], 4, 1) + 16 * _bits(b[:, 2:4], 2, 1) - 32
            return _runs(_levels(IQ4_LEVELS, _bits(b[:, 8:], 4, 16)), _half(b, 0) * scales)
        case _:
            return torch.exp2(b[:, :1] - 128.0) * _levels(MXFP4_LEVELS, _bits(b[:, 1:], 4, 16))


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].flatten().clone().view(torch.float16).float()[:, None]


def _bits(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes give their lowest `bits` bits, then their next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.int16, device=packed.device)[:, None]
    runs = packed.reshape(len(packed), packed.shape[1] // run, 1, run)
    return (runs >> shifts & (1 << bits) - 1).flatten(1)


def _runs(codes: Tensor, scales: Tensor, mins: Tensor | None = None) -> Tensor:
    scaled: Tensor = codes.unflatten(1, (scales.shape[1], -1)) * scales[..., None]
    return (scaled if mins is None else scaled - mins[..., None]).flatten(1)


def _six_bit_scales(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales, mins, rest = blocks[:, 4:16].chunk(3, 1)
    return (
        _half(blocks, 0) * torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1),
        _half(blocks, 2) * torch.cat([mins & 63, rest >> 4 | mins >> 6 << 4], 1),
    )


def _levels(levels: tuple[int, ...], codes: Tensor) -> Tensor:
    """The table travels as two numbers, since uploading a tensor would wait for the card."""
    low, high = (
        int.from_bytes(bytes(level & 255 for level in half), "little", signed=True)
        for half in (levels[:8], levels[8:])
    )
    return (torch.where(codes < 8, low, high) >> 8 * (codes & 7)).to(torch.int8)
