import pytest
import torch
import triton
import triton.language as tl

from layershift.kernels.cuda.launch import launch

pytestmark = pytest.mark.usefixtures("interpreted")


@triton.jit
def copy(out, source, read, written, PROMISE: tl.constexpr):
    index = tl.arange(0, 4)
    at = tl.multiple_of(source.to(tl.pointer_type(tl.uint8)) + read, PROMISE)
    tl.store(out + written + index, tl.load(at.to(tl.pointer_type(tl.float32)) + index, index < 3))


def test_a_fair_copy_passes_and_a_masked_load_gives_junk():
    out = torch.zeros(4)
    launch(copy, (1,), out, torch.arange(4.0), 4, 0, 4)
    torch.testing.assert_close(out, torch.tensor([1, 2, 3, torch.nan]), equal_nan=True)


@pytest.mark.parametrize(
    ("read", "written", "promise", "complaint"),
    [
        (8, 0, 1, "out of bounds"),
        (-4, 0, 1, "out of bounds"),
        (0, 1, 1, "out of bounds"),
        (2, 0, 1, "misaligned access"),
        (4, 0, 16, "misaligned promise"),
    ],
)
def test_the_guard_fires(read, written, promise, complaint):
    memory = torch.zeros(64)
    with pytest.raises(triton.TritonError, match=complaint):
        launch(copy, (1,), memory[16:20], memory[32:36], read, written, promise)


def test_the_columns_beside_a_slice_are_out_of_bounds():
    with pytest.raises(triton.TritonError, match="out of bounds"):
        launch(copy, (1,), torch.zeros(4), torch.zeros(3, 8)[:, :2], 0, 0, 1)
