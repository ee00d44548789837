import asyncio
import gc
import threading
import weakref

import psutil
import pytest

from layershift import Engine
from layershift.core.errors import ConflictError, EngineError, RequestError, SettingError
from layershift.core.request import Request
from layershift.kernels.cpu import library
from layershift.kernels.cpu.runner import CpuRunner
from tests.support import (
    DATA,
    ends,
    fail_in_the_last_shard,
    held_at,
    pages_in_use,
    reply_ids,
    skip_ahead,
    transfers_ended,
    until,
)

MODEL = DATA / "llama.gguf"
PROMPT = list(range(10, 50))
TIMEOUT = 1000  # of a resize. It runs out only where a test skips ahead


@pytest.fixture
async def engine():
    async with Engine.open(
        MODEL, devices="cpu,cpu", boundaries=[3], resize_timeout=TIMEOUT
    ) as engine:
        yield engine


async def test_chat_streams_text_and_ends_with_usage(engine):
    messages = [{"role": "user", "content": "Hello"}]
    chunks = [chunk async for chunk in engine.chat(messages, max_tokens=9, ignore_eos=True)]
    assert [chunk.finish_reason for chunk in chunks] == [None] * 8 + ["length"]
    assert chunks[-1].usage.completion_tokens == 9
    ids = [token.id for chunk in chunks for token in chunk.tokens]
    assert "".join(chunk.text for chunk in chunks) == engine.tokenizer.decode(ids)


async def test_a_reader_who_leaves_frees_the_pages(engine):
    chunks = engine.complete(PROMPT, ignore_eos=True)
    await anext(chunks)
    assert pages_in_use(engine)
    await chunks.aclose()
    assert not pages_in_use(engine)
    assert engine.status()["sequences"] == {"running": 0, "waiting": 0}


async def test_requests_share_too_few_pages_and_get_their_own_replies():
    async with Engine.open(MODEL, devices="cpu,cpu", boundaries=[3], context=96) as engine:
        prompts = [PROMPT[: 3 + 4 * i] for i in range(9)]
        alone = [await reply_ids(engine, prompt, 55) for prompt in prompts]
        assert await asyncio.gather(*(reply_ids(engine, p, 55) for p in prompts)) == alone
        await transfers_ended(engine)
        assert not pages_in_use(engine)


async def test_a_prompt_may_fill_the_context_but_for_one_token():
    async with Engine.open(MODEL, context=40) as engine:
        assert len(await reply_ids(engine, PROMPT[:39])) == 1
        with pytest.raises(RequestError, match=r"41 tokens.* 40"):
            await reply_ids(engine, [*PROMPT, 1])


@pytest.mark.parametrize("prompt", [[], [512], [-1], [1.5]])
async def test_ids_that_the_model_lacks_are_refused(engine, prompt):
    with pytest.raises(RequestError):
        await reply_ids(engine, prompt)


async def test_a_move_frees_the_old_copy(engine):
    first = engine._loaded.shards[0]
    arrays = [*first._states.values()]
    arrays += [
        getattr(p, "weight", None) and p.data for b in first._bundles.values() for p in b.values()
    ]
    mappings = [weakref.ref(array.base) for array in arrays if array is not None]
    del arrays
    gc.disable()  # memory must not wait for the cycle collector
    try:
        status = await engine.resize([0])
        assert not any(mapping() is not None for mapping in mappings)
    finally:
        gc.enable()
    assert (status["moved_layers"], status["version"]) == (3, 2)
    assert status["shards"][0]["weight_bytes"] == status["shards"][0]["state_bytes"] == 0


