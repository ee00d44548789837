"""The scheduler against a model of memory that notices any page read after it was lost."""

import random
from collections import deque

import pytest

from layershift.core.layout import Footprint
from layershift.core.request import Request, Token
from layershift.core.sequence import Sequence
from layershift.core.settings import Settings
from layershift.core.state import NO_PAGE, PAGE_ROWS, Pool, Rows
from layershift.scheduler.capacity import make_capacity
from layershift.scheduler.scheduler import Scheduler

POOLS = Pool(), Pool(window=21), Pool(stride=4)


def make_scheduler(context, **settings):
    footprint = Footprint(1, [], [(frozenset({0}), Rows(1, pool)) for pool in POOLS], 0, 0)
    return Scheduler(make_capacity(footprint, Settings(**settings), context, trained=context))


class Memory:
    def __init__(self):
        self.cells, self.slots = {}, {}

    def run(self, step):
        """As kernels do it: the whole step writes, and only then reads."""
        for span in step.spans:
            assert not span.start or self.slots[span.slot] == (span.sequence, span.start)
            self.slots[span.slot] = span.sequence, span.end
            self.cells |= self._cells(span, lambda pool, span=span: span.start)
        for span in step.spans:
            read = self._cells(
                span, lambda pool, s=span: max(0, s.start + 1 - (pool.window or s.end))
            )
            assert read.items() <= self.cells.items()
            assert NO_PAGE not in {page for _, page, _ in read}
        return [Token(p + 1) for s in step.spans for p in range(s.end - len(s.picks), s.end)]

    def _cells(self, span, first):
        return {
            (pool, table[row // PAGE_ROWS], row % PAGE_ROWS): (span.sequence, row)
            for pool, table in zip(POOLS, span.tables, strict=True)
            for row in range(first(pool) // pool.stride, span.end // pool.stride)
        }


@pytest.mark.parametrize("seed", range(40))
def test_every_request_ends_and_every_page_returns(seed):
    choose = random.Random(seed)
    context, depth = choose.choice([40, 100, 300]), choose.randint(1, 4)
    scheduler = make_scheduler(
        context, parallel=choose.randint(1, 9), step_tokens=choose.choice([1, 7, 64])
    )
    arriving, answers, in_flight, memory = [], {}, deque(), Memory()
    for _ in range(12):
        prompt = tuple(range(choose.randint(2, context - 1)))
        scored = choose.random() < 0.3
        request = Request(prompt, echo=scored, logprobs=0)
        arriving.append(Sequence(request, choose.randint(not scored, context - len(prompt))))
    expected = {s: [*range(s.answered + 1, len(s.tokens) + s.max_tokens)] for s in arriving}

    while arriving or scheduler.running or scheduler.waiting:
        if arriving and choose.random() < 0.3:
            scheduler.add(arriving.pop())
        if scheduler.running and choose.random() < 0.005:
            scheduler.remove(left := choose.choice(list(scheduler.running.values())))
            del expected[left]
        while len(in_flight) < depth and (step := scheduler.plan(depth)):
            assert step.token_count <= scheduler.capacity.step_tokens
            assert len(step.picks) <= scheduler.capacity.step_outputs
            in_flight.append(step)
        assert in_flight or not (scheduler.running or scheduler.waiting), "a deadlock"
        if in_flight:
            step = in_flight.popleft()
            for sequence, token in scheduler.commit(step, memory.run(step)):
                answers.setdefault(sequence, []).append(token.id)
                if sequence.is_complete:
                    scheduler.remove(sequence)

    assert {sequence: answers[sequence] for sequence in expected} == expected
    assert not any(pages.in_use() for pages in scheduler.pages)


def test_a_long_prompt_shares_its_steps_with_decoding():
    scheduler = make_scheduler(1000, step_tokens=32)
    scheduler.add(Sequence(Request((0,) * 500), 5))
    scheduler.add(short := Sequence(Request((0,)), 5))
    step = scheduler.plan()
    assert step.spans[0].sequence == short.id
    assert step.token_count == 32


def test_a_short_prompt_does_not_wait_for_a_long_one():
    scheduler = make_scheduler(1000, step_tokens=32)
    scheduler.add(Sequence(Request((0,) * 500), 5))
    scheduler.plan()
    scheduler.add(short := Sequence(Request((0,) * 9), 5))
    assert [span.sequence for span in scheduler.plan().spans if span.picks] == [short.id]
