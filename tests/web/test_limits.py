"""The limits of docs/service.md, and the drain."""

import asyncio
import gzip
import json
import re
import socket
import zlib
from unittest import mock

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layershift.core.errors import RequestError
from layershift.web import generation, http, limits
from tests.support import until
from tests.web.harness import GREEDY, HELLO, Gate, read_reply, run_server, say

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODY = {"prompt": "Hi", **GREEDY}


async def refused(server, status, route=COMPLETIONS, body=None, **options):
    found, answer = await server.post(route, body, **options)
    assert found == status, answer
    return answer["error"]["message"]


async def begin_post(server, body, length=None):
    """A socket that has sent a request, and reads nothing unless asked to."""
    connection, loop = socket.socket(), asyncio.get_running_loop()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.setblocking(False)
    await loop.sock_connect(connection, ("127.0.0.1", server.port))
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Length: {length or len(body)}\r\n\r\n"
    await loop.sock_sendall(connection, head.encode() + body)
    return connection


async def test_a_compressed_body_is_held_to_the_limit_once_decompressed(server):
    raw = json.dumps(BODY).encode()
    for encoding, data in ("gzip", gzip.compress(raw)), ("deflate", zlib.compress(raw)):
        answer = await server.post(COMPLETIONS, data=data, headers={"Content-Encoding": encoding})
        assert answer[0] == 200
    for status, encoding, data in (
        (413, "gzip", gzip.compress(raw + b" " * http.MAX_BODY, 1)),
        (400, "gzip", raw),
        (400, "gzip", gzip.compress(raw)[:30]),
        (415, "br", raw),
    ):
        await refused(server, status, data=data, headers={"Content-Encoding": encoding})


async def test_a_frame_over_the_limit_closes_the_socket(server, chat):
    closing = asyncio.create_task(chat.receive())
    header = bytes([0x81, 0xFF]) + (http.MAX_BODY + 1).to_bytes(8, "big") + bytes(4)
    chat._writer.transport.write(header)  # the length is enough
    assert (await closing).data == aiohttp.WSCloseCode.MESSAGE_TOO_BIG


async def test_the_json_limits_on_depth_and_values(server, chat):
    nested = []
    for _ in range(http.MAX_DEPTH - 2):
        nested = [nested]
    assert (await server.post(COMPLETIONS, BODY | {"unknown": nested}))[0] == 200
    assert "128 levels" in await refused(server, 400, body=BODY | {"unknown": [nested]})
    assert "128 levels" in (await say(chat, "Hi", unknown=[nested]))[1]["message"]
    for many in [0] * http.MAX_VALUES, [[]] * http.MAX_OBJECTS, [""] * http.MAX_OBJECTS:
        assert "Send less" in await refused(server, 400, body=BODY | {"unknown": many})
    assert (await server.post(COMPLETIONS, BODY | {"unknown": '[{\\",' * 300_000}))[0] == 200