@pytest.mark.parametrize("call", ["load", "prepare", "read_state", "write_state"])
@pytest.mark.parametrize("fault", ["raises", "hangs"])
async def test_a_failed_move_leaves_the_old_layout_serving(engine, monkeypatch, call, fault):
    async def broken(*arguments):
        if fault == "hangs":
            skip_ahead(TIMEOUT)
            await asyncio.Event().wait()
        raise MemoryError("no room")

    expected = await reply_ids(engine, PROMPT, 200)
    shards = engine._loaded.shards
    held = [set(shard._bundles) for shard in shards]
    reply = asyncio.create_task(reply_ids(engine, PROMPT, 200))
    said = "no room" if fault == "raises" else "did not answer"
    with held_at(engine, 190):
        while not pages_in_use(engine):
            await asyncio.sleep(0)
        with monkeypatch.context() as patch:
            for shard in shards:
                patch.setattr(shard, call, broken)
            with pytest.raises(EngineError, match=said):
                await engine.resize([5])
        assert (ends(engine.status()), engine.status()["version"]) == ([3, 6], 1)
        assert [set(shard._bundles) for shard in shards] == held
        assert (await engine.resize([1]))["version"] == 2
    assert await reply == expected


async def test_a_step_that_hangs_fails_the_resize_only(engine, monkeypatch):
    expected, release, replay = await reply_ids(engine, PROMPT), threading.Event(), CpuRunner.replay
    monkeypatch.setattr(CpuRunner, "replay", lambda *given: release.wait() and replay(*given))
    reply = asyncio.create_task(reply_ids(engine, PROMPT))
    resize = asyncio.create_task(engine.resize([5]))
    while not (engine._loaded.loop._is_paused or resize.done()):
        await asyncio.sleep(0.005)
    skip_ahead(TIMEOUT)
    with pytest.raises(EngineError, match="did not answer"):
        await resize
    release.set()
    assert await reply == expected
    assert ends(engine.status()) == [3, 6]


async def test_resizes_take_turns_and_a_stale_version_is_refused(engine):
    both = engine.resize([1], expected_version=1), engine.resize([5], expected_version=1)
    first, second = await asyncio.gather(*both, return_exceptions=True)
    assert first["version"] == 2
    assert isinstance(second, ConflictError)
    assert (await engine.resize([4], dry_run=True))["shards"][0]["end"] == 4
    assert ends(engine.status()) == [1, 6]


async def test_out_of_memory_in_the_second_shard_ends_only_that_request(engine, monkeypatch):
    expected = await reply_ids(engine, PROMPT)
    with monkeypatch.context() as patch:
        fail_in_the_last_shard(patch)
        with pytest.raises(EngineError, match="out of memory"):
            await reply_ids(engine, PROMPT)
        assert "out of memory" in engine.problem
    while engine.problem:  # it recovers without being sent anything
        await asyncio.sleep(0.05)
    assert await reply_ids(engine, PROMPT) == expected
    assert not pages_in_use(engine)


async def test_a_reply_that_is_first_read_after_closing_fails():
    async with Engine.open(MODEL) as engine:
        chunks = engine.generate(Request((1, 2, 3)))
    with pytest.raises(EngineError, match="closed"):
        await anext(chunks)


async def test_closing_ends_replies_and_threads():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before = threads()
    async with Engine.open(MODEL, threads=3) as engine:
        chunks = engine.complete(PROMPT, ignore_eos=True)
        await anext(chunks)
        own = threads() - before
    with pytest.raises(EngineError, match="closed"):
        async for _ in chunks:
            pass
    await until(lambda: len(own - threads()) >= 4)  # the loop's executor keeps its own


async def test_without_the_c_kernels_it_serves_and_says_why_it_is_slow(monkeypatch, caplog):
    monkeypatch.setattr(library, "load", lambda: None)
    async with Engine.open(MODEL) as engine:
        assert len(await reply_ids(engine, PROMPT, 3)) == 3
        assert "matmul" in engine.properties()["fallbacks"]
    assert "C compiler" in caplog.text


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"devices": "cpu:9999"}, "usable cores"),
        ({"devices": "cpu,cpu", "boundaries": "4,2"}, "--boundaries.*decrease"),
        ({"context": 10**12}, "cpu needs .* and has .* largest context that fits is -c"),
        ({"cache_type": "q3"}, "--cache-type"),
    ],
)
async def test_bad_settings_are_named(settings, said):
    with pytest.raises(SettingError, match=said):
        async with Engine.open(MODEL, **settings):
            pass
