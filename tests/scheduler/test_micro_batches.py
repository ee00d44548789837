"""The number of batches in flight, on a pipeline whose times are given and in a real engine."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from layershift import Engine
from layershift.scheduler import overlap
from layershift.scheduler.overlap import MicroBatchTuner
from tests.logits import assert_same_bits, run_together, watching
from tests.models.fixtures import Fixture


@pytest.fixture
def no_micro_batch_trials():
    """The trials are the subject here."""


def decoding(count):
    return [SimpleNamespace(is_decoding=True)] * count


def serve(tuner, round_seconds, rounds, streams=12, now=0.0):
    """Returns how often each count was used. Times vary by 2%, and one round in 30 stalls."""
    running, used, noise = decoding(streams), Counter(), random.Random(0)
    for _ in range(rounds):
        used[count := tuner.count(running)] += 1
        seconds = round_seconds[count] * noise.uniform(0.98, 1.02) * noise.choice([1] * 29 + [3])
        for _ in range(count):
            now += seconds / count
            tuner.record(running, streams // count, streams // count, now)
    return used


@pytest.mark.parametrize(
    "round_seconds",
    [{1: 10, 2: 14, 3: 20, 4: 26}, {1: 30, 2: 17, 3: 13, 4: 15}, {1: 30, 2: 20, 3: 16, 4: 14}],
)
def test_the_fastest_count_is_found_and_trials_cost_little(round_seconds):
    used = serve(MicroBatchTuner(3, can_overlap=False), round_seconds, 3000)
    spent = sum(round_seconds[count] * times for count, times in used.items())
    assert spent < 1.02 * 3000 * min(round_seconds.values())


def test_a_change_is_noticed_and_a_new_number_of_streams_starts_from_its_neighbour():
    tuner = MicroBatchTuner(2, can_overlap=True)
    assert serve(tuner, {1: 20, 2: 12}, 2000).most_common(1)[0][0] == 2
    assert serve(tuner, {1: 20, 2: 30}, 2000, now=1e6).most_common(1)[0][0] == 1
    assert tuner.count(decoding(11)) == 1


def test_a_prompt_is_pipelined_through_every_shard_and_one_shard_has_one_batch():
    tuner = MicroBatchTuner(3, can_overlap=False)
    serve(tuner, {1: 10, 2: 14, 3: 20, 4: 26}, 100)
    assert tuner.count([*decoding(11), SimpleNamespace(is_decoding=False)]) == 3
    assert set(serve(MicroBatchTuner(1, can_overlap=False), {1: 10}, 100)) == {1}


async def test_batches_merge_and_split_and_the_bits_stay(monkeypatch):
    monkeypatch.setattr(overlap, "_MARGIN", 0)  # every trial wins
    fixture = Fixture("llama")
    prompts = [fixture.tokens[i : i + 3] for i in range(6)]
    async with Engine.open(fixture.path, devices="cpu") as engine:
        expected = await run_together(engine, prompts, 70)
    async with Engine.open(fixture.path, devices="cpu,cpu", boundaries=[1]) as engine:
        with watching(engine, (steps := []).append):
            runs = await run_together(engine, prompts, 70)
    for run, alone in zip(runs, expected, strict=True):
        assert_same_bits(run.logits, alone.logits)
    sizes = Counter(len(step.chunks) for step in steps)
    assert min(sizes[6], sizes[3], sizes[2]) >= overlap.ROUNDS
