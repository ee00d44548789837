"""The choice between the CPU and an upload."""

import pytest

from layershift.shards.cuda.experts import MissCosts

SIZE = 3 << 20


def test_experts_with_few_tokens_go_to_the_cpu_and_the_others_are_uploaded():
    assert MissCosts().split({4: 1, 9: 300, 2: 8}) == ([4, 2], [9])
    assert MissCosts(upload=9, first_token=5, further_token=2).split({0: 3, 1: 4}) == ([0], [1])
    assert MissCosts(upload=4, first_token=5).split({0: 1}) == ([], [0])


@pytest.mark.parametrize(
    ("measure", "tokens"),
    [
        (lambda costs: costs.after_upload(1, SIZE, 1e-4), 1),  # a fast bus
        (lambda costs: costs.after_cpu(1, 1, SIZE, 1e-2), 1),  # slow host memory
        (lambda costs: costs.after_cpu(1, 200, SIZE, 0.1), 8),  # slow arithmetic
    ],
)
def test_measurements_turn_a_miss_from_the_cpu_to_an_upload(measure, tokens):
    costs = MissCosts()
    assert costs.split({0: tokens}) == ([0], [])
    for _ in range(200):
        costs = measure(costs)
    assert costs.split({0: tokens}) == ([], [0])
    assert tokens == 1 or costs.split({0: 1}) == ([0], [])


def test_one_stall_changes_no_choice():
    assert MissCosts().after_cpu(1, 1, SIZE, 60).split({0: 1}) == ([0], [])
    assert MissCosts().after_upload(1, SIZE, 60).split({0: 300}) == ([], [0])


def test_a_path_that_was_slow_is_tried_again():
    costs, breaks = MissCosts(first_token=1e-8), 0
    while costs.split({0: 1}) == ([], [0]) and breaks < 10_000:
        costs, breaks = costs.aged(), breaks + 1
    assert 100 < breaks < 10_000
