"""A URL store under a real engine and server, while its own server misbehaves."""

import json

import pytest

from layershift import Engine
from tests.logits import assert_same_bits, logits_of, run_alone
from tests.stores.experts.support import GRANITE, flipped
from tests.web.harness import run_server

SMALL = {"expert_cache": "100k"}
REQUEST = {"prompt": [11, 12, 13, 14], "max_tokens": 3, "temperature": 0, "logprobs": 1}
REQUEST |= {"ignore_eos": True, "cache_prompt": False}


async def test_the_logits_are_the_same_through_dropped_connections(files):
    prompt = range(10, 40)
    async with Engine.open(GRANITE, expert_store=files.url(), **SMALL) as engine:
        files.faults.extend(["drop", None, None, "hang up", None, 503, None, "drop"])
        run = await run_alone(engine, prompt)
    assert not files.faults
    assert_same_bits(run.logits, await logits_of(GRANITE, prompt, expert_store="resident"))


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("ignore ranges", "ignores range"),
        ("change", "is not the same file"),
        ("drop", "after 5 attempts"),
    ],
)
async def test_a_fault_ends_requests_clearly_and_the_server_serves_on(files, fault, said):
    url, whole = files.url(login="alice:hunter2@") + "?sig=sesame", GRANITE.read_bytes()
    async with run_server(model=GRANITE, boundaries=[2], expert_store=url, **SMALL) as server:
        _, before = await server.post("/v1/completions", REQUEST)
        if fault == "change":
            files.files[GRANITE.name] = flipped(whole, len(whole) // 2)
        else:
            files.lasting = fault
        code, failed = await server.post("/v1/completions", REQUEST)
        assert code == 500
        assert said in failed["error"]["message"]
        async with server.http.post("/v1/completions", json=REQUEST | {"stream": True}) as stream:
            assert said in await stream.text()
        _, status = await server.get("/admin/shards")
        assert status["experts"]["store"] == files.url()
        told = json.dumps([failed, status, await server.get("/health"), await server.get("/props")])
        assert "hunter2" not in told
        assert "sesame" not in told

        files.files[GRANITE.name], files.lasting = whole, None
        code, after = await server.post("/v1/completions", REQUEST)
        assert (code, after["choices"]) == (200, before["choices"])
        assert await server.get("/health") == (200, {"status": "ok"})
