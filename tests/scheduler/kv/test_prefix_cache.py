"""Conversations are not computed twice, and what is reused changes no logit."""

import asyncio
import random
import shutil

import pytest

from layershift import Engine, loader
from layershift.core.errors import (
    ConflictError,
    EngineError,
    NotFoundError,
    RequestError,
    SnapshotError,
)
from layershift.model_io.gguf_reader import GGUFFile
from layershift.scheduler.kv import block_manager, transfer
from tests.logits import watching
from tests.support import (
    DATA,
    fail_in_the_last_shard,
    pages_in_use,
    spill_all,
    tiered_store,
    transfers_ended,
    until,
)

pytestmark = pytest.mark.usefixtures("lazy_templates")

# Drops the reasoning of earlier turns, and opens the reply's own, as Qwen's templates do.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)
every_kind = pytest.mark.parametrize("model", ["llama", "qwen35", "gemma4"])


def tokens(count, seed=0):
    return random.Random(seed).choices(range(10, 500), k=count)


def open_model(model, **settings):
    return Engine.open(
        DATA / f"{model}.gguf", **{"devices": "cpu,cpu", "boundaries": [2]} | settings
    )


async def ask(engine, prompt, count=8, **options):
    """(tokens with their exact logprobs, cached tokens)"""
    options = {"ignore_eos": True, "seed": 1, "logprobs": 3} | options
    chunks = [chunk async for chunk in engine.complete(prompt, max_tokens=count, **options)]
    return [token for chunk in chunks for token in chunk.tokens], chunks[-1].usage.cached_tokens


async def cached(engine, prompt, count=8):
    """And checks the reply against an uncached one."""
    reply, found = await ask(engine, prompt, count)
    assert await ask(engine, prompt, count, cache_prompt=False) == (reply, 0)
    return found


async def converse(engine, prompt, count=8):
    reply, _ = await ask(engine, prompt, count)
    return [*prompt, *(token.id for token in reply)]


@every_kind
async def test_after_a_restart_the_next_turn_reuses_all(model, tmp_path):
    async with open_model(model, cache_dir=tmp_path) as engine:
        history = await converse(engine, tokens(90), 40)
    async with open_model(model, cache_dir=tmp_path, devices="cpu", boundaries=None) as engine:
        assert await cached(engine, history + tokens(20, 1)) == len(history) - 1


@every_kind
@pytest.mark.parametrize("tier", ["device", "memory"])
async def test_regenerating_a_reply_longer_than_the_window_reuses_the_prompt(model, tier):
    async with open_model(model) as engine:
        await ask(engine, tokens(70), 200)
        for _ in range(2):
            if tier == "memory":
                await spill_all(engine)
            assert await cached(engine, tokens(70), 200) == 69


