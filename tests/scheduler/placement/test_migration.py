"""Layouts changing under a real engine's load."""

import asyncio
import gc
import random
from contextlib import nullcontext, suppress

import numpy as np
import pytest

from layershift import Engine
from layershift.core.errors import ConflictError, EngineError
from layershift.kernels.cpu import library
from layershift.scheduler.placement.migration import ShardTimeout
from tests.logits import watching
from tests.support import DATA, ends, held_at, pages_in_use, reply_ids, transfers_ended, until

STAGES = ("load", "prepare", "read_state", "write_state", "retain")


def held(shard):
    return sum(shard[f"{kind}_bytes"] for kind in ("weight", "state", "scratch"))


def mappings():
    gc.collect()
    arrays = (r for o in gc.get_objects() for r in gc.get_referents(o) if type(r) is np.ndarray)
    roots = {}
    for array in arrays:
        while isinstance(array.base, np.ndarray):
            array = array.base
        if isinstance(getattr(array.base, "obj", array.base), library.mmap.mmap):
            roots[id(array)] = array
    return roots


def mapped_bytes(others):
    return sum(array.nbytes for key, array in mappings().items() if key not in others)


@pytest.mark.parametrize("model", ["gemma4", pytest.param("qwen35moe", marks=pytest.mark.slow)])
async def test_200_resizes_with_faults_and_cancellations_change_no_token_and_leak_nothing(
    model, monkeypatch
):
    # The streams draw in no fixed order, so they must not decide which faults the resizes meet.
    choose, timeouts = random.Random(0), random.Random(1)
    others = mappings()  # what earlier tests left may go at any time
    prompts = [choose.choices(range(6, 500), k=choose.randint(1, 70)) for _ in range(16)]
    async with Engine.open(
        DATA / f"{model}.gguf", devices="cpu,cpu,cpu", boundaries=[2, 4], context=1024
    ) as engine:
        expected = [await reply_ids(engine, prompt, 40) for prompt in prompts]
        layers, before, resizing = engine.status()["layers"], mapped_bytes(others), True
        failed, finished = set(), []

        async def stream(prompt, expected):
            while resizing:
                with suppress(TimeoutError):  # some clients leave
                    async with asyncio.timeout(timeouts.choice([0.001, 0.05, None, None])):
                        assert await reply_ids(engine, prompt, 40) == expected
                        finished.append(prompt)

        async def resize(stage):
            async def fail(*_):
                failed.add(stage)
                raise MemoryError("injected")

            target = sorted(choose.choices(range(layers + 1), k=2))
            with monkeypatch.context() as patch, suppress(EngineError):
                if stage == "commit":
                    patch.setattr(
                        engine._loaded.loop, "switch_layout", lambda *_: failed.add(stage)
                    )
                elif stage:
                    patch.setattr(choose.choice(engine._loaded.shards), stage, fail)
                assert ends(await engine.resize(target)) == [*target, layers]

        async with asyncio.TaskGroup() as group:
            for pair in zip(prompts, expected, strict=True):
                group.create_task(stream(*pair))
            for _ in range(200):
                await resize(choose.choice([*STAGES, "commit", *[None] * 9]))
            await until(lambda: len(finished) > 16)
            resizing = False

        assert failed == {*STAGES, "commit"}
        for target in ([0, 0], [2, 4]):
            await engine.resize(target)
        await transfers_ended(engine)
        assert not pages_in_use(engine)
        assert mapped_bytes(others) == before > 0


@pytest.mark.parametrize("stalls", [False, True])
async def test_a_shard_may_compile_for_as_long_as_it_makes_progress(stalls):
    class Compiling:
        link, looks = None, 0

        @property
        def progress(self):
            self.looks += 1
            return min(self.looks, 3) if stalls else self.looks

        async def prepare(self, layers):
            await until(lambda: self.looks > 6)

    with pytest.raises(TimeoutError) if stalls else nullcontext():
        await ShardTimeout([], 0.02).prepare(Compiling(), range(1))


async def test_each_device_holds_state_for_its_own_layers_only():
    async with Engine.open(DATA / "llama.gguf", devices="cpu,cpu", tensor_split="5,1") as engine:
        reported = [shard["state_bytes"] for shard in engine.status()["shards"]]
        allocated = [
            sum(b.nbytes for b in shard._states.values()) for shard in engine._loaded.shards
        ]
        assert reported == allocated
        assert reported[0] == 5 * reported[1]
        assert not engine.balancer()["enabled"]


async def test_layers_leave_and_return_with_a_budget_and_nothing_is_computed_twice():
    async with Engine.open(DATA / "llama.gguf", devices="cpu,cpu", boundaries=[3]) as engine:
        expected, first, computed = await reply_ids(engine, [7] * 30, 600), engine.status(), []
        with watching(engine, lambda step: computed.append(step.token_count)):
            reply = asyncio.create_task(reply_ids(engine, [7] * 30, 600, cache_prompt=False))
            with held_at(engine, 590):
                smaller = await engine.set_budget(1, budget := held(first["shards"][1]) - 1)
                assert held(smaller["shards"][1]) <= smaller["shards"][1]["budget_bytes"] == budget
                assert ends(await engine.set_budget(1, 0)) == [6, 6]
                with pytest.raises(ConflictError, match=r"needs .* and has"):
                    await engine.set_budget(0, 1000)
                with pytest.raises(ConflictError, match=r"needs .* and has 0"):
                    await engine.resize([3])
                assert ends(await engine.set_budget(1, 1 << 30)) == ends(first)
                assert pages_in_use(engine)
            assert await reply == expected
        assert sum(computed) == 30 + 599


async def test_a_move_through_a_nearly_full_memory_goes_a_layer_at_a_time():
    settings = {"devices": "cpu,cpu", "boundaries": [1], "context": 4096}
    async with Engine.open(DATA / "llama.gguf", **settings) as engine:
        small, large = map(held, engine.status()["shards"])
        expected = await reply_ids(engine, [7] * 30, 500)
    one_layer = (large - small) // 4
    async with Engine.open(
        DATA / "llama.gguf", memory={"cpu": small + large + one_layer}, **settings
    ) as engine:
        reply = asyncio.create_task(reply_ids(engine, [7] * 30, 500))
        status = await engine.resize([5])
        assert (status["moved_layers"], status["version"]) == (4, 5)
        assert await reply == expected
