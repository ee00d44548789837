"""Who drafts and how much, on a clock that only the made-up steps and drafts advance."""

import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from layershift import Engine
from layershift.core.devices import DeviceSpeed
from layershift.core.layout import LayerWork, Layout
from layershift.core.request import Request
from layershift.core.sequence import Sequence, SequenceStatus
from layershift.scheduler.grammar_masks import GrammarMasks
from layershift.scheduler.placement.cost_model import CostModel
from layershift.scheduler.placement.miss_costs import MissCosts
from layershift.scheduler.speculative import controller
from layershift.scheduler.speculative.estimates import CostCurve, Offer, best_draft
from layershift.scheduler.speculative.lookup import NGRAMS, look_up
from layershift.shards.shard import LocalShard
from tests.models.fixtures import Fixture
from tests.support import until

FRESH = list(range(1000, 3000))  # no n-gram repeats in it


class Rig:
    """Serves texts with a head that knows a share of their tokens. A plain step takes a second."""

    max_tokens = 15

    def __init__(self, monkeypatch, chance, pass_seconds=0.25, step=lambda n: 0.92 + 0.08 * n):
        self.chance, self.pass_seconds, self._step = chance, pass_seconds, step
        self.now, self.runs, self.lengths, self.overlapped = 0.0, [], [], 0
        self._random, self._texts = random.Random(0), {}
        self.controller = controller.SpeculativeController(self, 15, 256, ())
        monkeypatch.setattr(controller, "time", SimpleNamespace(perf_counter=lambda: self.now))

    async def propose(self, wanted, run_stage):
        self.runs.append(dict(wanted))
        self.now += self.pass_seconds * max(wanted.values())
        true = {s: self._texts[s][len(s.tokens) :][:count] for s, count in wanted.items()}
        return {s: [t * self._is_right(t) for t in own] for s, own in true.items()}

    def _is_right(self, token):
        return self._random.random() < (
            self.chance(token) if callable(self.chance) else self.chance
        )

    def remove(self, sequence):
        pass

    async def speed_up(self, *texts):
        """Over plain decoding of these texts, which have one length."""
        self._texts = {Sequence(Request((text[0],)), len(text) - 1): text for text in texts}
        running, started, ours = list(self._texts), self.now, self.controller
        while running:
            self.overlapped += not ours.is_drafting
            tokens = sum(map(self._verify, running))
            self.now += (seconds := self._step(tokens))
            ours.record_time(SimpleNamespace(token_count=tokens, sampling=[0] * tokens), seconds)
            for sequence in [s for s in running if s.generated == s.max_tokens]:
                running.remove(sequence)
                ours.remove(sequence)
            await ours.propose(running, GrammarMasks(), None)
        return (len(texts[0]) - 1) * self._step(len(texts)) / (self.now - started)

    def _verify(self, sequence):
        draft = self.controller.drafts.get(sequence)
        draft = draft.tokens if draft else []
        self.lengths.append(len(draft))
        for index, guess in enumerate([*draft, None]):
            if draft:
                self.controller.count_draft(sequence, len(draft), is_first=not index)
            sequence.accept(self._texts[sequence][len(sequence.tokens)])
            if guess != sequence.tokens[-1]:
                break
        sequence.status, sequence.scheduled = SequenceStatus.RUNNING, len(sequence.tokens) - 1
        return 1 + len(draft)


@pytest.mark.parametrize("pass_seconds", [0.01, 0.05, 0.25, 1.0])
async def test_a_useless_head_costs_a_few_steps_and_then_one_percent(pass_seconds, monkeypatch):
    rig = Rig(monkeypatch, chance=0, pass_seconds=pass_seconds)
    assert await rig.speed_up(FRESH[:400]) > 0.97
    assert min([await rig.speed_up(FRESH[:400]) for _ in range(5)]) > 0.99
    assert np.mean([await rig.speed_up(FRESH[:20]) for _ in range(50)]) > 0.99
    assert rig.overlapped > 0.98 * len(rig.lengths)


