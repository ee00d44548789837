"""The kernels with recurrent state, called directly on batches that no scheduler test reaches."""

import pytest
import torch

from layershift.core.batch import Batch, ScheduledChunk, to_arrays
from layershift.core.kv_spec import NO_SLOT
from layershift.kernels.cuda import recurrent as triton_kernels
from layershift.kernels.reference import recurrent as reference

SLOTS, WIDTH = 3, 24
HEADS, KEY_HEADS, KEY_SIZE, SIZE = 2, 1, 8, 4


def batch_of(chunks, device):
    """Each chunk is (slot, first position, length)."""
    scheduled = (ScheduledChunk(0, slot, start, [0] * n, ()) for slot, start, n in chunks)
    return to_arrays(Batch(tuple(scheduled))).map(lambda a: torch.from_numpy(a).to(device))


def random(*shape, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def convolve(kernels, batch, x, state):
    return kernels.convolve(batch, x, random(WIDTH * 4, device=x.device), state)


def delta_rule(kernels, batch, x, state):
    beta, alpha, bias = x[:, :HEADS], x[:, -HEADS:], random(HEADS, device=x.device)
    return kernels.delta_rule(batch, x, beta, alpha, -bias.abs(), bias, KEY_HEADS, KEY_SIZE, state)


def keep_and_recall(kernels, batch, x, state):
    kernels.keep(batch, x, state)
    return kernels.recall(batch, state, WIDTH)


@pytest.mark.parametrize("kernels", [triton_kernels, reference], ids=["triton", "reference"])
@pytest.mark.parametrize(
    ("operation", "state_size"),
    [(convolve, 3 * WIDTH), (delta_rule, HEADS * KEY_SIZE * SIZE), (keep_and_recall, 4 * WIDTH)],
)
@pytest.mark.parametrize("real", [[(2, 4, 2), (0, 0, 1)], []], ids=["some real", "none real"])
def test_padding_changes_neither_state_nor_real_rows(device, kernels, operation, state_size, real):
    padding = [(NO_SLOT, 0, 0), (NO_SLOT, 0, 5), (NO_SLOT, 0, 0)]
    count = sum(length for *_, length in real)
    x, state = random(count + 5, WIDTH, device=device), random(SLOTS, state_size, device=device)
    state[1 if real else slice(None)] = torch.nan  # as in a slot that was never written
    expected = state.clone()
    got = operation(kernels, batch_of(real + padding, device), x, state)
    if real:
        rows = operation(kernels, batch_of(real, device), x[:count], expected)
        torch.testing.assert_close(got[:count], rows)
    assert got.shape[0] == count + 5
    assert got.isfinite().all()
    torch.testing.assert_close(state, expected, equal_nan=True)
