"""The `host` store when the pool stalls, a GPU fails, or a wait is left out on purpose."""

import asyncio
from dataclasses import replace

import pytest
import torch

from layershift.core.errors import EngineError
from layershift.core.weights import MATRIX_TYPES
from layershift.ir.values import Stack
from layershift.kernels.cpu import library
from layershift.kernels.cpu.pool import ExpertPool
from layershift.kernels.cuda import mailbox
from layershift.kernels.selftest import RandomWeights, block_columns
from layershift.shards.cuda import runtime
from layershift.shards.cuda.experts import host_cache, host_memory
from layershift.shards.cuda.experts.mailbox import check_upload
from layershift.shards.cuda.memory import Staging
from tests.logits import run_alone, run_together
from tests.shards.cuda.simulated import Gpu, ProcessEnded, simulate
from tests.shards.cuda.support import (
    MOE,
    assert_right,
    backends_of,
    opened,
    remove_wait,
    storing,
    stream_prefills,
)
from tests.support import pages_in_use, until

PROMPT = MOE.tokens[:3]
WAITS = [("waves", 0), ("upload_ahead", 0)]


def count_steps(monkeypatch):
    """The list has an entry for each step for which the pool is awake."""
    steps, begin, end = [], ExpertPool.begin_step, ExpertPool.end_step
    monkeypatch.setattr(ExpertPool, "begin_step", lambda pool: (steps.append(1), begin(pool)))
    monkeypatch.setattr(ExpertPool, "end_step", lambda pool: (steps.pop(), end(pool)))
    return steps


@pytest.mark.parametrize(
    ("devices", "boundaries"), [("cuda:0", None), ("cuda:0,cuda:1", [3]), ("cuda:0,cpu", [3])]
)
async def test_a_pool_that_never_answers_fails_the_step_and_the_next_request_works(
    devices, boundaries, monkeypatch
):
    """Only the first shard's layers use the pool, so a later shard must learn of the failure.

    The GPU's clock ticks a second whenever it is read, so no real time decides anything.
    """
    ticks = []
    settings = storing(MOE, "host", 0) | {"cpu_moe": 3, "expert_options": {"deadline": 120}}
    with simulate(Gpu(), Gpu(), kernels="quick"):
        async with opened(MOE, devices, boundaries, **settings) as engine:
            await run_alone(engine, PROMPT, generate=5)  # the graphs exist
            with monkeypatch.context() as patch, pytest.raises(EngineError) as failure:
                patch.setattr(mailbox, "nanoseconds", lambda: ticks.append(1) or len(ticks) * 10**9)
                patch.setattr(mailbox, "_acquire", lambda flag: mailbox.tl.load(flag) * 0)
                await run_alone(engine, MOE.tokens[7:8], generate=5)
            # Two launches of three seconds, once for all layers and for the step behind.
            assert len(ticks) == 2 * (1 + 3)
            await assert_right(MOE, await run_alone(engine, MOE.tokens[7:8], generate=5))
            assert not (engine.problem or pages_in_use(engine))
    assert "did not compute its experts within 6 seconds" in str(failure.value)


async def test_a_pool_that_is_not_woken_gives_an_error_within_a_real_deadline(monkeypatch):
    with simulate(Gpu(), kernels="quick"):
        async with opened(MOE, "cuda:0", None, **storing(MOE, "host", 0)) as engine:
            experts = backends_of(engine)[0]._offloaded
            with (
                monkeypatch.context() as patch,
                pytest.raises(EngineError, match="did not compute"),
            ):
                patch.setattr(experts, "_source", replace(experts._source, deadline=1))
                patch.setattr(experts, "_pool", idle := ExpertPool(experts._pool._library, 1))
                await run_alone(engine, PROMPT)
            idle.stop()
            await assert_right(MOE, await run_alone(engine, PROMPT, generate=2))


async def test_the_pool_sleeps_after_every_step_however_it_ends(monkeypatch, caplog):
    def full(*_):
        raise torch.OutOfMemoryError

    stream_prefills(monkeypatch, on_cpu=0.5)
    steps = count_steps(monkeypatch)
    with simulate(Gpu(), kernels="quick") as machine:
        async with opened(MOE, "cuda:0", None, **storing(MOE, "host", 4)) as engine:
            for owner, name in (mailbox, "collect"), (host_memory, "_upload_floats"):
                with monkeypatch.context() as patch, pytest.raises(EngineError, match="is full"):
                    patch.setattr(owner, name, full)
                    await run_alone(engine, MOE.tokens[:6])
                await until(lambda: not steps)
                await assert_right(MOE, await run_alone(engine, MOE.tokens[:6]))
            await until(lambda: not steps)
            machine.failure = RuntimeError("CUDA error: unspecified launch failure")
            with pytest.raises(EngineError):  # only because the simulation cannot exit
                await run_alone(engine, MOE.tokens[:6])
            await until(lambda: not steps)
            assert machine.exit_status == 1
    assert "cuda:0 failed, and CUDA cannot recover" in caplog.text


