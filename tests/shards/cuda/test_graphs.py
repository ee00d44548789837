"""When graphs are captured, and when they are not."""

import asyncio
import threading

from layershift.shards.cuda import graphs, memory
from tests.logits import loop_of, run_alone, run_moving, run_together
from tests.shards.cuda.simulated import Gpu, simulate
from tests.shards.cuda.support import LLAMA, assert_right, opened

PROMPT = LLAMA.tokens[:3]


async def test_one_graph_a_shard_serves_every_position():
    with simulate(Gpu(), Gpu()) as machine:
        async with opened(LLAMA, "cuda:0,cuda:1", [2]) as engine:
            run = await run_alone(engine, PROMPT, generate=41)
    assert machine.counts["captures"] == 2
    assert machine.counts["replays"] == 2 * (40 - graphs.EAGER_STEPS)
    await assert_right(LLAMA, run)


async def test_their_number_is_bounded(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    with simulate(Gpu()) as machine:
        async with opened(LLAMA, "cuda:0", None) as engine:
            for size in (1, 2, 3, 2):
                await assert_right(LLAMA, *await run_together(engine, [PROMPT] * size, generate=5))
    assert machine.counts["captures"] == 2


async def test_they_are_captured_again_after_a_move_but_not_in_its_pause(monkeypatch):
    def capture(self, *args):
        in_flight.append(len(loop._in_flight))
        really_capture(self, *args)

    really_capture, in_flight = graphs.CudaGraphs._capture, []
    monkeypatch.setattr(graphs.CudaGraphs, "_capture", capture)
    with simulate(Gpu(), Gpu()):
        async with opened(LLAMA, "cuda:0,cuda:1", [2]) as engine:
            loop = loop_of(engine)
            # The first captures must have ended when the move begins: its jobs put them off.
            run = await run_moving(engine, PROMPT, 24, [[4]], steps_each=graphs.EAGER_STEPS + 4)
    assert in_flight == [1] * 4  # a pause begins only once no step is in flight
    await assert_right(LLAMA, run)


async def test_steps_do_not_queue_behind_a_capture_that_a_job_would_hold_up(monkeypatch):
    def slow_upload(*args):
        began.set()
        assert release.wait(60)
        return upload(*args)

    upload, began, release = memory.Uploader.upload, threading.Event(), threading.Event()
    with simulate(Gpu(), Gpu()) as machine:
        async with opened(LLAMA, "cuda:0,cuda:1", [2]) as engine:
            monkeypatch.setattr(memory.Uploader, "upload", slow_upload)
            move = asyncio.ensure_future(engine.resize([3]))
            await asyncio.to_thread(began.wait)
            run = await run_alone(engine, PROMPT, generate=8)
            assert not machine.counts["captures"]
            release.set()
            await move
    await assert_right(LLAMA, run)


async def test_after_a_failed_capture_steps_stay_eager(monkeypatch, caplog):
    def syncing(self, captured, slices):
        yield captured.arrays.tolist()

    with simulate(Gpu()) as machine:
        async with opened(LLAMA, "cuda:0", None) as engine:
            monkeypatch.setattr(graphs._GraphSet, "segments", syncing)
            run = await run_alone(engine, PROMPT, generate=8)
    assert caplog.text.count("could not capture a graph") == 1
    assert not machine.counts["replays"]
    await assert_right(LLAMA, run)
