"""The scheduler against a model of memory that notices any page read after it was lost."""

import random
from collections import defaultdict, deque
from dataclasses import replace

import pytest

from layershift.core.batch import BatchOutput, PendingToken
from layershift.core.config import Settings
from layershift.core.kv_layout import PAGE_ROWS
from layershift.core.kv_spec import NO_PAGE, SLOTS, KVPool, PagedKV, RecurrentState
from layershift.core.layout import Footprint
from layershift.core.request import Request, Token
from layershift.core.sequence import Sequence
from layershift.scheduler.batching import DraftTokens
from layershift.scheduler.placement.budget import make_capacity, with_context
from layershift.scheduler.scheduler import Scheduler

FULL, WINDOW, STRIDED = (
    PagedKV(1, KVPool()),
    PagedKV(1, KVPool(window=21)),
    PagedKV(1, KVPool(stride=4)),
)
MODELS = (
    [FULL],
    [FULL, WINDOW, STRIDED],
    [FULL, RecurrentState(1)],
    [WINDOW],
    [FULL, WINDOW, RecurrentState(1)],
)
STOP = 3


def make_scheduler(context, states=MODELS[1], **settings):
    footprint = Footprint(1, [], [(frozenset({0}), state) for state in states], 0, 0)
    capacity = make_capacity(footprint, Settings(**settings), context, trained=context)
    return Scheduler(capacity, stop_ids=[STOP])


def schedule(scheduler, depth=1, drafts=None):
    return scheduler.schedule(depth, {}, drafts or {}).batch


def update(scheduler, batch, tokens):
    return scheduler.update(batch, BatchOutput.of(batch, tokens))


def next_token(text):
    return STOP if (number := hash(tuple(text))) % 50 == 0 else number % 3