@every_kind
@pytest.mark.parametrize("tier", ["device", "memory"])
async def test_dropped_reasoning_costs_only_the_last_reply(model, tier, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(FORGETFUL)
    messages = []
    async with open_model(model, chat_template_file=template, parallel=1) as engine:
        end, before = engine.tokenizer.eos_id, 0
        for turn in range(12):
            messages.append({"role": "user", "content": f"Question {turn}, in some words."})
            prompt = await engine.encode_chat(messages)
            assert (await ask(engine, prompt, 90))[1] >= before
            before = len(prompt) - prompt[::-1].index(end)
            messages.append({"role": "assistant", "content": f"Hmm.</think>Answer {turn}."})
            if tier == "memory":
                await spill_all(engine)
        assert await cached(engine, await engine.encode_chat(messages)) >= before


@every_kind
async def test_conversations_share_their_system_prompt(model):
    system = {"role": "system", "content": "Answer in rhyme, and be brief about it. " * 6}
    async with open_model(model) as engine:
        first, second = [
            await engine.encode_chat([system, {"role": "user", "content": text * 30}])
            for text in ("One. ", "Two? ")
        ]
        await ask(engine, first, 100)
        alone = await engine.encode_chat([system], add_generation_prompt=False)
        assert await cached(engine, second) >= len(alone) - 1


async def test_another_model_of_the_same_name_or_another_cache_type_reuses_nothing(tmp_path):
    path = shutil.copy(DATA / "llama.gguf", tmp_path / "model.gguf")

    async def reused(**settings):
        async with Engine.open(path, cache_dir=tmp_path, **settings) as engine:
            return await cached(engine, tokens(60))

    assert [await reused(), await reused(), await reused(cache_type="q8_0")] == [0, 59, 0]
    with GGUFFile.open(path) as file, path.open("r+b") as bytes_:
        bytes_.seek(file.weights["blk.1.attn_v.weight"].offset)
        bytes_.write(bytes(4))
    assert await reused() == 0


@every_kind
async def test_requests_that_arrive_together_compute_their_common_start_once(model):
    prompts, steps = [tokens(300) + tokens(5, seed) for seed in range(1, 9)], []
    async with open_model(model, context=640) as engine:  # room for it twice, not eight times
        with watching(engine, steps.append):
            replies = await asyncio.gather(*(ask(engine, prompt) for prompt in prompts))
        assert [found for _, found in replies] == [0] + [300] * 7
        assert sum(step.token_count for step in steps) == 300 + 8 * (5 + 7)
        assert len({chunk.tables[0][-1] for chunk in steps[-3].chunks}) > 1
        for prompt, (reply, _) in zip(prompts, replies, strict=True):
            assert (await ask(engine, prompt, cache_prompt=False))[0] == reply


async def test_pages_are_shared_and_not_copied():
    async with open_model("llama") as engine:
        await ask(engine, tokens(320), 1)
        one = (await engine.snapshots())["tiers"]["device"]["bytes"]
        for seed in range(1, 6):
            await ask(engine, tokens(320) + tokens(16, seed), 1)
        assert (await engine.snapshots())["tiers"]["device"]["bytes"] == one * 25 // 20


@pytest.mark.parametrize("model", ["qwen35", "gemma4"])
async def test_an_edit_resumes_from_an_interval_and_then_from_where_it_parts(model, monkeypatch):
    monkeypatch.setattr(block_manager, "CHECKPOINT_INTERVAL", 128)
    async with open_model(model) as engine:
        await ask(engine, tokens(500))
        assert await cached(engine, tokens(300) + tokens(50, 1)) == 256
        assert await cached(engine, tokens(300) + tokens(50, 2)) == 300


@every_kind
async def test_a_conversation_that_fills_the_pool_is_still_reused(model):
    async with open_model(
        model, context=128, parallel=1, snapshot_ram=0, snapshot_disk=0
    ) as engine:
        await ask(engine, tokens(100), 28)
        assert (await ask(engine, tokens(100), 28, seed=2))[1] == 99


@every_kind
async def test_evicted_conversations_go_down_the_tiers_within_their_budgets(model):
    async with open_model(model, context=256) as engine:
        await ask(engine, tokens(200))
        size = (await engine.snapshots())["snapshots"][0]["bytes"]
    budgets = {"snapshot_ram": size * 5 // 2, "snapshot_disk": size * 7 // 2}
    async with open_model(model, context=256, **budgets) as engine:
        for seed in range(8):
            await ask(engine, tokens(200, seed))
        await transfers_ended(engine)
        await until(lambda: tiered_store(engine)._excess() <= 0)
        tiers = (await engine.snapshots())["tiers"]
        assert [tier["snapshots"] for tier in tiers.values()] == [1, 2, 3]
        assert all(tier["bytes"] <= tier["budget_bytes"] for tier in tiers.values())
        assert [await cached(engine, tokens(200, seed)) for seed in (2, 7, 0)] == [199, 199, 0]


async def test_closing_saves_the_newest_that_fit_beside_the_pins(tmp_path):
    async with open_model("llama", cache_dir=tmp_path) as engine:
        size = (await engine.pin_snapshot("pin", tokens(200, 99)))["bytes"]
        engine._loaded.loop.scheduler.cache.clear()
    settings = {"cache_dir": tmp_path, "snapshot_disk": size * 7 // 2}
    for seeds in range(6), [6]:
        async with open_model("llama", **settings) as engine:
            for seed in seeds:
                await ask(engine, tokens(200, seed), 1)
    async with open_model("llama", **settings) as engine:
        assert [await cached(engine, tokens(200, seed)) for seed in (4, 5, 6)] == [0, 199, 199]


@every_kind
@pytest.mark.parametrize("ram", [0, "1G"])
async def test_crowded_conversations_across_moves_keep_their_replies_and_leak_nothing(model, ram):
    choose = random.Random(0)

    async def talk(engine, seed, **options):
        history, found = tokens(40), 0
        for turn in range(4):
            prompt = history + tokens(9, seed * 10 + turn)
            if not options and choose.random() < 0.5:  # a client that leaves and asks again
                leaving = asyncio.create_task(ask(engine, prompt, 20))
                await asyncio.sleep(choose.random() / 100)
                leaving.cancel()
            reply, found = await ask(engine, prompt, 20, **options)
            history = [*prompt, *(token.id for token in reply)]
        return reply, found

    async def move(engine):
        while True:
            await engine.resize([choose.randint(0, engine.properties()["layers"])])

    async with open_model(model, context=320, parallel=4, snapshot_ram=ram) as engine:
        alone = [await talk(engine, seed, cache_prompt=False) for seed in range(1, 9)]
        moving = asyncio.create_task(move(engine))
        crowded = await asyncio.gather(*(talk(engine, seed) for seed in range(1, 9)))
        moving.cancel()
        assert [reply for reply, _ in crowded] == [reply for reply, _ in alone]
        assert min(found for _, found in crowded) >= 40 + 3 * 29 - 1
        await transfers_ended(engine)
        assert not pages_in_use(engine)


async def test_what_a_failed_step_left_is_not_reused(monkeypatch):
    async with open_model("llama", boundaries=[3]) as engine:
        await ask(engine, tokens(40), 1)
        with monkeypatch.context() as patch:
            fail_in_the_last_shard(patch)
            same_prefix = (ask(engine, tokens(200)) for _ in range(2))
            for outcome in await asyncio.gather(*same_prefix, return_exceptions=True):
                assert isinstance(outcome, EngineError)
        assert await cached(engine, tokens(200)) == 40


@pytest.mark.parametrize("call", ["read_state", "write_state"])
async def test_a_copy_that_fails_costs_only_time(call, monkeypatch, caplog):
    async def fail(*_):
        raise MemoryError("no room")

    async with open_model("qwen35") as engine:
        for shard in engine._loaded.shards:
            monkeypatch.setattr(shard, call, fail)
        await ask(engine, tokens(60))
        await spill_all(engine)
        assert await cached(engine, tokens(60)) == 0
        assert not pages_in_use(engine)
    assert "no room" in caplog.text


async def test_a_snapshot_that_would_exhaust_the_ram_is_not_taken(monkeypatch, caplog):
    monkeypatch.setattr(transfer, "_LARGE_SNAPSHOT", 0)
    monkeypatch.setattr(loader, "available_memory", lambda: 200 << 10)
    async with open_model("llama") as engine:  # a token has 1.5 KiB
        for length in 60, 120:
            await ask(engine, tokens(length, seed=length))
        await spill_all(engine)
        assert caplog.text.count("of RAM is free") == 1
        assert [await cached(engine, tokens(n, seed=n)) for n in (60, 120)] == [59, 0]
        with pytest.raises(SnapshotError, match="of RAM is free"):
            await engine.pin_snapshot("large", tokens(120))
        assert not pages_in_use(engine)


async def test_a_pin_that_a_device_failed_to_take_is_offered_again(monkeypatch):
    async with open_model("llama", devices="cpu", boundaries=None) as engine:
        await engine.pin_snapshot("pin", tokens(60))
        loaded = engine._loaded
        for is_broken, expected in (True, 0), (False, 59):
            loaded.loop.scheduler.cache.clear()
            with monkeypatch.context() as patch:
                if is_broken:
                    patch.setattr(loaded.shards[0], "write_state", None)
                assert await cached(engine, tokens(60)) == expected
            store = tiered_store(engine)
            store._rejected = dict.fromkeys(store._rejected, 0.0)  # its time is up
            await store.refresh()


async def test_a_stream_goes_on_while_a_snapshot_is_read(monkeypatch):
    async with open_model("llama") as engine:
        await ask(engine, tokens(60))
        shard, release = engine._loaded.shards[0], asyncio.Event()

        async def slowly(wanted, read=shard.read_state):
            await release.wait()
            return await read(wanted)

        monkeypatch.setattr(shard, "read_state", slowly)
        spilling = asyncio.create_task(spill_all(engine))
        await ask(engine, tokens(9, 1), 50, cache_prompt=False)
        waiting = asyncio.create_task(cached(engine, tokens(60)))
        await ask(engine, tokens(9, 1), 50, cache_prompt=False)
        release.set()
        await spilling
        assert await waiting == 59


@every_kind
async def test_a_pin_is_reused_to_its_last_token(model, tmp_path):
    async with open_model(model, cache_dir=tmp_path) as engine:
        assert (await engine.pin_snapshot("a/../b", tokens(77)))["tokens"] == 77
        engine._loaded.loop.scheduler.cache.clear()
        await ask(engine, tokens(70), 1)  # nearly as good, and nearer
        assert await cached(engine, tokens(77) + tokens(3, 1)) == 77
        engine._loaded.loop.scheduler.cache.clear()
        assert await cached(engine, tokens(77)) == 76
        await engine.delete_snapshot("a/../b")
        with pytest.raises(NotFoundError):
            await engine.delete_snapshot("a/../b")
        with pytest.raises(RequestError, match="1 to 200"):
            await engine.pin_snapshot(" ", tokens(5))
        assert not pages_in_use(engine)
    async with open_model(model, snapshot_disk=0) as engine:
        with pytest.raises(ConflictError, match="--snapshot-disk"):
            await engine.pin_snapshot("a", tokens(5))


async def test_a_pin_is_found_under_any_number_of_conversations(monkeypatch):
    monkeypatch.setattr("layershift.scheduler.kv.prefix_cache._MAX_CANDIDATES", 3)
    async with open_model("qwen35") as engine:
        await engine.pin_snapshot("system", tokens(40))
        engine._loaded.loop.scheduler.cache.clear()
        for turn in range(6):
            assert (await ask(engine, [*tokens(40), 11, 20 + turn, 12, 13], 1))[1] == 40
            await spill_all(engine)
