"""Order, time and memory on simulated GPUs."""

import asyncio

import pytest

from layershift.core.batch import Batch, SamplingMetadata, ScheduledChunk
from layershift.core.request import Sampling
from layershift.shards.cuda import memory, runner
from tests.logits import run_alone, run_together
from tests.shards.cuda.simulated import Gpu, simulate
from tests.shards.cuda.support import HYBRID, LLAMA, assert_right, backends_of, opened
from tests.support import reply_ids


def batch_of(start, length):
    metadata = (SamplingMetadata(Sampling(temperature=0)),)
    return Batch(
        (ScheduledChunk(0, 0, start, LLAMA.tokens[start : start + length], ([1, 2],), metadata),)
    )


async def test_a_step_passes_through_all_gpus_before_any_has_begun():
    with simulate(Gpu(), Gpu(), Gpu(), kernels="quick") as machine:
        async with opened(LLAMA, "cuda:0,cuda:1,cuda:2", [2, 4]) as engine:
            first, second, last = engine._loaded.shards
            now, step = machine.now, batch_of(0, 9)
            hidden = await second.execute(
                range(2, 4), step, await first.execute(range(2), step, None)
            )
            assert machine.now == now and not hidden.ready.query()
            (token,) = await last.execute(range(4, 6), step, hidden)
    assert token.id == LLAMA.logits[8].argmax()


@pytest.mark.parametrize("ahead", [2, 1000])
async def test_sliced_steps_let_the_loop_run_and_keep_their_order(ahead, monkeypatch):
    monkeypatch.setattr(runner, "SLICE_LAUNCHES", 4)
    monkeypatch.setattr("layershift.shards.cuda.step._SLICES_AHEAD", ahead)
    with simulate(Gpu(), kernels="quick") as machine:
        async with opened(LLAMA, "cuda:0", None) as engine:
            (shard,), bursts = engine._loaded.shards, []
            steps = [batch_of(0, 12), batch_of(12, 1), batch_of(13, 5)]
            answers = asyncio.gather(*(shard.execute(range(6), step, None) for step in steps))
            while not answers.done():
                launched = len(machine.timeline)
                await asyncio.sleep(0)
                bursts.append(len(machine.timeline) - launched)
    assert max(bursts) == 4
    assert [token.id for (token,) in answers.result()] == [*LLAMA.logits[[11, 12, 17]].argmax(1)]


async def test_a_step_that_nobody_waits_for_still_ends_whole():
    with simulate(Gpu(), kernels="quick"):
        async with opened(LLAMA, "cuda:0", None) as engine:
            (shard,) = engine._loaded.shards
            abandoned = shard.execute(range(6), batch_of(0, 12), None)
            await asyncio.sleep(0)
            abandoned.cancel()
            (token,) = await shard.execute(range(6), batch_of(12, 1), None)
    assert token.id == LLAMA.logits[12].argmax()


async def test_two_gpus_work_at_the_same_time():
    with simulate(Gpu(), Gpu(), kernels="quick") as machine:
        async with opened(LLAMA, "cuda:0,cuda:1", [3]) as engine:
            machine.timeline.clear()
            await run_together(engine, [LLAMA.tokens[:2], LLAMA.tokens[2:4]], generate=24)
    busy = sum(kernel.end - kernel.start for kernel in machine.timeline)
    assert busy / (machine.now - machine.timeline[0].start) > 1.6


async def test_step_times_leave_out_the_wait_for_the_shard_before():
    with simulate(Gpu(speed=0.1), Gpu(), kernels="quick"):
        async with opened(LLAMA, "cuda:0,cuda:1", [3]) as engine:
            await run_alone(engine, LLAMA.tokens[:1], generate=8)
            slow, fast = (backend.meter.layer_ms() for backend in backends_of(engine))
    assert slow / fast == pytest.approx(10, rel=0.2)


async def test_only_tokens_cross_to_the_host():
    with simulate(Gpu(), kernels="quick") as machine:
        async with opened(LLAMA, "cuda:0", None) as engine:
            machine.downloads.clear()
            await reply_ids(engine, LLAMA.tokens[:5], 8, temperature=0, logprobs=None)
            downloaded = sum(machine.downloads)  # closing saves the conversation too
    assert downloaded == 8 * (8 + 4)  # an id, and the logit that shows a NaN


async def test_layers_that_leave_give_their_memory_back():
    first, second = Gpu(), Gpu()
    with simulate(first, second, kernels="quick"):
        async with opened(HYBRID, "cuda:0,cuda:1", [2]) as engine:
            await engine.resize([1])
            before = first.used
            await run_alone(engine, HYBRID.tokens[:3], generate=6)  # graphs hold on to layers too
            await engine.resize([0])
            assert first.free == first.memory
            await engine.resize([1])
            assert first.used == before
    assert (first.free, second.free) == (first.memory, second.memory)


async def test_weights_go_through_two_pinned_chunks():
    with simulate(Gpu(), kernels="quick") as machine:
        async with opened(LLAMA, "cuda:0", None) as engine:
            assert machine.peak_pinned < 3 * memory.CHUNK_BYTES < LLAMA.path.stat().st_size / 10
            await assert_right(LLAMA, await run_alone(engine, LLAMA.tokens[:4]))


async def test_units_out_of_range_never_reach_the_gpu():
    with simulate(Gpu(), kernels="quick"):
        async with opened(LLAMA, "cuda:0", None) as engine:
            with pytest.raises(IndexError):
                await engine._loaded.shards[0].read_state([(0, [10**6])])