class Memory:
    """Each cell holds the tokens that it was computed from."""

    def __init__(self, scheduler):
        self.pools, self.has_slots = scheduler.capacity.pools, scheduler.blocks.has_slots
        self.pages, self.sampled = defaultdict(dict), {}
        self.ends = dict(zip(self.pools, scheduler.capacity.pages, strict=True))

    def run(self, step, texts):
        """As kernels do it: the whole step writes, and only then reads."""
        if step.rollback:
            self.run(step.rollback, texts)
        for pool, source, target in step.copies:
            self.pages[pool, target] = dict(self.pages[pool, source])
        pending = {s.sequence: s.input for s in step.chunks if isinstance(s.input, PendingToken)}
        assert {token.step for token in pending.values()} == {step.source_step} - {None}
        known = {id: [self.sampled[token.step][token.row].id] for id, token in pending.items()}
        chunks = [replace(s, input=known.get(s.sequence, s.input)) for s in step.chunks]
        step = replace(step, chunks=tuple(chunks))
        stopped = {id for id, (token,) in known.items() if token in step.stop_ids}
        texts = {s.sequence: texts[s.sequence][: s.start] + s.input for s in step.chunks}
        for chunk in step.chunks:
            text = texts[chunk.sequence]
            if self.has_slots and chunk.sequence not in stopped:
                assert not chunk.start or self.pages[SLOTS, chunk.slot][0] == text[: chunk.start]
                self.pages[SLOTS, chunk.slot][0] = text[: chunk.end]
            for page, line, cell in self._cells(chunk, text, lambda pool, chunk=chunk: chunk.start):
                if step.stage == "main":
                    self.pages[page][line] = cell
        if step.stage == "rollback":
            return None
        for chunk in step.chunks:
            first = lambda pool, s=chunk: max(0, s.start + 1 - (pool.window or s.end))  # noqa: E731
            for page, line, cell in self._cells(chunk, texts[chunk.sequence], first):
                assert NO_PAGE < page[1] < self.ends[page[0]]
                assert self.pages[page][line] == cell
        self.sampled[step.step] = [
            Token(meta.given or next_token(texts[s.sequence][: p + 1]))
            for s in step.chunks
            for p, meta in enumerate(s.sampling, s.end - len(s.sampling))
        ]
        return self.sampled[step.step]

    def resize(self, scheduler, context, trained):
        """As `ElasticPool` does it, with no step in flight. Pages beyond the pool are gone."""
        capacity, running = with_context(scheduler.capacity, context, trained), [*scheduler.running]
        all_fit = all(len(sequence.tokens) <= context for sequence in running)
        for pool, end in zip(capacity.pools, capacity.pages, strict=True):
            held = [scheduler.blocks._allocations[sequence] for sequence in running]
            tables = [own.tables for own in held] + [o.rollback.saved for o in held if o.rollback]
            all_fit &= len({NO_PAGE}.union(*(own.get(pool, ()) for own in tables))) <= end
        while scheduler.shed(capacity, may_preempt=True) is not None:
            pass
        for pool, moves in (planned := scheduler.blocks.plan_moves(capacity)).items():
            self.pages |= {(pool, to): dict(self.pages[pool, page]) for page, to in moves.items()}
        scheduler.resize(capacity, planned)
        assert scheduler.running == running or not all_fit, "a preemption was needless"
        self.ends = dict(zip(capacity.pools, capacity.pages, strict=True))
        for pool, page in list(self.pages):
            if pool is not SLOTS and page >= scheduler.blocks.pools[pool].high_water_mark:
                del self.pages[pool, page]

    def _cells(self, chunk, text, first):
        for pool, table in zip(self.pools, chunk.tables, strict=True):
            for row in range(first(pool) // pool.stride, chunk.end // pool.stride):
                page = pool, table[row // PAGE_ROWS]
                yield page, row % PAGE_ROWS, text[: (row + 1) * pool.stride]


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(
    ("seed", "resizes"), [*((n, False) for n in range(150)), *((n, True) for n in range(60))]
)
def test_every_request_ends_and_every_page_returns(seed, resizes, overlaps):
    choose = random.Random(seed)
    context, depth = choose.choice([40, 100, 300]), choose.randint(1, 4)
    scheduler = make_scheduler(
        context,
        MODELS[seed % len(MODELS)],
        parallel=choose.randint(1, 9),
        step_tokens=choose.choice([1, 7, 64]),
    )
    texts, in_flight, memory = {}, deque(), Memory(scheduler)
    sequences, left, drafts, is_draining = [], set(), {}, False

    def arrive():
        """Most prompts start as an earlier conversation does."""
        earlier = choose.choice([[], *(sequence.tokens for sequence in sequences)])
        prompt = earlier[: choose.choice([len(earlier), choose.randint(0, len(earlier))])]
        prompt = (*prompt, *choose.choices([1, 2], k=choose.randint(2, context // 2)))[
            : context - 1
        ]
        scored = choose.random() < 0.2
        request = Request(prompt, echo=scored, logprobs=0, cache_prompt=choose.random() < 0.9)
        room, ends = context - len(prompt), sorted(choose.choices(range(1, len(prompt)), k=3))
        sequences.append(new := Sequence(request, choose.randint(not scored, room), (), ends))
        texts[new.id] = list(prompt)
        for _ in range(new.max_tokens):
            texts[new.id].append(next_token(texts[new.id]))
            if texts[new.id][-1] == STOP:
                break
        scheduler.add(new)

    while len(sequences) < 12 or scheduler.sequences:
        if len(sequences) < 12 and choose.random() < (0.1 if scheduler.sequences else 1):
            arrive()
        if scheduler.sequences and choose.random() < 0.005:
            scheduler.remove(leaving := choose.choice(list(scheduler.sequences.values())))
            left.add(leaving)
        is_draining = resizes and (is_draining or choose.random() < 0.05)
        if is_draining and not in_flight:
            memory.resize(scheduler, choose.randint(1, 2 * context), context)
            is_draining = False
        room = 0 if is_draining else depth + overlaps
        while len(in_flight) < room and (step := schedule(scheduler, depth, drafts)):
            assert step.token_count <= scheduler.capacity.step_tokens
            assert len(step.sampling) <= scheduler.capacity.step_outputs
            assert not step.rollback or step.rollback.token_count <= scheduler.capacity.step_tokens
            in_flight.append(step)
            if overlaps and choose.random() < 0.9:
                scheduler.offer_tokens(step)
        if not in_flight and (reach := scheduler.demand().reach) > scheduler.capacity.context:
            memory.resize(scheduler, reach, context)
            continue
        assert in_flight or not scheduler.sequences, "a deadlock"
        if not in_flight:
            continue
        step = in_flight.popleft()
        if choose.random() < 0.003:  # it fails, so the steps behind it may read anything
            left.update(lost := scheduler.abandon(step))
            for sequence in lost:
                scheduler.remove(sequence, is_valid=False)
            while in_flight:
                left.update(lost := scheduler.abandon(in_flight.popleft()))
                for sequence in lost:
                    scheduler.remove(sequence, is_valid=False)
            continue
        for sequence, token in update(scheduler, step, memory.run(step, texts)):
            has_ended = sequence.is_complete or bool(sequence.generated and token.id == STOP)
            if has_ended or choose.random() < 0.002:  # a stop string, perhaps amid drafts
                scheduler.remove(sequence)
                left.update([sequence][has_ended:])
            elif seed % 3 and sequence.generated:
                right = texts[sequence.id][len(sequence.tokens) : -1][: choose.randint(0, 6)]
                tokens = [t if choose.random() < 0.8 else 9 for t in right]
                drafts[sequence] = DraftTokens(len(sequence.tokens), tokens, [])

    assert all(s.tokens == texts[s.id] for s in sequences if s not in left)
    scheduler.cache.clear()
    assert not any(pages.refcounts for pages in scheduler.blocks.pools.values())


@pytest.mark.parametrize("length", [1, 500])
def test_a_prompt_shares_its_steps_with_decoding(length):
    scheduler = make_scheduler(1000, step_tokens=32)
    scheduler.add(stream := Sequence(Request((1,)), 5))
    list(update(scheduler, schedule(scheduler), [Token(1)]))
    scheduler.add(Sequence(Request((0,) * length), 5))
    step = schedule(scheduler)
    assert step.chunks[0].sequence == stream.id
    assert step.token_count == min(32, 1 + length)


def test_rollbacks_of_several_steps_are_spread_over_several():
    scheduler = make_scheduler(1000, MODELS[2], step_tokens=8)
    sequences = [Sequence(Request((1 + i,), cache_prompt=False), 50) for i in range(2)]
    for sequence in sequences:
        scheduler.add(sequence)
    list(update(scheduler, schedule(scheduler), [Token(1)] * 2))
    for own, other in (sequences, sequences[::-1]):  # each has a step to itself
        drafts = {own: DraftTokens(2, [1] * 6, []), other: None}
        list(update(scheduler, schedule(scheduler, 1, drafts), [Token(1)] * 5 + [Token(2)] * 2))
    assert [schedule(scheduler).rollback.token_count for _ in sequences] == [6, 6]


def test_a_short_prompt_does_not_wait_for_a_long_one():
    scheduler = make_scheduler(1000, step_tokens=32)
    scheduler.add(Sequence(Request((0,) * 500), 5))
    schedule(scheduler)
    scheduler.add(short := Sequence(Request((1,) * 9), 5))
    assert [chunk.sequence for chunk in schedule(scheduler).chunks if chunk.sampling] == [short.id]


def test_a_preempted_sequence_waits_for_its_step_though_a_later_one_fails_first():
    scheduler = make_scheduler(1000, step_tokens=8)
    scheduler.add(old := Sequence(Request((0,) * 30), 5))
    scheduler.add(young := Sequence(Request((1,) * 8), 5))
    first, its_own = schedule(scheduler), schedule(scheduler)
    list(update(scheduler, first, []))
    assert scheduler._preempt(old, ())
    assert scheduler.abandon(schedule(scheduler)) == [old]
    scheduler.remove(old, is_valid=False)
    assert schedule(scheduler) is None
    list(update(scheduler, its_own, [Token(2)]))
    assert [chunk.sequence for chunk in schedule(scheduler).chunks] == [young.id]
