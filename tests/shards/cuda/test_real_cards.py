"""Every architecture's contract, on two real cards or on two shards of one."""

import numpy as np
import pytest
import torch

from layershift.shards.cuda import links
from tests.logits import errors, run_alone
from tests.models.test_contract import *  # noqa: F403
from tests.shards.cuda.support import LLAMA, assert_right, opened

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

CUDA_LIMIT = 1e-2  # for the median


@pytest.fixture
def devices():
    return "cuda:0", f"cuda:{min(1, torch.cuda.device_count() - 1)}"


@pytest.fixture
def assert_same():
    def assert_close(got, expected):
        """Up to where greedy text parts, which it may at a near tie."""
        parted = np.flatnonzero(got.argmax(1) != expected.argmax(1))
        rows = parted[0] + 1 if len(parted) else len(expected)
        assert np.median(errors(got, expected)[:rows]) < CUDA_LIMIT

    return assert_close


async def test_graphs_are_captured_and_memory_comes_back(devices, caplog):
    async with opened(LLAMA, [devices[0], "cpu"], [4]) as engine:
        assert "triton" in engine.properties()["kernels"]
        await assert_right(LLAMA, await run_alone(engine, LLAMA.tokens[:8], generate=12))
        reserved = torch.cuda.memory_reserved(0)
        await engine.resize([0])
        assert torch.cuda.memory_reserved(0) < reserved
    assert "could not capture" not in caplog.text


def test_every_pair_of_cards_is_probed():
    count = torch.cuda.device_count()
    assert len(links.probe(range(count))) == count * (count - 1)
