"""Experts that are read, when a store fails, a GPU is full, or a wait is left out on purpose."""

import itertools
from collections import Counter

import pytest
import torch

from layershift.core.errors import EngineError, LayershiftError
from layershift.shards.cuda.experts import stored
from layershift.shards.cuda.experts.stored import StoredExperts
from tests.logits import run_alone
from tests.shards.cuda.simulated import Gpu, ProcessEnded, simulate
from tests.shards.cuda.support import MOE, assert_right, opened, remove_wait, storing

PROMPT = MOE.tokens[:6]
WAITS = [
    ("_fill_slots", 0),  # for the kernels that read the slot's last expert
    ("_reading_slots", 0),
    ("_download_routing", 0),
    ("_free", 0),
]


def failing_at(call, real, error):
    def maybe(*args):
        if next(calls) == call:
            raise error("gone")
        return real(*args)

    calls = itertools.count(1)
    return maybe


def count_leases(store, monkeypatch):
    held, lease, release = Counter(), store.lease, store.release
    monkeypatch.setattr(store, "lease", lambda keys: held.update(keys) or lease(keys))
    monkeypatch.setattr(store, "release", lambda keys: held.subtract(keys) or release(keys))
    return held


@pytest.mark.parametrize("fault", ["store", "memory"])
async def test_a_failure_between_two_waves_ends_only_that_request(fault, monkeypatch):
    with simulate(gpu := Gpu(), kernels="quick"):
        async with opened(MOE, "cuda:0,cpu", [2], **storing(MOE, "disk", 12)) as engine:
            store = engine._loaded.experts.store
            held = count_leases(store, monkeypatch)
            owner, name, error, said = {
                "store": (store, "_read_at_once", OSError, "gone"),
                "memory": (stored, "repack", torch.OutOfMemoryError, "cuda:0 is full"),
            }[fault]
            monkeypatch.setattr(owner, name, failing_at(6, getattr(owner, name), error))
            with pytest.raises(EngineError, match=said):
                await run_alone(engine, PROMPT)
            assert not any(held.values())
            await assert_right(MOE, await run_alone(engine, PROMPT))
            await engine.resize([0])
            assert gpu.free == gpu.memory


async def test_a_store_that_fails_in_a_move_fails_only_the_move(monkeypatch):
    with simulate(gpu := Gpu(), kernels="quick"):
        async with opened(MOE, "cuda:0,cpu", [1], **storing(MOE, "disk", 12)) as engine:
            await run_alone(engine, PROMPT)
            store, used = engine._loaded.experts.store, gpu.used
            monkeypatch.setattr(store, "_read_at_once", failing_at(3, lambda key: None, OSError))
            with pytest.raises(LayershiftError, match="expert store"):
                await engine.resize([3])
            assert gpu.used <= used and not gpu.cached
            await assert_right(MOE, await run_alone(engine, PROMPT))


async def serve(seed, monkeypatch):
    """Two layers share one slot, which is layer 1's. That layer leaves and returns at the worst
    moment: when kernels that read the slot have just been enqueued."""

    def compute_and_move(self, *arguments):
        total = compute(self, *arguments)
        stored._free(self._cache.retain([0]))
        self._cache.add(1, 1, self._fill)
        return total

    compute = StoredExperts.compute
    with simulate(Gpu(), seed=seed, kernels="quick"):
        async with opened(MOE, "cuda:0,cpu", [2], cpu_moe=2, **storing(MOE, "disk", 1)) as engine:
            with monkeypatch.context() as patch:
                patch.setattr(StoredExperts, "compute", compute_and_move)
                await assert_right(MOE, await run_alone(engine, PROMPT))


async def test_without_a_mistake_it_passes(monkeypatch):
    await serve(0, monkeypatch)


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # the poison, as a routing
@pytest.mark.parametrize("site", WAITS, ids=str)
async def test_removing_a_wait(site, monkeypatch):
    skipped = remove_wait(monkeypatch, site)
    with pytest.raises((AssertionError, EngineError, ProcessEnded)):
        for seed in range(300):
            await serve(seed, monkeypatch)
    assert skipped
