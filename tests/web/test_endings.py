"""Requests that are cut off, outlive their client, or would hold too much."""

import asyncio
import gc
import json
import threading

import pytest

from layershift import expert_stores
from layershift.core.errors import ConflictError
from tests.support import DATA, held_at, until
from tests.web.harness import run_server

BODY = {"prompt": [5, 6, 7], "max_tokens": 50, "ignore_eos": True}


async def test_a_request_that_the_drain_cuts_off_gets_503(server):
    with held_at(server.engine, 1):
        asked = asyncio.create_task(server.post("/v1/completions", BODY))
        await until(server.sequences)
        await server.limiter.drain(0)
        await server.engine.close()
    assert (await asked)[0] == 503


async def test_a_refused_resize_whose_client_has_left_logs_nothing(server, monkeypatch, caplog):
    begun, may_refuse = asyncio.Event(), asyncio.Event()

    async def refuse(*_):
        begun.set()
        await may_refuse.wait()
        raise ConflictError("It does not fit.")

    monkeypatch.setattr(server.engine._loaded.placement, "resize", refuse)
    asked = asyncio.create_task(server.post("/admin/resize", {"boundaries": [1, 6]}))
    await begun.wait()
    asked.cancel()
    await until(lambda: not server.limiter._active)
    may_refuse.set()
    await asyncio.sleep(0.05)
    gc.collect()
    assert not [record for record in caplog.records if record.exc_info]


async def test_a_plug_ins_read_that_hangs_fails_its_request_alone():
    is_well, is_over = threading.Event(), threading.Event()

    class Hanging(expert_stores.ReadingStore):
        def read(self, key):
            if not is_well.is_set():
                is_over.wait(60)
            return self.model.read(key)

    expert_stores.register("hanging", Hanging)
    options = {"deadline": 0.2, "threads": 1}
    settings = {"expert_store": "hanging", "expert_cache": "100k", "expert_options": options}
    is_well.set()
    async with run_server(model=DATA / "granitemoe.gguf", boundaries=None, **settings) as server:
        is_well.clear()
        status, answer = await server.post("/v1/completions", BODY)
        assert status == 500 and "no answer within 0.2 seconds" in answer["error"]["message"]
        is_well.set()
        assert (await server.post("/v1/completions", BODY))[0] == 200
    is_over.set()


async def test_no_more_choices_are_in_the_engine_than_can_run():
    async with run_server(parallel=4) as server:
        with held_at(server.engine, 1):
            asked = asyncio.create_task(
                server.post("/v1/completions", BODY | {"n": 40, "max_tokens": 3})
            )
            await until(lambda: server.sequences() >= 4)
            await asyncio.sleep(0.1)
            assert server.sequences() == 4
        assert len((await asked)[1]["choices"]) == 40


@pytest.mark.parametrize("with_pieces", [False, True])
async def test_a_huge_text_is_tokenized_and_sent_a_part_at_a_time(server, with_pieces):
    text = "天气 is fine. " * 30_000
    body = {"content": text, "with_pieces": with_pieces}
    async with server.http.post("/tokenize", json=body) as response:
        assert response.content_length is None
        tokens = json.loads(await response.read())["tokens"]
    ids = [token["id"] for token in tokens] if with_pieces else tokens
    assert ids == server.engine.tokenizer._bpe.encode(text).ids
