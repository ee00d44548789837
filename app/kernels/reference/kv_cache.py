"""Reads and writes keys and values in any cache type. core/kv_layout.py describes the pages."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.kv_layout import PAGE_ROWS, HeadLayout, HeadPart

_LARGEST = 65504  # of float16

Rows = tuple[Tensor, Tensor]  # page numbers, and rows within those pages


class KVView:
    """The keys or the values of a cache's pages. Its numbers are [..., head, column]."""

    def __init__(self, pages: Tensor, layout: HeadLayout, size: int, is_keys: bool) -> None:
        self._part = part = layout.keys if is_keys else layout.values
        self._size, self._is_keys = size, is_keys
        self._heads = pages.unflatten(1, (-1, layout.nbytes))
        if part.bits < 8:
            self._codes = self._view(part.codes, part.columns // 2, torch.uint8, is_keys)
        else:
            dtype = {8: torch.int8, 16: torch.float16, 32: torch.float32}[part.bits]
            self._codes = self._view(part.codes, size, dtype, is_keys)

    def write(self, where: Rows, x: Tensor) -> None:
        part, size = self._part, self._size
        if not part.run:
            largest = torch.finfo(self._codes.dtype).max
            self._codes[where] = x.clamp(-largest, largest).to(self._codes.dtype)
            return
        if part.bits == 8:
            runs = pad(x, (0, -size % part.run)).unflatten(-1, (-1, part.run))
            self._scales[where] = scales = runs.abs().amax(-1) / 127
            codes = (runs / scales[..., None].clamp(min=1e-30)).round()
            self._codes[where] = codes.flatten(-2)[..., :size].to(torch.int8)
            return
        codes, scales = _quantize(pad(hadamard(x), (0, part.columns - size)), part)
        self._scales[where] = scales
        if part.bits == 5:
            lowest = (codes & 1).unflatten(-1, (-1, 8)) << torch.arange(8, device=x.device)
            self._lowest_bits[where], codes = lowest.sum(-1).to(torch.uint8), codes >> 1
        low, high = (codes & 15).unflatten(-1, (-1, 2, 16)).unbind(-2)
        self._codes[where] = (low | high << 4).flatten(-2).to(torch.uint8)

    def read(self, where: Rows) -> Tensor:
        part, codes = self._part, self._codes[where]
        if not part.run:
            return codes.float()
        if part.bits < 8:
            pairs = codes.unflatten(-1, (-1, 16)).long()
            codes = (torch.stack([pairs & 15, pairs >> 4], -2).flatten(-3) ^ 8) - 8
        if part.bits == 5:
            bits = self._lowest_bits[where][..., None] >> torch.arange(8, device=codes.device)
            codes = 2 * codes + (bits & 1).flatten(-2)
        scales = self._scales[where].float()
        each = scales[..., None].expand(*scales.shape, part.run).flatten(-2)
        x = codes[..., : self._size] * each[..., : self._size]
        return hadamard(x) if part.bits < 8 else x

    @property
    def _scales(self) -> Tensor:
        part = self._part
        dtype = torch.float32 if part.bits == 8 else torch.float16
        return self._view(part.scales, -(-part.columns // part.run), dtype, by_column=True)

    @property
    def _lowest_bits(self) -> Tensor:
        start = self._part.codes + PAGE_ROWS * self._part.columns // 2
        return self._view(start, self._part.columns // 8, torch.uint8, self._is_keys)

    def _view(self, start: int, count: int, dtype: torch.dtype, by_column: bool) -> Tensor:
        """View `count` elements of each row as [page, row, head, element]."""
        flat = self._heads[..., start : start + PAGE_ROWS * count * dtype.itemsize].view(dtype)
        if by_column:
            return flat.unflatten(2, (count, PAGE_ROWS)).permute(0, 3, 1, 2)
        return flat.unflatten(2, (PAGE_ROWS, count)).transpose(1, 2)


def hadamard(x: Tensor) -> Tensor:
    """Multiply each row by an orthogonal Hadamard matrix, which is its own inverse.

    It works in blocks of the largest power of two that divides the row.
    """
    block = x.shape[-1] & -x.shape[-1]
    for stage in range(block.bit_length() - 1):
        a, b = x.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
    return x * float(block**-0.5)


def _quantize(x: Tensor, part: HeadPart) -> tuple[Tensor, Tensor]:
    """Give each run's extreme the lowest code, and then fit the scale to the codes."""
    runs, half = x.unflatten(-1, (-1, part.run)), 1 << part.bits - 1
    most, least = runs.amax(-1, keepdim=True), runs.amin(-1, keepdim=True)
    extreme = torch.where(most >= -least, most, least)
    inverse = torch.where(extreme.abs() > 1e-30, -half / extreme, 0)
    codes = (runs * inverse).round().clamp(max=half - 1)
    scales = (runs * codes).sum(-1) / (codes * codes).sum(-1).clamp(min=1)
    return codes.flatten(-2).long(), scales.clamp(-_LARGEST / half, _LARGEST / half).half()
