"""The choice between the CPU and an upload."""

import pytest

from layershift.shards.cuda.experts import MissCosts

SIZE = 3 << 20


def test_experts_with_few_tokens_go_to_the_cpu_and_the_others_are_uploaded():
    assert MissCosts().split({4: 1, 9: 300, 2: 8}) == ([4, 2], [9])
    assert MissCosts(upload=9, first_token=5, further_token=2).split({0: 3, 1: 4}) == ([0], [1])
    assert MissCosts(upload=4, first_token=5).split({0: 1}) == ([], [0])


def test_it_learns_all_three_costs():
    costs, real = MissCosts(), MissCosts(upload=1 / 25e9, first_token=1 / 5e9, further_token=2e-11)
    for _ in range(200):
        costs = costs.after_upload(3, SIZE, 3 * SIZE * real.upload)
        for experts, tokens in (4, 4), (2, 200):
            each = experts * real.first_token + (tokens - experts) * real.further_token
            costs = costs.after_cpu(experts, tokens, SIZE, SIZE * each)
    assert vars(costs) == pytest.approx(vars(real), rel=0.01, abs=0)
    assert costs.split({0: 1}) == ([], [0])


def test_one_stall_changes_no_choice():
    assert MissCosts().after_cpu(1, 1, SIZE, 60).split({0: 1}) == ([0], [])
    assert MissCosts().after_upload(1, SIZE, 60).split({0: 300}) == ([], [0])


def test_a_path_that_was_slow_is_tried_again():
    costs, breaks = MissCosts(first_token=1e-8), 0
    while costs.split({0: 1}) == ([], [0]) and breaks < 10_000:
        costs, breaks = costs.aged(), breaks + 1
    assert 100 < breaks < 10_000
