"""The KV pool growing and shrinking under a real engine's replies."""

import asyncio
import mmap
import random
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from layershift import Engine
from layershift.core.errors import ConflictError, ContextOverflowError, EngineError
from layershift.scheduler.placement import expert_offload, initial, manager, pool_size
from layershift.shards import monitor
from tests.drafts import always_draft
from tests.logits import loop_of, watching
from tests.models.edits import ModelCopy
from tests.scheduler.placement.test_migration import held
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

pytestmark = pytest.mark.usefixtures("lazy_templates")

LLAMA, TOKEN_BYTES = DATA / "llama.gguf", 1536
PROMPT, PAGE_MAP = list(range(6, 46)), Path("/proc/self/pagemap")


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(manager, "TICK_SECONDS", 0.01)


def text(seed, length):
    return random.Random(seed).choices(range(6, 500), k=length)


def sizes(engine):
    status = engine.status()
    return status["context"], status["max_sequence_tokens"]


def budget_for(engine, context):
    """What the first shard needs for a context."""
    placement = engine._loaded.placement
    layers, capacity = placement.layout.ranges[0], placement.pool.sizer.sized(context)
    return placement.budgets.footprint.total_bytes(layers, capacity)


@asynccontextmanager
async def in_mid_reply(engine, *replies, at=8):
    """Yields the replies' future. Each has begun, and none can end within the block."""
    running = loop_of(engine).scheduler.running
    with held_at(engine, at):
        future = asyncio.gather(*replies)
        await until(lambda: any(s.generated >= at for s in running))
        assert len(running) == len(replies)
        yield future


