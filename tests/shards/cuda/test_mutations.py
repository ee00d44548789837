"""The simulation is worth something only if it notices mistakes. So make some."""

import re
from pathlib import Path

import pytest

from layershift.core.errors import EngineError
from layershift.shards.cuda import carry, flight, graphs
from tests.logits import run_alone, run_moving, run_together
from tests.shards.cuda.simulated import Gpu, ProcessEnded, simulate
from tests.shards.cuda.support import LLAMA, assert_right, opened, remove_wait

WAITS = {  # by the function that waits, and what it calls
    ("receive", "streams.compute.wait(carry.ready)"): "cuda:0,cuda:0",
    ("receive", "streams.compute.wait(streams.inbound.mark())"): "cuda:0,cuda:1",
    ("_fetch", "outbound.wait(carry.ready)"): "cuda:0,cuda:1",
    ("_fetch", "inbound.wait(outbound.mark())"): "cuda:0,cuda:1",
    ("_download", "source.outbound.wait(self.ready)"): "cuda:0,cpu",
    ("_download", "await source.drain(source.outbound)"): "cuda:0,cpu",
    ("land", "await self._streams.reached(self._streams.compute, self._ended)"): "cpu,cuda:0",
    ("_send", "self._in_use[turn].synchronize()"): "cuda:0,cpu",
    ("run", "self.chores.mark().synchronize()"): "cuda:0,cpu",
    ("read", "stream.mark().synchronize()"): "cuda:0,cpu",
    ("write", "stream.mark().synchronize()"): "cpu,cuda:0",
}


async def serve(devices, seed):
    """Chunks behind each other, two sequences in flight, graphs, and a move each way."""
    with simulate(Gpu(), Gpu(), peers="absent", seed=seed):
        async with opened(LLAMA, devices, [2], step_tokens=4) as engine:
            runs = await run_together(engine, [LLAMA.tokens[:9], LLAMA.tokens[3:5]], generate=7)
            await assert_right(LLAMA, *runs)
            run = await run_moving(engine, LLAMA.tokens[:3], 14, [[1], [3]])
    await assert_right(LLAMA, run)


async def assert_caught(devices):
    """The order of work is random, so one order may get away with it."""
    with pytest.raises((AssertionError, EngineError, ProcessEnded)):
        for seed in range(300):
            await serve(devices, seed)


@pytest.mark.parametrize("devices", sorted(set(WAITS.values())))
async def test_without_a_mistake_it_passes(devices):
    await serve(devices, seed=0)


def test_every_wait_between_streams_is_listed():
    found = re.findall(r"[\w.]+\.wait\(.*\)", Path(carry.__file__).read_text())
    assert sorted(found) == sorted(line for _, line in WAITS if ".wait(" in line)


@pytest.mark.parametrize(("site", "devices"), WAITS.items(), ids=map(": ".join, WAITS))
async def test_removing_a_wait(site, devices, monkeypatch):
    skipped = remove_wait(monkeypatch, site)
    await assert_caught(devices)
    assert skipped


async def test_freeing_pinned_memory_early(monkeypatch):
    async def enqueue_and_free(self):
        await enqueue(self)
        self._staging.clear()

    enqueue = flight.Flight.enqueue
    monkeypatch.setattr(flight.Flight, "enqueue", enqueue_and_free)
    await assert_caught("cuda:0,cuda:1")


async def test_freeing_a_carry_early(monkeypatch):
    def receive_and_free(handed_on, *others):
        tensor = carry.receive(handed_on, *others)
        object.__setattr__(handed_on, "tensor", None)
        return tensor

    monkeypatch.setattr(flight, "receive", receive_and_free)
    await assert_caught("cuda:0,cuda:1")


async def test_replaying_a_stale_graph(monkeypatch):
    """The old layers' graph is kept whole and its shapes still fit: only the numbers can tell."""

    async def first_ever(self, recording, batch):
        size = len(batch.tokens)
        if size not in kept and (captured := await find(self, recording, batch)):
            kept[size] = captured, recording
        return kept[size][0] if size in kept else None

    find, kept = graphs.Graphs.find, {}
    with simulate(Gpu()):
        async with opened(LLAMA, "cuda:0,cpu", [2]) as engine:
            monkeypatch.setattr(graphs.Graphs, "find", first_ever)
            await assert_right(LLAMA, await run_alone(engine, LLAMA.tokens[:3], generate=6))
            await engine.resize([3])
            run = await run_alone(engine, LLAMA.tokens[:3], generate=6)
    with pytest.raises(AssertionError):
        await assert_right(LLAMA, run)