async def test_a_promotion_that_fails_costs_only_a_warning(monkeypatch, caplog):
    def full(*_):
        raise torch.OutOfMemoryError

    with simulate(Gpu(), kernels="quick"):
        async with opened(MOE, "cuda:0", None, **storing(MOE, "host", 6)) as engine:
            monkeypatch.setattr(host_cache, "upload_experts", full)
            await assert_right(MOE, await run_alone(engine, PROMPT, generate=5))
    assert "could not cache some experts: cuda:0 is full" in caplog.text


@pytest.mark.parametrize(
    ("owner", "name", "said"),
    [
        (mailbox, "collect", "sums do not reach the GPU"),
        (host_memory, "_upload_floats", "F32 experts change on their way"),
    ],
)
async def test_a_start_finds_a_broken_path_and_uploads_every_miss_instead(
    owner, name, said, monkeypatch, caplog
):
    monkeypatch.setattr(owner, name, lambda *_: None)
    with simulate(Gpu(), kernels="quick"):
        async with opened(MOE, "cuda:0,cpu", [1], **storing(MOE, "host", 6)) as engine:
            await assert_right(MOE, await run_alone(engine, PROMPT, generate=2))
            assert engine.properties()["fallbacks"] == ["experts on the CPU"]
    assert said in caplog.text


async def serve(seed):
    """Streamed steps through two slots, behind each other and beside a stream that promotes."""
    settings = storing(MOE, "host", 2) | {"cpu_moe": 1, "step_tokens": 6}
    with simulate(Gpu(), seed=seed, kernels="quick"):
        async with opened(MOE, "cuda:0", None, **settings) as engine:
            runs = await run_together(engine, [MOE.tokens[:11]], generate=10)
    await assert_right(MOE, *runs)


@pytest.mark.slow
@pytest.mark.parametrize("site", WAITS, ids=str)
async def test_removing_a_wait(site, monkeypatch):
    stream_prefills(monkeypatch, on_cpu=0)
    monkeypatch.setattr(host_cache, "_PROMOTION_MARGIN", -100)  # every step evicts
    await serve(0)
    skipped = remove_wait(monkeypatch, site)
    with pytest.raises((AssertionError, EngineError, ProcessEnded)):
        for seed in range(300):
            await serve(seed)
    assert skipped


@pytest.mark.parametrize("waits", [True, False])
async def test_a_promotion_waits_for_the_steps_that_read_its_slot(waits, monkeypatch):
    def reads_the_old_expert(cache, expert):
        compute, slot = cache._streams.compute, cache.table.slots[0]
        with compute.current():
            slot.zero_()
            compute.record().synchronize()
            read = slot.clone()  # as a step in flight does
            cache.promote([host_cache.Upload(0, expert, slot)], compute.record()).result()
            on_host = Staging(compute.device).download(read)
            compute.record().synchronize()
        return not on_host.any()

    with simulate(Gpu(), kernels="quick"):
        async with opened(MOE, "cuda:0", None, **storing(MOE, "host", 6)) as engine:
            await run_alone(engine, PROMPT)
            cache = backends_of(engine)[0]._offloaded._cache
            if not waits:
                remove_wait(monkeypatch, ("_run_promotions", 0))
            reads = [await asyncio.to_thread(reads_the_old_expert, cache, 1) for _ in range(40)]
    assert all(reads) == waits


@pytest.mark.parametrize("kind", MATRIX_TYPES)
def test_experts_of_every_type_reach_the_gpu_intact(kind):
    """Some matrices' sizes are no multiples of a cache line, so a slot has gaps between them."""
    weights, columns = RandomWeights(), max(3, block_columns(kind))
    stack = Stack(*(weights.of_type(each, 1, columns, columns) for each in (kind, kind, "F16")))
    with simulate(Gpu(), kernels="quick") as machine:
        machine._loop_thread = None  # there is no event loop to block
        with (stream := runtime.Stream(0)).current():
            assert check_upload(stack, library.load(), stream) is None
