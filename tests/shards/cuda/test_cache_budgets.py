"""The expert cache follows each GPU's budget while serving, on simulated GPUs."""

from contextlib import asynccontextmanager

from layershift.scheduler.placement import expert_caches
from layershift.shards.cuda.backend import CudaBackend
from tests.logits import run_alone
from tests.shards.cuda.simulated import Gpu, simulate
from tests.shards.cuda.support import MOE, assert_right, opened
from tests.shards.cuda.test_balance import nvml  # noqa: F401
from tests.support import ends, stacks_of, until

EXPERT = stacks_of(MOE.path)[0].expert_bytes
TOTAL = sum(stack.nbytes for stack in stacks_of(MOE.path).values())


@asynccontextmanager
async def serving(boundaries, *gpus):
    devices = [f"cuda:{index}" for index in range(len(gpus))]
    with simulate(*gpus, kernels="quick"):
        async with opened(MOE, devices, boundaries, expert_store="host", step_tokens=8) as engine:
            yield engine
            await assert_right(MOE, await run_alone(engine, MOE.tokens[:4], generate=2))


def cached(engine):
    status = engine.status()
    sizes = [shard["expert_bytes"] for shard in status["shards"]]
    assert sum(sizes) == status["experts"]["cache_bytes"]
    return sizes


def need(engine, index):
    shard = engine.status()["shards"][index]
    return sum(shard[f"{kind}_bytes"] for kind in ("weight", "state", "scratch"))


async def test_a_smaller_budget_takes_the_cache_before_any_layer():
    async with serving([3], Gpu(), gpu := Gpu()) as engine:
        assert cached(engine) == [TOTAL // 2] * 2
        full, used = need(engine, 1), gpu.used
        await engine.set_budget(1, full - 10 * EXPERT)
        assert cached(engine) == [TOTAL // 2, TOTAL // 2 - 10 * EXPERT]
        assert used - gpu.used >= 10 * EXPERT and not engine.status()["moves"]["count"]
        assert ends(await engine.set_budget(1, full - TOTAL // 2 - 1)) == [4, 6]
        assert ends(await engine.set_budget(1, full)) == [3, 6]
        assert cached(engine) == [TOTAL // 2] * 2


async def test_a_move_borrows_its_room_from_the_cache(monkeypatch):
    async with serving([3], gpu := Gpu(), Gpu()) as engine:
        await engine.set_budget(0, budget := need(engine, 0))
        foreseen = await engine.resize([4], dry_run=True)
        before, load, peaks = gpu.used, CudaBackend.compile, []
        monkeypatch.setattr(CudaBackend, "compile", lambda *x: peaks.append(gpu.used) or load(*x))
        await engine.resize([4])
        assert max(peaks) < before + EXPERT
        assert budget - EXPERT < need(engine, 0) <= budget
        assert cached(engine) == [shard["expert_bytes"] for shard in foreseen["shards"]]


async def test_a_lone_gpu_gives_its_cache_to_another_program_and_takes_it_back(
    nvml,  # noqa: F811
    monkeypatch,
):
    monkeypatch.setattr(expert_caches, "_CALM_SECONDS", 0)
    reading = nvml.gpus[0]
    async with serving(None, gpu := Gpu(memory=64 << 20)) as engine:
        used, reading.memory_free = gpu.used, 0
        await until(lambda: cached(engine) == [0] and gpu.used <= used - TOTAL)
        reading.memory_free = reading.memory_total
        await until(lambda: cached(engine) == [TOTAL])


async def test_a_cache_that_cannot_grow_stays_smaller_and_says_so(caplog):
    async with serving(None, gpu := Gpu()) as engine:
        full = need(engine, 0)
        await engine.set_budget(0, full - TOTAL)
        empty, gpu.taken = gpu.used, gpu.free - TOTAL // 2
        await engine.set_budget(0, full)
        assert 0 < cached(engine)[0] <= gpu.used - empty < TOTAL
        assert "The expert cache of cuda:0 stays smaller" in caplog.text
        gpu.taken = 0
