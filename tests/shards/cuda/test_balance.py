"""Placement and the balancer, over the CUDA backend on simulated GPUs."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

import pytest

from layershift import Engine
from layershift.scheduler.placement import balancer, manager, profiler
from layershift.shards import devices
from layershift.shards.monitor import Monitor
from tests.logits import run_alone
from tests.shards.cuda.simulated import Gpu, simulate
from tests.shards.cuda.support import LLAMA, assert_right
from tests.shards.nvml_stub import install_nvml
from tests.support import ends, until
from tests.web.harness import GREEDY, run_server

BOTH = "cuda:0,cuda:1"


async def test_one_stream_gives_a_three_times_slower_gpu_nothing():
    with simulate(Gpu(speed=1 / 3), Gpu(), kernels="quick"):
        async with Engine.open(LLAMA.path, devices=BOTH) as engine:
            assert ends(engine.status()) == [0, 6]


async def test_a_default_start_on_two_nearly_full_gpus_can_resize_both_ways():
    gpus = Gpu(memory=6 << 20), Gpu(memory=6 << 20)
    with simulate(*gpus, kernels="quick"):
        async with Engine.open(
            LLAMA.path, cache_type="f32", step_tokens=16, devices=BOTH
        ) as engine:
            assert engine.properties()["context"] < 4096  # memory is what limits it
            assert ends(engine.status()) == [3, 6]
            for boundary in (4, 2, 3):
                assert ends(await engine.resize([boundary])) == [boundary, 6]
                await assert_right(LLAMA, await run_alone(engine, LLAMA.tokens[:9], 3))


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    monkeypatch.setattr(manager, "TICK_SECONDS", 0.05)
    monkeypatch.setattr(balancer, "_TOLERATED_LOSS", 0.1)
    monkeypatch.setattr(profiler, "_READING_SECONDS", 0.1)
    monkeypatch.setattr(profiler, "_PROBE_SECONDS", 3600)  # NVML and the steps must be enough
    monkeypatch.setattr(devices, "Monitor", partial(Monitor, interval=0.02))
    stub = install_nvml(tmp_path, monkeypatch)
    for gpu in stub.gpus:
        gpu.memory_free = gpu.memory_total = 64 << 20
    return stub


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("percent", 100, "cuda:1 is shared with another program."),
        ("memory_free", 0, "Another program needs memory on cuda:1."),
    ],
)
async def test_a_change_in_nvml_moves_a_boundary_between_two_requests(nvml, field, value, reason):
    body = {"prompt": LLAMA.tokens[:9], **GREEDY, "max_tokens": 4}
    with simulate(Gpu(memory=64 << 20), Gpu(memory=64 << 20), kernels="quick"):
        async with run_server(devices=BOTH, boundaries=None, context=1024) as server:
            _, first = await server.post("/v1/completions", body)
            assert server.ends() == [3, 6]
            before = getattr(nvml.gpus[1], field)
            setattr(nvml.gpus[1], field, value)
            await until(lambda: server.ends()[0] > 3)
            setattr(nvml.gpus[1], field, before)
            _, second = await server.post("/v1/completions", body)
            assert second["choices"] == first["choices"]
            assert (await server.get("/admin/balancer"))[1]["decisions"][0]["reason"] == reason
            await until(lambda: server.ends() == [3, 6])


@asynccontextmanager
async def under_load(streams):
    """Yields an engine on two GPUs whose streams never pause."""

    async def ask_forever():
        while True:
            async for _ in engine.complete([1], max_tokens=50, temperature=0, ignore_eos=True):
                pass

    async with Engine.open(LLAMA.path, devices=BOTH, context=1024, parallel=streams) as engine:
        tasks = [asyncio.create_task(ask_forever()) for _ in range(streams)]
        try:
            yield engine
        finally:
            for task in tasks:
                task.cancel()
            ended = await asyncio.gather(*tasks, return_exceptions=True)
        assert all(isinstance(error, asyncio.CancelledError) for error in ended)


async def until_sampled(engine, count):
    estimate = engine._loaded.placement._balancer.estimates.shards[1]
    await until(lambda: estimate.samples >= count)


@pytest.mark.slow
@pytest.mark.parametrize(("streams", "away"), [(1, 6), (4, 5), (4, 6)])
@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [("percent", 100, "cuda:1 has become"), ("reasons", 0x20, "cuda:1 is throttled (heat).")],
    ids=["another program", "heat"],
)
async def test_layers_leave_a_slowed_gpu_under_load_and_return(
    nvml, field, value, reason, streams, away
):
    with simulate(Gpu(memory=64 << 20), gpu := Gpu(memory=64 << 20), kernels="quick"):
        async with under_load(streams) as engine:
            placement, capacity = engine._loaded.placement, engine._loaded.plan.capacity
            balancer, footprint = placement._balancer, placement.budgets.footprint
            await placement.set_budget(0, footprint.total_bytes(range(away), capacity))
            await until_sampled(engine, 8)
            assert ends(engine.status()) == [3, 6]
            gpu.speed, calm = 1 / 3, getattr(nvml.gpus[1], field)
            setattr(nvml.gpus[1], field, value)
            # Once emptied, a GPU runs no steps, so only NVML can tell when it has recovered.
            await until(lambda: ends(engine.status())[0] == away)
            assert balancer.decisions[0].reason.startswith(reason)
            await until(lambda: balancer.decisions[-1].outcome == "kept")
            assert ends(engine.status())[0] == away
            gpu.speed = 1
            setattr(nvml.gpus[1], field, calm)
            await until(lambda: ends(engine.status()) == [3, 6])


@pytest.mark.parametrize("streams", [1, 4])
async def test_our_own_steady_load_moves_nothing(nvml, streams):
    with simulate(Gpu(memory=64 << 20), Gpu(memory=64 << 20), kernels="quick"):
        async with under_load(streams) as engine:
            for gpu in nvml.gpus:
                gpu.percent, gpu.reasons = 100, 0x4  # at the power limit, as busy GPUs often are
            await until_sampled(engine, 40)
            assert engine.status()["moves"]["count"] == 0
