"""The simulation is worth something only if it notices mistakes. So make some."""

import pytest

from layershift.core.errors import EngineError
from layershift.shards.cuda import graphs, p2p, step
from tests.logits import run_alone, run_moving, run_together
from tests.shards.cuda.simulated import Gpu, ProcessEnded, simulate
from tests.shards.cuda.support import LLAMA, assert_right, intercept_waits, opened, remove_wait

WAITS = [  # as `remove_wait` names them, with devices on which each is reached
    (("receive", 0), "cuda:0,cuda:0"),
    (("receive", 0), "cuda:0,cuda:1"),
    (("_fetch", 0), "cuda:0,cuda:1"),
    (("_fetch", 1), "cuda:0,cuda:1"),
    (("_download", 0), "cuda:0,cpu"),
    (("_download", 1), "cuda:0,cpu"),
    (("wait", 0), "cpu,cuda:0"),
    (("_send", 0), "cuda:0,cpu"),
    (("run", 0), "cuda:0,cpu"),
    (("read", 0), "cuda:0,cpu"),
    (("write", 0), "cpu,cuda:0"),
]


async def serve(devices, seed):
    """Chunks behind each other, two sequences in flight, graphs, and a move each way."""
    with simulate(Gpu(), Gpu(), peers="absent", seed=seed, kernels="quick"):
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


@pytest.mark.parametrize("devices", sorted({devices for _, devices in WAITS}))
async def test_without_a_mistake_it_passes_and_every_wait_between_streams_is_listed(
    devices, monkeypatch
):
    reached = set()
    intercept_waits(monkeypatch, lambda site, kind: kind == "wait" and reached.add(site))
    await serve(devices, seed=0)
    assert reached and reached <= {site for site, _ in WAITS}


@pytest.mark.parametrize(("site", "devices"), WAITS, ids=str)
async def test_removing_a_wait(site, devices, monkeypatch):
    skipped = remove_wait(monkeypatch, site)
    await assert_caught(devices)
    assert skipped


async def test_freeing_pinned_memory_early(monkeypatch):
    async def enqueue_and_free(self):
        await enqueue(self)
        self._staging.clear()

    enqueue = step.InFlightBatch.enqueue
    monkeypatch.setattr(step.InFlightBatch, "enqueue", enqueue_and_free)
    await assert_caught("cuda:0,cuda:1")


async def test_freeing_hidden_states_early(monkeypatch):
    def receive_and_free(hidden, *others):
        tensor = p2p.receive(hidden, *others)
        if isinstance(hidden, p2p.CudaHiddenStates):
            object.__setattr__(hidden, "tensor", None)
        return tensor

    monkeypatch.setattr(step, "receive", receive_and_free)
    await assert_caught("cuda:0,cuda:1")


async def test_replaying_a_stale_graph(monkeypatch):
    """The old layers' graph is kept whole and its shapes still fit: only the numbers can tell."""

    async def first_ever(self, runner, batch):
        size = len(batch.tokens)
        if size not in kept and (captured := await find(self, runner, batch)):
            kept[size] = captured, runner
        return kept[size][0] if size in kept else None

    find, kept = graphs.CudaGraphs.find, {}
    with simulate(Gpu(), kernels="quick"):
        async with opened(LLAMA, "cuda:0,cpu", [2]) as engine:
            monkeypatch.setattr(graphs.CudaGraphs, "find", first_ever)
            await assert_right(LLAMA, await run_alone(engine, LLAMA.tokens[:3], generate=6))
            await engine.resize([3])
            run = await run_alone(engine, LLAMA.tokens[:3], generate=6)
    with pytest.raises(AssertionError):
        await assert_right(LLAMA, run)
