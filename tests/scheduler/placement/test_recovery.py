"""Shards that are lost at any moment. They are in this process; tests/cluster has real nodes."""

import asyncio
import random
from contextlib import suppress
from unittest import mock

import pytest

from layershift import Engine
from layershift.core.devices import LinkCost
from layershift.core.errors import ConflictError, EngineError, ShardLostError
from layershift.scheduler.placement import recovery
from layershift.shards import devices
from layershift.shards.shard import LocalShard
from tests.drafts import always_draft
from tests.support import (
    DATA,
    ends,
    held_at,
    one_line,
    pages_in_use,
    reply_ids,
    transfers_ended,
    until,
)


class Losable(LocalShard):
    """It comes back as a node does: with nothing."""

    is_reachable, calls_left, link = True, -1, LinkCost(1e-6, 1e-12)

    def lose(self):
        self.problem = "It is gone."

    def reconnect(self):
        if self.problem and self.is_reachable:
            self.problem, self._bundles, self._states, self._runners = None, {}, {}, {}

    async def retain(self, layers):
        if not self.problem:
            await super().retain(layers)

    def _check(self):
        self.calls_left -= 1
        if not self.calls_left:
            self.lose()
        if self.problem:
            raise ShardLostError(self.problem)


def _guarded(name):
    async def call(self, *arguments):
        self._check()
        result = await getattr(LocalShard, name)(self, *arguments)
        self._check()
        return result

    return call


for _name in ("load", "prepare", "execute", "read_state", "write_state"):
    setattr(Losable, _name, _guarded(_name))


@pytest.fixture(autouse=True)
def losable(monkeypatch):
    monkeypatch.setattr(devices, "LocalShard", Losable)
    monkeypatch.setattr(recovery, "_TICK_SECONDS", 0.002)
    monkeypatch.setattr(recovery, "_MAX_BACKOFF_SECONDS", 0)


def recovering(engine):
    loaded = engine._loaded
    watcher = recovery.Recovery(loaded.loop, loaded.placement)
    return engine._admin_tasks.spawn(watcher.run())


@pytest.mark.parametrize(("model", "draft"), [("gemma4", None), ("qwen35", "ngram")])
async def test_losses_amid_moves_and_preemptions_change_no_token(model, draft, monkeypatch):
    always_draft(monkeypatch)
    choose, place = random.Random(0), random.Random(1)
    prompts = [choose.choices(range(6, 20), k=choose.randint(1, 70)) for _ in range(6)]
    settings = {"devices": "cpu,cpu,cpu", "boundaries": [1, 3], "context": 256, "draft": draft}
    async with Engine.open(DATA / f"{model}.gguf", **settings) as engine:
        expected = [await reply_ids(engine, prompt, 30) for prompt in prompts]
        watch, layers, is_losing = recovering(engine), ends(engine.status())[-1], True

        async def stream(prompt, expected):
            while is_losing:
                assert await reply_ids(engine, prompt, 30) == expected

        streams = asyncio.gather(*map(stream, prompts, expected))
        for _ in range(25):
            doomed = choose.sample(engine._loaded.shards[1:], choose.randint(1, 2))
            for shard in doomed:
                shard.calls_left = choose.randint(1, 40)
            while any(shard.calls_left > 0 for shard in doomed) and not streams.done():
                with suppress(ConflictError, EngineError):
                    await engine.resize(sorted(place.choices(range(layers + 1), k=2)))
                await asyncio.sleep(0.002)
        is_losing = False
        await asyncio.wait_for(streams, 120)
        await transfers_ended(engine)
        assert not (watch.done() or engine.problem or pages_in_use(engine))
        assert any("cannot be reached" in d["reason"] for d in engine.balancer()["decisions"])


async def test_a_larger_budget_ends_an_outage():
    settings = {"devices": "cpu,cpu", "boundaries": [2], "context": 4096}
    async with Engine.open(DATA / "llama.gguf", **settings) as engine:
        expected, (own, _) = await reply_ids(engine, [5, 6]), engine.status()["shards"]
        await engine.set_budget(0, sum(own[f"{k}_bytes"] for k in ("weight", "state", "scratch")))
        recovering(engine)
        node = engine._loaded.shards[1]
        with mock.patch.object(node, "is_reachable", False):
            node.lose()
            await until(lambda: engine.problem)
            with one_line(ShardLostError, "It is gone.", "does not fit"):
                await reply_ids(engine, [5, 6])
            await engine.set_budget(0, 1 << 30)
            await until(lambda: not engine.problem)
            assert await reply_ids(engine, [5, 6]) == expected
        await until(lambda: ends(engine.status())[0] == 2)


async def test_a_resize_needs_the_word_of_a_shard_whose_layers_stay():
    async with Engine.open(DATA / "llama.gguf", devices="cpu,cpu,cpu", boundaries=[2, 4]) as engine:
        engine._loaded.shards[2].calls_left = 1
        with one_line(EngineError, "It is gone", "[2, 4, 6] serves on"):
            await engine.resize([1, 4])