def depth_of(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


TEXT = st.text('\\"[]{},é', max_size=6)
VALUES = st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


@given(VALUES, st.integers(2, 9))
def test_depth_is_the_parsers_wherever_the_text_is_cut(value, piece):
    raw, depth = json.dumps([value], ensure_ascii=False).encode(), depth_of([value])
    with mock.patch.multiple(http, _PIECE=piece, MAX_DEPTH=depth):
        asyncio.run(http.check_json_limits(raw))
        http.MAX_DEPTH -= 1
        with pytest.raises(RequestError, match="nested"):
            asyncio.run(http.check_json_limits(raw))


async def test_stop_strings(server):
    assert (await server.post(COMPLETIONS, BODY | {"stop": ["x" * 32] * 256}))[0] == 200
    assert "256" in await refused(server, 400, body=BODY | {"stop": ["x"] * 257})
    assert "8192" in await refused(server, 400, body=BODY | {"stop": ["x" * 8192, "y"]})


async def test_a_prompt_far_too_long_is_refused_from_its_start(server):
    tokenizer, line = server.engine.tokenizer, "one more line of a long book\n"
    exact = 100 * len(tokenizer.encode(line * 1000))
    text = line * 100_000
    body = {"prompt": text, "messages": [{"role": "user", "content": text}]}
    with mock.patch.object(tokenizer, "encode_parts", wraps=tokenizer.encode_parts) as encode:
        for route in CHAT, COMPLETIONS:
            about, held, _ = re.findall(r"\d+", await refused(server, 400, route, body))
            assert (int(about), held) == (pytest.approx(exact, rel=0.01), "4096")
    assert 0 < sum(len("".join(call.args[0])) for call in encode.mock_calls) < len(text) / 20


async def test_a_full_queue_is_a_429_before_any_tokenizing():
    async with (
        run_server(parallel=2, max_queue=2) as server,
        server.http.ws_connect("/ws/chat") as chat,
    ):
        gate = Gate(server.engine)
        assert "--max-queue" in await refused(server, 400, body=BODY | {"n": 5})
        held = [asyncio.create_task(server.post(COMPLETIONS, BODY | {"n": 3}))]
        await until(lambda: server.limiter.used_slots == 3)
        await refused(server, 429, body=BODY | {"prompt": ["a", "b"]})
        held.append(asyncio.create_task(server.post(COMPLETIONS, BODY)))
        await until(lambda: server.limiter.used_slots == 4)

        async with server.http.post(CHAT, data=b"never read") as response:
            assert (response.status, response.headers["Retry-After"]) == (429, "1")
            assert (await response.json())["error"]["type"] == "rate_limit_error"
        assert (await say(chat, "Hello"))[1]["code"] == 429
        assert (await server.get("/health"))[0] == 200
        assert (await server.post("/admin/resize", {"boundaries": [2]}))[0] == 200

        gate.opened.set()
        assert [status for status, _ in await asyncio.gather(*held)] == [200, 200]
        assert (await server.post(COMPLETIONS, BODY | {"n": 4}))[0] == 200
        assert (server.limiter.used_slots, server.limiter.held_bytes) == (0, 0)


async def test_unfinished_bodies_are_bounded_in_bytes_and_in_time(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 1000)
    with await begin_post(server, b" " * 990, length=999):
        await until(lambda: server.limiter.held_bytes == 990)
        await refused(server, 429, body=BODY)
    await until(lambda: server.limiter.held_bytes == 0)
    monkeypatch.setattr(http, "BODY_SECONDS", 0.05)
    with await begin_post(server, b"{", length=999) as slow:
        assert b" 408 " in await asyncio.get_running_loop().sock_recv(slow, 100)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_write_timeout_drops_a_reader_that_stops(monkeypatch, stream):
    monkeypatch.setattr(limits, "WRITE_TIMEOUT_SECONDS", 0.12)
    async with run_server() as server:
        # Far more than the sockets' buffers hold.
        body = BODY | {"max_tokens": 100, "logprobs": 500, "n": 10, "stream": stream}
        with await begin_post(server, json.dumps(body).encode()):
            labels = {"route": COMPLETIONS, "status": "499"}
            count = server.limiter.metrics.registry.get_sample_value
            await until(lambda: count("layershift_requests_total", labels))
            assert (server.sequences(), server.limiter.used_slots) == (0, 0)


async def test_what_waits_to_be_sent_is_bounded(server, monkeypatch):
    monkeypatch.setattr(generation, "MAX_UNSENT", 100)
    assert (await server.post(COMPLETIONS, BODY | {"logprobs": 3}))[0] == 200
    assert "stream" in await refused(server, 400, body=BODY | {"logprobs": 4})
    assert server.sequences() == 0


async def test_a_drain_refuses_newcomers_and_waits_for_the_rest(server, gate, chat):
    reply = asyncio.create_task(server.post(CHAT, {"messages": HELLO, **GREEDY}))
    await chat.send_json({"type": "message", "content": "Hello", **GREEDY})
    start = (await chat.receive_json())["text"]
    await until(lambda: server.limiter.used_slots == 2)
    async with server.http.ws_connect("/ws/chat") as idle:
        drain = asyncio.create_task(server.limiter.drain(600))
        assert "shutting down" in await refused(server, 503, body=BODY)
        assert "shutting down" in (await server.get("/health"))[1]["error"]["message"]
        assert (await say(idle, "Hello"))[1]["code"] == 503
        assert not drain.done()
        gate.opened.set()
        await drain
    assert gate.finished == 2
    assert (
        start + (await read_reply(chat))[0] == (await reply)[1]["choices"][0]["message"]["content"]
    )
