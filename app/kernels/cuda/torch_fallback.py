"""Plain torch kernels on the GPU's weight layout, for when Triton is missing or cannot be used."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from ...core.kv_spec import NO_SLOT
from ...core.weights import Weight
from ..reference import experts as reference
from ..reference.operands import Table, TorchBatch
from .formats import FP4_LEVELS, IQ4_LEVELS, PANEL, QUANTIZED, codebook_on

if TYPE_CHECKING:
    from .weights import DeviceStack

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def look_up(weight: Weight, data: Tensor, rows: Tensor) -> Tensor:
    """Dequantize rows of a packed matrix, without synchronizing with the GPU."""
    if weight.type in _FLOATS:
        return data.view(_FLOATS[weight.type]).view(weight.rows, -1).index_select(0, rows).float()
    if weight.type == "F8_E4M3":
        return _e4m3(data.view(weight.rows, -1).index_select(0, rows))
    format = QUANTIZED[weight.type]
    panels = data.view(-1, weight.columns // format.columns, format.nbytes * PANEL)
    sections = (
        panels[..., start * PANEL : stop * PANEL].unflatten(2, (-1, PANEL, size))
        for start, stop, size in format.fields()
    )
    blocks = torch.cat([s[rows // PANEL, :, :, rows % PANEL].flatten(2) for s in sections], 2)
    return _dequantize(weight.type, blocks.flatten(0, 1)).reshape(len(rows), weight.columns)


def experts(
    batch: TorchBatch, x: Tensor, routing: Tensor, stack: DeviceStack, **others: Any
) -> Tensor:
    """Run the reference kernel, but accept a wave and count heat, as the Triton kernel does."""
    chosen, weights = routing.chunk(2, 1)
    numbers, tables = chosen.long(), cast("Sequence[Sequence[Table]]", stack)
    if stack.heat is not None:
        is_real = batch.slots[batch.chunks[: len(x)], None] != NO_SLOT
        stack.heat.index_add_(0, numbers.flatten(), is_real.expand_as(numbers).flatten().long())
    if isinstance(stack.experts, Tensor):  # all experts are resident
        return reference.experts(batch, x, routing, tables, **others)
    # Each assignment to an expert of the wave is treated as a token that uses one expert.
    tokens, ranks = torch.where(stack.addresses[numbers] != 0)
    single = torch.stack([chosen[tokens, ranks], weights[tokens, ranks]], 1)
    results = x.new_zeros(*chosen.shape, x.shape[1])
    results[tokens, ranks] = reference.experts(batch, x[tokens], single, tables, **others)
    return results.sum(1)


def _dequantize(type: str, b: Tensor) -> Tensor:
    """Convert [block, bytes] in the file's layout to [block, columns]."""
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
        case "MXFP4":
            return torch.exp2(b[:, :1] - 128.0) * _levels(FP4_LEVELS, _bits(b[:, 1:], 4, 16))
        case "NVFP4":
            scales = _e4m3(b[:, :4].masked_fill(b[:, :4] == 0x7F, 0) & 0x7F) / 2
            return _runs(_levels(FP4_LEVELS, _bits(b[:, 4:], 4, 8)), scales)
        case "Q1_0":
            return _half(b, 0) * (2 * _bits(b[:, 2:], 1, 1) - 1)
        case "Q2_0":
            return _half(b, 0) * (_bits(b[:, 2:], 2, 1) - 1)
        case "TQ1_0":
            digits = _digits(b[:, :32], 5), _digits(b[:, 32:48], 5), _digits(b[:, 48:52], 4)
            return _half(b, 52) * (torch.cat(digits, 1) - 1)
        case "TQ2_0":
            return _half(b, 64) * (_bits(b[:, :64], 2, 32) - 1)
        case "IQ1_S" | "IQ1_M":
            return _dequantize_iq1(type, b)
        case _:
            return _dequantize_signed_iq(type, b)