@pytest.mark.parametrize("pass_seconds", [0.05, 0.25])
@pytest.mark.parametrize("chance", [0.3, 0.5, 0.6, 0.8, 0.95])
async def test_a_head_gives_most_of_what_the_best_length_would(chance, pass_seconds, monkeypatch):
    best = max(
        sum(chance**i for i in range(n + 1)) / (1 + n * (0.08 + pass_seconds)) for n in range(16)
    )
    assert await Rig(monkeypatch, chance, pass_seconds).speed_up(FRESH) > 0.93 * best


async def test_a_head_that_becomes_good_is_noticed(monkeypatch):
    rig = Rig(monkeypatch, chance=0)
    await rig.speed_up(FRESH)
    rig.chance = 0.8
    assert await rig.speed_up(FRESH[:600]) > 1.2


async def test_a_slow_first_draft_does_not_end_drafting_for_good(monkeypatch):
    rig = Rig(monkeypatch, chance=0.8, pass_seconds=100)
    await rig.speed_up(FRESH[:5])
    assert rig.runs
    rig.pass_seconds = 0.05
    assert await rig.speed_up(FRESH) > 1.5


async def test_each_sequence_takes_whichever_promises_more(monkeypatch):
    rig, quoting = Rig(monkeypatch, chance=0.75, pass_seconds=0.1), list(range(10, 30)) * 10
    await rig.speed_up(quoting, FRESH[:200])
    asked = [[s.tokens[0] for s in run].count for run in rig.runs]
    status = rig.controller.status()
    assert sum(count(10) for count in asked) < 15 and sum(count(1000) for count in asked) > 50
    assert 160 < status["ngram"]["accepted"] < status["accepted"] - 80


async def test_matches_that_mislead_give_way_to_the_head(monkeypatch):
    misleading = [token for other in FRESH[:60] for token in (*range(1, 5), other)]
    alone = Rig(monkeypatch, 0.9, 0.02)
    alone.controller.lookup = None
    expected = await alone.speed_up(misleading)
    together = Rig(monkeypatch, 0.9, 0.02)
    assert await together.speed_up(misleading) > 0.9 * expected > 2


async def test_one_run_drafts_and_probes_for_all_sequences(monkeypatch):
    rig = Rig(monkeypatch, chance=lambda token: 0.9 * (token < 1500), pass_seconds=0.05)
    await rig.speed_up(FRESH[:200], FRESH[200:400], FRESH[500:700])
    assert [len(run) for run in rig.runs[:20]] == [3] * 20
    good, _, bad = np.mean([[run[s] for s in rig.runs[0]] for run in rig.runs[20:40]], axis=0)
    assert good > 2 * bad


async def test_no_more_is_drafted_than_a_step_can_verify(monkeypatch):
    rig = Rig(monkeypatch, chance=1, pass_seconds=0.001, step=lambda n: 1 + n / 1000)
    await rig.speed_up(*[FRESH[:200]] * 32)
    assert max(max(run.values()) for run in rig.runs) == 256 // 32 - 1


async def test_under_heavy_load_nothing_is_drafted_or_probed(monkeypatch):
    rig = Rig(monkeypatch, chance=0.9)
    await rig.speed_up(*[[1, 2, 3] * 10] * 100)
    assert not rig.runs and not any(rig.lengths)


def mixture(cached):
    """Eight of 128 experts a token, read from a slow store unless they are all cached."""
    work = LayerWork(step_bytes=2e7, token_products=6e7, expert_bytes=64e7, expert_share=1 / 16)
    speed = DeviceSpeed(1e11, 3e12, 0, 0)
    odds, shares = np.full((1, 128), 1 / 16), np.full((1, 2, 2), cached)
    misses = MissCosts(odds, np.array([5e6]), shares, read_speed=2e9)
    return CostModel([work], [speed], [1], misses=misses).growth(Layout((1,)), context=0)