def resident_bytes(engine):
    """The memory that the system has committed to the KV buffers' mappings."""
    total = 0
    with PAGE_MAP.open("rb") as pages:
        for buffer in (b for shard in engine._loaded.shards for b in shard._states.values()):
            pages.seek(buffer.base.ctypes.data // mmap.PAGESIZE * 8)
            entries = np.frombuffer(pages.read(buffer.base.nbytes // mmap.PAGESIZE * 8), np.uint64)
            total += int(np.count_nonzero(entries >> np.uint64(62))) * mmap.PAGESIZE
    return total


async def test_a_budget_that_halves_in_mid_reply_shrinks_the_pool_and_the_reply_goes_on_unchanged():
    async with Engine.open(LLAMA, devices="cpu") as engine:
        expected, computed = await reply_ids(engine, PROMPT, 60, cache_prompt=False), []
        for seed in range(4):  # so that the reply's pages lie beyond the smaller pool
            await reply_ids(engine, text(seed, 500), 1)
        whole = held(engine.status()["shards"][0])
        with watching(engine, lambda step: computed.append(step.token_count)):
            async with in_mid_reply(engine, reply_ids(engine, PROMPT, 60)) as reply:
                (sequence,) = (scheduler := loop_of(engine).scheduler).running
                (before,) = map(list, scheduler.blocks.tables(sequence).values())
                status = await engine.set_budget(0, whole // 2)
                assert whole // 2 - 16 * TOKEN_BYTES < held(status["shards"][0]) <= whole // 2
                assert status["context"] == status["max_sequence_tokens"] < 16 * min(before)
                assert scheduler.running == [sequence] and not sequence.was_preempted
            assert await reply == [expected]
        assert sum(computed) == len(PROMPT) + 59
        assert (await engine.set_budget(0, whole))["context"] == 4096
        # The oldest prefix gave way, to host memory.
        chunks = [chunk async for chunk in engine.complete(text(0, 500), max_tokens=1)]
        assert chunks[-1].usage.cached_tokens == 499


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("gemma4", {}),  # sliding windows and shared KV
        ("qwen35", {"draft": "ngram"}),  # recurrent state, with rollbacks
        ("deepseek4", {"cache_type": "q8_0"}),  # compressed attention
        ("qwen35", {"draft": DATA / "heads" / "mtp-qwen35.gguf"}),  # a head, with KV of its own
        ("llama", {"snapshot_ram": 0, "snapshot_disk": 0}),  # a preempted reply is recomputed
    ],
)
async def test_random_resizes_with_faults_change_no_bit_and_leak_no_page(
    model, settings, monkeypatch
):
    always_draft(monkeypatch)
    choose, failed = random.Random(0), set()
    start = choose.choices(range(6, 20), k=20)
    prompts = [start[: 20 * (n % 2)] + choose.choices(range(6, 20), k=9 * n) for n in range(1, 6)]
    settings = {"devices": "cpu,cpu", "boundaries": [2], "context": 512} | settings
    async with Engine.open(DATA / f"{model}.gguf", **settings) as engine:
        expected = [await reply_ids(engine, prompt, 20) for prompt in prompts]
        is_resizing, steps = True, []

        async def stream(prompt, expected):
            while is_resizing:
                assert await reply_ids(engine, prompt, 20) == expected

        async def fail(*_):
            failed.add(call)
            raise MemoryError("injected")

        streams = asyncio.gather(*map(stream, prompts, expected))
        with watching(engine, steps.append):
            for turn in range(36):
                context = choose.randint(*((90, 130), (200, 900))[turn % 2])
                boundaries = choose.choice([None, None, [choose.randint(0, 6)]])
                call = {4: "resize_kv", 7: "resize_kv", 10: "copy_pages"}.get(turn % 12)
                with monkeypatch.context() as patch, suppress(EngineError if call else ()):
                    for shard in engine._loaded.shards[turn // 12 % 2 :] if call else ():
                        patch.setattr(shard, call, fail)
                    assert (await engine.resize(boundaries, context=context))["context"] == context
                steps.clear()
                await until(lambda: len(steps) > 3 or streams.done())
        is_resizing = False
        await streams
        await transfers_ended(engine)
        assert "resize_kv" in failed and not pages_in_use(engine)


async def test_only_as_many_sequences_are_preempted_as_must_be_and_none_is_computed_twice():
    prompts, computed = [text(seed, 70) for seed in range(3)], []
    async with Engine.open(LLAMA, context=1024) as engine:
        expected = [await reply_ids(engine, p, 20, cache_prompt=False) for p in prompts]
        replies = (reply_ids(engine, prompt, 20) for prompt in prompts)
        with watching(engine, lambda step: computed.append(step.token_count)):
            async with in_mid_reply(engine, *replies) as future:
                running = loop_of(engine).scheduler.running
                oldest = running[:2]
                assert (await engine.resize(context=240))["sequences"]["waiting"] == 0
                assert (await engine.resize(context=224))["sequences"]["waiting"] == 1
                assert running == oldest
            assert await future == expected
        assert sum(computed) == 3 * (70 + 19)


async def test_a_reply_ends_at_a_lower_limit_unless_that_rises_again():
    async with Engine.open(LLAMA) as engine:
        expected = await reply_ids(engine, PROMPT, 60)
        for contexts, length in ([64], 24), ([64, 0], 60):
            async with in_mid_reply(engine, reply_ids(engine, PROMPT, 60)) as reply:
                for context in contexts:
                    await engine.resize(context=context)
            assert await reply == [expected[:length]]
            await engine.resize(context=0)


async def test_a_change_that_would_cut_a_request_short_is_refused():
    async with Engine.open(LLAMA) as engine:
        async with in_mid_reply(engine, reply_ids(engine, text(0, 600), 20)) as reply:
            with one_line(ConflictError, "needs a context of 609 tokens, not 608"):
                await engine.resize(context=608)
            with one_line(ConflictError, "needs", "wait for the request of 609 tokens"):
                await engine.set_budget(0, budget_for(engine, 608))
            assert sizes(engine) == (4096, 4096)
        assert len((await reply)[0]) == 20
        await engine.set_budget(0, budget_for(engine, 608))
        with one_line(ContextOverflowError, "700 tokens > 608 maximum"):
            await reply_ids(engine, text(0, 700))


async def test_a_fixed_context_is_a_promise_until_it_is_undone():
    async with Engine.open(LLAMA, context=2048) as engine:
        with one_line(ConflictError, "lower the context, which is fixed"):
            await engine.set_budget(0, budget := budget_for(engine, 1024))
        assert not (await engine.resize(context=-1))["pool"]["fixed"]
        assert sizes(engine) == (4096, 4096)
        await engine.set_budget(0, budget)
        with one_line(ConflictError, "context of 1025 does not fit", "fits there is 1024"):
            await engine.resize(context=1025)
        assert sizes(engine) == (1024, 1024) and not engine.status()["pool"]["fixed"]


async def test_a_move_borrows_its_room_from_the_pool_and_gives_it_back(monkeypatch):
    async with Engine.open(LLAMA, devices="cpu,cpu", boundaries=[2], memory="cpu=8M") as engine:
        expected, (context, _) = await reply_ids(engine, PROMPT), sizes(engine)
        assert 0 <= (8 << 20) - sum(map(held, engine.status()["shards"])) < 16 * TOKEN_BYTES
        shard, during = engine._loaded.shards[0], []

        async def load(layer, really=shard.load):
            during.append(sizes(engine))
            if layer == 4:
                raise MemoryError("no room")
            await really(layer)

        monkeypatch.setattr(shard, "load", load)
        async with in_mid_reply(engine, reply_ids(engine, PROMPT)) as reply:
            assert ends(await engine.resize([4])) == [4, 6]
            assert sizes(engine) == (context, context)
            with one_line(EngineError, "no room"):
                await engine.resize([5])
            assert sizes(engine) == (context, context)
        assert await reply == [expected]
        assert all(0.7 * context < lent < longest == context for lent, longest in during)


@asynccontextmanager
async def with_room_to_grow(monkeypatch, **settings):
    """An engine whose pool rests at 512 tokens, in RAM that has room for 4,096."""
    monkeypatch.setattr(initial, "LONG_CONTEXT", 512)
    monkeypatch.setattr(pool_size, "_RESTING_OF_FREE_RAM", 0)
    async with Engine.open(LLAMA, **settings) as engine:
        assert sizes(engine) == (512, 4096)
        yield engine


@pytest.mark.parametrize(("prompt", "reply"), [(700, 8), (490, 40)])
async def test_the_pool_grows_for_a_sequence_that_needs_it(prompt, reply, monkeypatch):
    async with Engine.open(LLAMA) as engine:
        expected = await reply_ids(engine, text(0, prompt), reply)
    async with with_room_to_grow(monkeypatch) as engine:
        async with engine._loaded.placement.lock:  # so that it has to wait
            long = asyncio.ensure_future(reply_ids(engine, text(0, prompt), reply))
            await until(lambda: any(len(s.tokens) > 512 for s in sequences_of(engine)))
            if prompt > 512:  # a short request overtakes it
                assert len(await reply_ids(engine, [5, 6], 1)) == 1
        assert await long == expected
        assert prompt + reply <= sizes(engine)[0] < 2048


async def test_snapshots_get_only_ram_that_the_largest_pool_leaves(monkeypatch):
    free = 6 << 20  # as in a container, whose limit psutil does not see
    monkeypatch.setattr(monitor, "host_memory", lambda: (free, free))
    monkeypatch.setattr(initial, "LONG_CONTEXT", 512)
    async with Engine.open(LLAMA, devices="cpu") as engine:
        context, longest = sizes(engine)
        assert context < longest < 4096
        snapshots = engine.status()["snapshots"]["memory"]["budget_bytes"]
        assert snapshots == (free - budget_for(engine, longest)) // 4


def sequences_of(engine):
    return loop_of(engine).scheduler.sequences.values()


async def test_the_pool_grows_for_sequences_that_do_not_fit_side_by_side(monkeypatch):
    async with with_room_to_grow(monkeypatch) as engine:
        with held_at(engine, 1):
            replies = asyncio.gather(*(reply_ids(engine, text(n, 300), 4) for n in range(2)))
            await until(lambda: sizes(engine)[0] > 600)
        await replies


async def test_without_the_memory_to_grow_a_request_is_told_the_limit(monkeypatch, caplog):
    async with with_room_to_grow(monkeypatch) as engine:
        expected, (shard,) = await reply_ids(engine, PROMPT), engine._loaded.shards

        async def resize_kv(capacity, used, really=shard.resize_kv):
            if capacity.context > 1000:
                raise MemoryError("the system refused")
            await really(capacity, used)

        monkeypatch.setattr(shard, "resize_kv", resize_kv)
        with one_line(ContextOverflowError, "1100 tokens > 512 maximum"):
            await reply_ids(engine, text(0, 1100))
        assert "the system refused. Sequences have up to 512 tokens for now." in caplog.text
        assert await reply_ids(engine, PROMPT) == expected
        engine._loaded.placement.pool._retry_at = 0
        await until(lambda: sizes(engine)[1] == 4096)
        # The next step up is too much, but what this one needs is not.
        assert len(await reply_ids(engine, text(0, 900), 2)) == 2


async def test_layers_move_to_make_room_for_a_long_sequence(monkeypatch):
    monkeypatch.setattr(manager.Balancer, "decide", lambda *_: None)
    monkeypatch.setattr(pool_size, "MODEST_CONTEXT", 600)
    async with Engine.open(LLAMA, devices="cpu,cpu", boundaries=[5]) as engine:
        expected = await reply_ids(engine, text(0, 900), 4)
        await engine.set_budget(0, budget_for(engine, 800))
        assert (sizes(engine), ends(engine.status())) == ((800, 800), [5, 6])
        engine.balancer(enabled=True)
        await until(lambda: sizes(engine) == (800, 4096))
        assert await reply_ids(engine, text(0, 900), 4) == expected
        assert ends(engine.status())[0] < 5
        assert "long sequence" in engine.balancer()["decisions"][-1]["reason"]


async def test_an_expert_cache_lends_a_long_sequence_its_memory_and_gets_it_back(monkeypatch):
    monkeypatch.setattr(expert_offload, "_DEFAULT_CONTEXT", 512)
    settings = {"expert_store": "disk", "step_tokens": 64, "memory": "cpu=3300K"}
    async with Engine.open(DATA / "qwen3moe.gguf", **settings) as engine:

        def cached():
            status = engine.status()
            assert held(status["shards"][0]) <= 3300 << 10
            return status["experts"]["cache_bytes"]

        (context, longest), before = sizes(engine), cached()
        assert context == 512 < longest
        await reply_ids(engine, text(0, 520), 2)
        assert sizes(engine)[0] > 520 and cached() < before
        engine._loaded.placement.pool._wish_ends = 0
        await until(lambda: sizes(engine)[0] == 512 and cached() == before)


@pytest.mark.skipif(not PAGE_MAP.exists(), reason="it needs Linux's /proc")
async def test_a_long_context_takes_memory_only_as_it_is_used_and_gives_it_back(tmp_path):
    model = ModelCopy.of("llama")
    model.keys["context_length"] = 131_072
    async with Engine.open(model.write(tmp_path / "long.gguf"), snapshot_ram=0) as engine:
        assert sizes(engine)[1] == 131_072
        await engine.resize(context=131_072)
        # A neighbour's huge page may reach 2 MiB into either end of a buffer.
        assert resident_bytes(engine) <= 6 * (4 << 20)  # an eighth of the pool
        for seed in range(4):
            await reply_ids(engine, text(seed, 256), 1)
        buffers = list(engine._loaded.shards[0]._states.values())
        assert all(buffer[17:65].any(axis=1).all() for buffer in buffers)
        await engine.resize(context=256)
        # Memory that the system has taken back reads as zeros.
        assert all(buffer[1:17].any() and not buffer[32:65].any() for buffer in buffers)