def _dequantize_iq1(type: str, b: Tensor) -> Tensor:
    if type == "IQ1_S":
        fields = _numbers(b[:, 34:], 2)
        low, high = b[:, 2:34], _split(fields, 3, 4)
        is_lowered = (fields >> 15)[..., None].expand(-1, -1, 4).flatten(1)
        scales = _half(b, 0) * (2 * (fields >> 12 & 7) + 1)
    else:
        nibbles, fields = _bits(b[:, 32:48], 4, 1), _numbers(b[:, 48:], 2)
        low, high, is_lowered = b[:, :32], nibbles & 7, nibbles >> 3
        half = (b[:, 49::4] >> 4) | (b[:, 51::4] & 0xF0)
        scales = _half(half, 0) * (2 * _split(fields, 3, 4) + 1)
    values = _entries(type, low + 256 * high.int()).unflatten(1, (-1, 8)) - 1.0
    return _runs((values + (0.125 - 0.25 * is_lowered)[..., None]).flatten(1), scales)


def _dequantize_signed_iq(type: str, b: Tensor) -> Tensor:
    """IQ2 and IQ3: magnitudes from the codebook, a sign for each, and odd scales."""
    unit = {"IQ3_XXS": 0.25, "IQ3_S": 1.0}.get(type, 0.125)
    if type == "IQ2_XXS":
        indices, rest = (x.flatten(1) for x in b[:, 2:].unflatten(1, (8, 2, 4)).unbind(2))
        signs, steps = _seven_signs(_split(_numbers(rest, 4), 7, 4)), rest[:, 3::4] >> 4
    elif type == "IQ3_XXS":
        indices, rest = b[:, 2:66], b[:, 66:]
        signs, steps = _seven_signs(_split(_numbers(rest, 4), 7, 4)), rest[:, 3::4] >> 4
    elif type == "IQ2_XS":
        both = _numbers(b[:, 2:66], 2)
        indices, signs, steps = both & 511, _seven_signs(both >> 9), _bits(b[:, 66:], 4, 1)
    elif type == "IQ2_S":
        indices = b[:, 2:34] + 256 * _bits(b[:, 66:74], 2, 1)
        signs, steps = _bits(b[:, 34:66], 1, 1), _bits(b[:, 74:], 4, 1)
    else:
        indices = b[:, 2:66] + 256 * _bits(b[:, 66:74], 1, 1)
        signs, steps = _bits(b[:, 74:106], 1, 1), _bits(b[:, 106:], 4, 1)
    return _runs(_entries(type, indices) * (1 - 2 * signs), _half(b, 0) * unit * (2 * steps + 1))


def _entries(type: str, indices: Tensor) -> Tensor:
    codebook = codebook_on(indices.device, type)
    assert codebook is not None
    return codebook.index_select(0, indices.flatten().int()).view(len(indices), -1)


def _numbers(packed: Tensor, size: int) -> Tensor:
    """Little-endian numbers of `size` bytes."""
    shifts = torch.arange(0, 8 * size, 8, device=packed.device)
    return (packed.reshape(len(packed), -1, size).long() << shifts).sum(2)


def _split(numbers: Tensor, bits: int, count: int) -> Tensor:
    """The lowest `count` fields of `bits` bits of each number."""
    shifts = torch.arange(0, bits * count, bits, device=numbers.device)
    return (numbers[..., None] >> shifts & (1 << bits) - 1).flatten(1)


def _seven_signs(numbers: Tensor) -> Tensor:
    """Each number's seven bits, and an eighth that makes their parity even."""
    seven = _split(numbers, 1, 7).unflatten(1, (-1, 7))
    return torch.cat([seven, seven.sum(2, keepdim=True) % 2], 2).flatten(1)


def _digits(packed: Tensor, count: int) -> Tensor:
    """Read each byte as a fraction of 256, and list all first digits in base 3, then the next."""
    return torch.cat([(packed * 3**digit).int() * 3 >> 8 for digit in range(count)], 1)


def _e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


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
    """Look up 4-bit codes in a table held in two integers, since an upload would synchronize."""
    low, high = (
        int.from_bytes(bytes(level & 255 for level in half), "little", signed=True)
        for half in (levels[:8], levels[8:])
    )
    return (torch.where(codes < 8, low, high) >> 8 * (codes & 7)).to(torch.int8)
