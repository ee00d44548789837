"""Which of a large step's misses go to the CPU."""

import numpy as np
import pytest

from layershift.kernels.cpu.pool import PoolWork
from layershift.shards.cuda.experts.costs import SplitCosts

SIZE = 3 << 20
SKEWED = np.sort(np.random.default_rng(0).lognormal(0, 1.5, 128))


def on_cpu(costs, tokens):
    return costs.for_cpu(SKEWED * (8 * tokens / SKEWED.sum()), SIZE, tokens)


def test_the_cpu_and_the_link_finish_together():
    costs = SplitCosts(upload=1, first_token=1, further_token=1, dense=0)
    assert costs.for_cpu(np.array([1.0, 1, 1, 1, 9, 9, 9, 9]), 1, 10) == 4
    costs.dense = 0.2  # for two of the link's eight seconds, the CPU has nothing to work on
    assert costs.for_cpu(np.array([1.0, 1, 1, 1, 9, 9, 9, 9]), 1, 10) == 3


def test_the_larger_the_step_the_fewer_go_to_the_cpu():
    shares = [on_cpu(SplitCosts(upload=1 / 25e9), tokens) for tokens in (65, 512, 4096, 16384)]
    assert shares == sorted(set(shares), reverse=True) and shares[0] > 64 and not shares[-1]


@pytest.mark.parametrize(
    "measure",
    [
        lambda costs: costs.record_upload(SIZE, SIZE / 50e9),  # a fast link
        lambda costs: costs.record_cpu(PoolWork(1e-2, SIZE, 0)),  # slow host memory
        lambda costs: costs.record_cpu(PoolWork(0.1, SIZE, 200 * SIZE)),  # slow arithmetic
        lambda costs: costs.record_dense(512, 0.02),  # slow attention, which hides the uploads
    ],
)
def test_measurements_move_experts_to_the_link_but_one_stall_moves_few(measure):
    costs = SplitCosts(upload=1 / 12e9)
    before = on_cpu(costs, 512)
    measure(costs)
    assert on_cpu(costs, 512) > 0.85 * before
    for _ in range(200):
        measure(costs)
    assert on_cpu(costs, 512) < 0.7 * before


def test_a_step_without_misses_teaches_nothing():
    costs = SplitCosts(upload=1e-10)
    costs.record_cpu(PoolWork()), costs.record_upload(0, 0), costs.record_dense(0, 0)
    assert costs == SplitCosts(upload=1e-10)
