"""The KV pool changes size on simulated GPUs, whose freed memory reads as NaN."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from layershift.core.errors import EngineError
from layershift.scheduler.placement import pool, pool_size
from layershift.shards.cuda import memory
from tests.logits import loop_of, run_alone
from tests.shards.cuda.simulated import Gpu, simulate
from tests.shards.cuda.support import HYBRID, LLAMA, assert_right, opened
from tests.shards.cuda.test_balance import nvml  # noqa: F401
from tests.support import held_at, one_line, until

pytestmark = pytest.mark.usefixtures("lazy_templates")

TOKEN_BYTES = 3072  # in the llama fixture's six layers


@asynccontextmanager
async def in_mid_reply(engine, fixture=LLAMA):
    """The reply has had its graph captured, and its pages lie behind a cached prefix's."""
    await run_alone(engine, fixture.tokens[:40][::-1], scored=False)
    running = loop_of(engine).scheduler.running
    with held_at(engine, 6):
        reply = asyncio.ensure_future(run_alone(engine, fixture.tokens[:14], 12, scored=False))
        await until(lambda: running and running[0].generated >= 6 and not loop_of(engine).load())
        yield
    await assert_right(fixture, await reply)


def record_peaks(monkeypatch, gpu):
    peaks = []

    def allocate(*given, really=memory.allocate):
        buffer = really(*given)
        peaks.append(gpu.used + gpu.cached)
        return buffer

    monkeypatch.setattr(memory, "allocate", allocate)
    return peaks


@pytest.mark.parametrize("fixture", [LLAMA, HYBRID], ids=["attention", "recurrent"])
async def test_a_reply_survives_a_shrink_and_a_growth_and_its_graphs_are_captured_anew(fixture):
    with simulate(Gpu(), Gpu(), kernels="quick") as machine:
        async with opened(fixture, "cuda:0,cuda:1", [4]) as engine:
            async with in_mid_reply(engine, fixture):
                captures = machine.counts["captures"]
                await engine.resize(context=32)
                await engine.resize(context=600)
            assert machine.counts["captures"] == 2 * captures > 0


async def test_memory_returns_to_the_driver_and_the_peak_is_one_layer_more(monkeypatch):
    with simulate(gpu := Gpu(), kernels="quick"):
        async with opened(LLAMA, "cuda:0", None, context=1024) as engine, in_mid_reply(engine):
            peaks, before = record_peaks(monkeypatch, gpu), gpu.used + gpu.cached
            await engine.resize(context=2048)
            assert max(peaks) <= before + (1024 + 1040 // 6 + 1) * TOKEN_BYTES
            await engine.resize(context=64)
            assert gpu.used + gpu.cached <= before - 960 * TOKEN_BYTES


@pytest.mark.parametrize(("context", "free"), [(32, 0), (1040, 20 * TOKEN_BYTES)])
async def test_a_gpu_without_room_for_a_second_buffer_goes_through_the_host(context, free):
    with simulate(gpu := Gpu(), kernels="quick"):
        async with opened(LLAMA, "cuda:0", None, context=1024) as engine, in_mid_reply(engine):
            await engine.delete_automatic_snapshots()
            gpu.cached = 0
            gpu.taken = gpu.free - free
            assert (await engine.resize(context=context))["context"] == context
            gpu.taken = 0


async def test_a_growth_that_runs_out_of_memory_is_undone_and_loses_nothing():
    with simulate(first := Gpu(), second := Gpu(), kernels="quick"):
        async with opened(LLAMA, "cuda:0,cuda:1", [3]) as engine, in_mid_reply(engine):
            before = first.used, second.used
            second.taken = second.free + second.cached - 700 * TOKEN_BYTES
            with one_line(EngineError, "2048 tokens", "cuda:1 is full"):
                await engine.resize(context=2048)
            assert first.used <= before[0] and second.used <= before[1]
            assert engine.status()["context"] == 256
            assert not loop_of(engine).scheduler.running[0].was_preempted


async def test_a_reply_is_recomputed_if_another_program_takes_a_buffers_place(monkeypatch):
    def allocate(*given, really=memory.allocate):
        if len(refused) < 3:  # the second buffer, the first, and the old size again
            refused.append(given)
            raise RuntimeError("CUDA out of memory")
        return really(*given)

    with simulate(Gpu(), kernels="quick"):
        async with opened(LLAMA, "cuda:0", None) as engine, in_mid_reply(engine):
            refused = []
            monkeypatch.setattr(memory, "allocate", allocate)
            with one_line(EngineError, "Another program took"):
                await engine.resize(context=128)


async def test_the_pool_gives_way_to_another_program_and_grows_back(nvml, monkeypatch):  # noqa: F811
    monkeypatch.setattr(pool, "_CALM_SECONDS", 0)
    monkeypatch.setattr(pool_size, "MODEST_CONTEXT", 3600)
    reading = nvml.gpus[0]
    with simulate(gpu := Gpu(memory=64 << 20), kernels="quick"):
        async with opened(LLAMA, "cuda:0", None, context=None) as engine, in_mid_reply(engine):
            used, reading.memory_free = gpu.used, 0
            await until(lambda: engine.status()["max_sequence_tokens"] == 3600)
            await until(lambda: gpu.used <= used - 496 * TOKEN_BYTES)
            reading.memory_free = reading.memory_total
            await until(lambda: engine.status()["context"] == 4096)


async def test_gpus_that_the_pool_has_filled_can_still_predict_and_move():
    gpus = Gpu(memory=6 << 20), Gpu(memory=6 << 20)
    with simulate(*gpus, kernels="quick"):
        async with opened(LLAMA, "cuda:0,cuda:1", [3], context=None, step_tokens=16) as engine:
            assert all(gpu.used > 5 << 20 for gpu in gpus)
            context, foreseen = engine.status()["context"], await engine.resize([5], dry_run=True)
            async with in_mid_reply(engine):
                assert (await engine.resize([5]))["context"] == foreseen["context"] < 0.7 * context
                assert (await engine.resize([3]))["context"] == context
