"""Experts in the CPU's layout become, on the GPU, what packing them for the GPU would give."""

import numpy as np
import pytest
import torch

from layershift.ir.values import Matrix
from layershift.kernels.cpu import library
from layershift.kernels.cpu.weights import load_bundle
from layershift.kernels.cuda.formats import QUANTIZED, pack
from layershift.kernels.cuda.ungroup import is_regrouped, ungroup
from layershift.kernels.dequantize import read_bytes
from layershift.kernels.selftest import RandomWeights


@pytest.mark.parametrize("kind", QUANTIZED)
def test_every_type(kind, device):
    weights, offset = RandomWeights(), 128
    two = [Matrix(weights.of_type(kind, 37, 1280)) for _ in range(2)]
    on_host = np.stack([m.data for m in load_bundle(tuple(two), weights, library.load()).values()])
    expected = np.stack([pack(read_bytes(weights, m.weight), kind) for m in two])
    assert is_regrouped(two[0].weight) != np.array_equal(on_host, expected)

    # As with resident experts, the table of addresses follows them in one allocation.
    padded = np.pad(on_host, ((0, 0), (offset, 0)))
    memory = torch.from_numpy(np.append(padded, np.zeros(16, np.uint8))).to(device)
    slots, addresses = memory[:-16].view(2, -1), memory[-16:].view(torch.int64)
    addresses.copy_(torch.tensor([slot.data_ptr() for slot in slots]))
    ungroup(two[0].weight, addresses, offset)
    np.testing.assert_array_equal(slots.cpu(), np.pad(expected, ((0, 0), (offset, 0))))