async def test_a_reply_that_is_closed_during_an_interruption_leaves_nothing_to_reuse():
    async with Engine.open(DATA / "llama.gguf", devices="cpu,cpu", boundaries=[2]) as engine:
        loop = engine._loaded.loop
        with held_at(engine, 3):
            reply = asyncio.ensure_future(reply_ids(engine, [5, 6]))
            await until(lambda: any(s.generated == 3 for s in loop.scheduler.running))
            engine._loaded.shards[1].lose()
        await until(lambda: loop.is_interrupted)
        reply.cancel()
        await until(lambda: not loop.scheduler.running)
        assert not loop.scheduler.cache.prefixes


async def test_a_loss_ends_a_move_that_is_waiting_for_another_shard(monkeypatch):
    async def for_ever(layer):
        sending.set()
        await asyncio.Event().wait()

    async with Engine.open(DATA / "llama.gguf", devices="cpu,cpu,cpu", boundaries=[2, 6]) as engine:
        expected, sending, shards = (
            await reply_ids(engine, [5, 6]),
            asyncio.Event(),
            engine._loaded.shards,
        )
        recovering(engine)
        with monkeypatch.context() as patch:
            patch.setattr(shards[2], "receive", for_ever)
            move = asyncio.ensure_future(engine.resize([2, 4]))
            await sending.wait()
        shards[1].lose()
        with one_line(EngineError, "It is gone"):
            await move
        assert await reply_ids(engine, [5, 6]) == expected


async def test_layers_that_fail_to_move_back_are_tried_again(monkeypatch):
    async def once(layer):
        monkeypatch.setattr(node, "load", load)
        raise MemoryError("no room")

    monkeypatch.setattr(recovery, "RETRY_SECONDS", 0)
    async with Engine.open(DATA / "llama.gguf", devices="cpu,cpu", boundaries=[2]) as engine:
        node = engine._loaded.shards[1]
        load = node.load
        monkeypatch.setattr(node, "load", once)
        recovering(engine)
        node.lose()
        await until(lambda: engine.status()["version"] == 3)
        _, failed, moved = engine.balancer()["decisions"]
        assert "no room" in failed["outcome"] and moved["to"] == ends(engine.status()) == [2, 6]


async def test_after_a_loss_the_pool_shrinks_and_only_what_no_longer_fits_ends():
    async with Engine.open(DATA / "llama.gguf", devices="cpu,cpu", boundaries=[2]) as engine:
        prompts, placement = ([5, 6], [7] * 700), engine._loaded.placement
        expected = [await reply_ids(engine, prompt) for prompt in prompts]
        whole = placement.budgets.footprint.total_bytes(range(6), placement.pool.sizer.sized(640))
        await engine.set_budget(0, whole)
        recovering(engine)
        node, running = engine._loaded.shards[1], engine._loaded.loop.scheduler.running
        with mock.patch.object(node, "is_reachable", False):
            with held_at(engine, 5):
                replies = asyncio.gather(*(reply_ids(engine, prompt) for prompt in prompts))
                await until(lambda: any(s.generated == 5 for s in running))
                node.lose()
                await until(lambda: engine.status()["max_sequence_tokens"] == 640)
            short, long = await replies
            assert short == expected[0] and long == expected[1][: len(long)] and 0 < len(long) <= 5
        await until(lambda: engine.status()["context"] > 720)
        assert await reply_ids(engine, prompts[1]) == expected[1]


@pytest.mark.parametrize("context", [128, 1024])
@pytest.mark.parametrize("fault", ["loss", "silence"])
async def test_a_node_that_fails_while_the_pool_is_resized_costs_no_token(
    context, fault, monkeypatch
):
    async def resize_kv(*_):
        monkeypatch.setattr(node, "resize_kv", really)
        if fault == "silence":
            raise TimeoutError
        node.lose()
        raise ShardLostError(node.problem)

    settings = {"devices": "cpu,cpu", "boundaries": [2], "context": 256}
    async with Engine.open(DATA / "llama.gguf", **settings) as engine:
        expected, node = await reply_ids(engine, [5, 6]), engine._loaded.shards[1]
        really, running = node.resize_kv, engine._loaded.loop.scheduler.running
        recovering(engine)
        monkeypatch.setattr(node, "resize_kv", resize_kv)
        with held_at(engine, 5):
            reply = asyncio.ensure_future(reply_ids(engine, [5, 6]))
            await until(lambda: running and running[0].generated == 5)
            with one_line(EngineError, "could not be given"):
                await engine.resize(context=context)
        assert await reply == expected
        await until(lambda: (engine.status()["context"], ends(engine.status())) == (256, [2, 6]))
