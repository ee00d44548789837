"""The size of prefill chunks where every step fetches experts from a store."""

from dataclasses import replace

import pytest

from layershift.core.kv_spec import RecurrentState
from layershift.core.request import Request, Token
from layershift.core.sequence import Sequence
from layershift.scheduler.batching import MAX_TOKEN_GAP, ChunkSizer
from layershift.scheduler.scheduler import Scheduler
from tests.scheduler.test_scheduler import FULL, make_scheduler, schedule, update

HYBRID = [FULL, RecurrentState(1)]


def offloading(states=(FULL,), step_tokens=4096):
    capacity = make_scheduler(40_000, states, step_tokens=step_tokens).capacity
    return replace(capacity, large_chunk=4096)


def prefill(scheduler, prompt, ends=(), depth=1):
    """Returns the length of each step, and the tokens that were cached."""
    scheduler.add(sequence := Sequence(Request(tuple(prompt)), 1))
    sequence.message_ends, lengths = ends, []
    while not sequence.generated:
        lengths.append((batch := schedule(scheduler, depth)).token_count)
        list(update(scheduler, batch, [Token(1)] * len(batch.sampling)))
    scheduler.remove(sequence)
    return lengths, sequence.cached


@pytest.mark.parametrize("states", [[FULL], HYBRID], ids=["attention", "recurrent"])
@pytest.mark.parametrize("ends", [(), (8180,), (20, 8180), (500, 8180), (500, 5000, 7000, 8180)])
@pytest.mark.parametrize(("step_tokens", "depth"), [(4096, 1), (4096, 2), (8192, 1), (8192, 2)])
def test_8192_tokens_take_two_large_steps_at_most(states, ends, step_tokens, depth):
    lengths, _ = prefill(Scheduler(offloading(states, step_tokens)), [1] * 8192, ends, depth)
    assert sum(lengths) == 8192
    assert sum(length > 64 for length in lengths) <= 2


def test_large_steps_keep_the_checkpoints_that_later_requests_need():
    def resumed(first, ends, common):
        scheduler = Scheduler(offloading(HYBRID))
        prefill(scheduler, [1] * first, ends)
        return prefill(scheduler, [1] * common + [2] * 50)[1]

    assert resumed(8192, (500, 8180), common=8180) == 8180  # the next turn
    assert resumed(3000, (500, 2990), common=500) == 500  # the same system prompt
    assert resumed(9000, (20, 8990), common=5000) == 4116  # an edit: the end of a large step


@pytest.mark.parametrize("start", [0.01, 1.2], ids=["after fast steps", "after slow steps"])
def test_a_chunk_beside_a_stream_keeps_the_gap_though_most_of_a_step_is_fixed(start):
    def seconds(tokens):
        return min(tokens / 400, 1 + tokens / 20_000)

    sizer = ChunkSizer(offloading())
    sizer.record_time(4096, start)
    sizer.record_time(4096, seconds(4096))
    for _ in range(5):
        tokens = sizer.budget([], has_decodes=True, depth=1)
        assert seconds(tokens) <= MAX_TOKEN_GAP
        sizer.record_time(tokens, seconds(tokens))
    sizer.record_time(4096, seconds(4096))
    assert sizer.budget([], has_decodes=True, depth=1) == tokens == 100


def test_no_large_step_queues_behind_a_first_token():
    scheduler = Scheduler(offloading())
    scheduler.add(Sequence(Request((1,) * 100), 50))
    scheduler.add(Sequence(Request((2,) * 20_000), 50))
    assert [schedule(scheduler, depth=2).token_count for _ in range(2)] == [4096, 32]