def test_draft_tokens_cost_their_experts_and_most_of_all_those_that_miss():
    resident, offloaded = mixture(cached=1), mixture(cached=0.5)
    touched = {n: 16 * (1 - (15 / 16) ** n) for n in resident}  # as a multiple of one token's
    assert resident[4] == pytest.approx((1 + 2 * touched[4]) / 3, rel=0.01)
    assert offloaded[4] == pytest.approx(touched[4], rel=0.02)
    assert offloaded[64] < 16


@pytest.mark.parametrize("cached", [1, 0.5])
async def test_a_mixture_drafts_less_from_its_first_step(cached, monkeypatch):
    growth = mixture(cached)

    async def served(is_told):
        def step(tokens):
            return np.interp(tokens, list(growth), list(growth.values()))

        rig = Rig(monkeypatch, chance=0.8, pass_seconds=0.02, step=step)
        if is_told:
            rig.controller.expect_step_growth(growth)
        at_first, longest = await rig.speed_up(FRESH[:30]), max(rig.lengths)
        assert await rig.speed_up(FRESH) > 0.99 or not is_told
        return at_first, longest

    (told, longest), (untold, untold_longest) = await served(True), await served(False)
    assert told > untold and longest < untold_longest


@pytest.mark.usefixtures("lazy_templates")
async def test_an_engine_tells_the_controller_what_a_mixture_costs(monkeypatch):
    told, fixture = [], Fixture("qwen3moe")
    monkeypatch.setattr(CostCurve, "expect", lambda _, growth: told.append(growth))
    speed = DeviceSpeed(1e10, 1e13, 0, 0)  # only reading takes time
    monkeypatch.setattr(LocalShard, "measure", mock.AsyncMock(return_value=speed))
    for count, settings in enumerate([{}, {"expert_store": "disk", "expert_cache": 0}], 1):
        async with Engine.open(fixture.path, devices="cpu", draft="ngram", **settings):
            await until(lambda count=count: len(told) >= count)
        del told[count:]
    resident, offloaded = told
    assert resident[1] == offloaded[1] == 1 < resident[4] < offloaded[4] < 4


def test_the_length_follows_acceptance_and_the_measured_cost():
    def length(chance, slope):
        curve, noise = CostCurve(slope=0.1), np.random.default_rng(0)
        for drift in np.repeat(noise.uniform(0.7, 1.4, 20), 15):
            n = int(noise.integers(1, 9))
            curve.add(n, drift * (1 + slope * (n - 1)) * noise.lognormal(0, 0.05))
        return best_draft([Offer(chance, curve.multiples(1, 16))])[1]

    lengths = [length(chance, slope=0.03) for chance in (0.03, 0.4, 0.7, 0.97)]
    assert length(0.7, slope=0.9) == lengths[0] == 0 < lengths[1] < lengths[2] < lengths[3]


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 1, 2, 3], [4, 5, 6, 9]),
        ([1, 2, 7, 1, 2, 8, 5, 1, 2], [8, 5]),
        ([4, 4, 4], [4, 4]),
        ([1, 2, 3], None),
        ([7], None),
        ([0, 256, 512, 0, 9, 1, 2], None),  # the same bytes, but not on a token's edge
    ],
)
def test_lookup(tokens, drafts):
    match = look_up(Sequence(Request(tuple(tokens)), 9))
    assert (match and match.tokens) == drafts


def test_lookup_finds_the_latest_of_the_longest_matches():
    generator = random.Random(0)
    for _ in range(500):
        tokens = generator.choices([0, 1, 256], [6, 2, 1], k=generator.randrange(1, 60))
        ends = [
            (kind, end)
            for kind in NGRAMS
            for end in range(kind.length, len(tokens))
            if tokens[end - kind.length : end] == tokens[-kind.length :]
        ]
        kind, end = max(ends, default=(None, 0))
        expected = kind and (kind, (tokens[end:] * 15)[: kind.earned])
        assert look_up(Sequence(Request(tuple(tokens)), 9)) == expected
