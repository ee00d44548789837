"""Clients that leave, or stop reading."""

import asyncio

import pytest

from layershift.core.request import Request, Sampling
from layershift.web.generation import Generation
from tests.support import pages_in_use, until
from tests.web.harness import GREEDY, HELLO, Gate, run_server

ENDLESS = {"messages": HELLO, "ignore_eos": True}


@pytest.mark.parametrize("stream", [False, True])
async def test_leaving_frees_running_and_queued_sequences(stream):
    async with run_server(parallel=2) as server:
        gate = Gate(server.engine)
        body = {**ENDLESS, "n": 40, "stream": stream}
        calls = [asyncio.create_task(server.post("/v1/chat/completions", body)) for _ in range(3)]
        await until(lambda: server.engine.status()["sequences"] == {"running": 2, "waiting": 4})
        for call in calls:
            call.cancel()
        await until(lambda: gate.abandoned == 6 and server.sequences() == 0)
        assert gate.finished == 0


async def test_closing_the_socket_frees_its_sequence(server, gate, chat):
    await chat.send_json({"type": "message", **ENDLESS})
    assert (await chat.receive_json())["type"] == "token"
    await chat.close()
    await until(lambda: gate.abandoned and server.sequences() == 0)
    assert gate.finished == 0


async def test_a_client_that_stops_reading_holds_up_nobody(server):
    # Far more than the sockets' buffers hold.
    body = {**ENDLESS, "stream": True, "max_tokens": 600, "logprobs": True, "top_logprobs": 500}
    async with server.http.post("/v1/chat/completions", json=body) as stalled:
        await stalled.content.readline()
        await until(lambda: server.sequences() == 0)
        status, _ = await server.post("/v1/chat/completions", {"messages": HELLO, **GREEDY})
        assert status == 200
        assert (await stalled.read()).endswith(b"data: [DONE]\n\n")


async def test_a_reader_that_lags_gets_one_chunk(server):
    gate = Gate(server.engine)
    gate.opened.set()
    request = Request((7, 8, 9), Sampling(temperature=0), max_tokens=30, ignore_eos=True)
    with server.limiter.track("test", "test"):
        async with Generation(server.engine, [request]) as generation:
            await until(lambda: gate.finished)
            (arrived,) = [arrived async for arrived in generation]
    assert (len(arrived[0].tokens), arrived[0].finish_reason) == (30, "length")


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
async def test_leaving_in_the_queue_in_prefill_or_in_decode_frees_every_page(route):
    long = [{"role": "user", "content": "~" * 3000}]
    async with run_server(parallel=1) as server:
        gate = Gate(server.engine)

        def ask(messages):
            body = {"messages": messages, "input": messages, "ignore_eos": True, "stream": True}
            return server.http.post(route, json=body)

        async with ask(long) as prefilling, ask(HELLO) as queued:
            await until(lambda: pages_in_use(server.engine))
            queued.close()
            prefilling.close()
        await until(lambda: gate.abandoned == 2)
        async with ask(HELLO) as decoding:
            while b"delta" not in (line := await decoding.content.readline()):
                assert line
            decoding.close()
        await until(lambda: gate.abandoned == 3 and not pages_in_use(server.engine))
        assert (gate.finished, server.sequences()) == (0, 0)
