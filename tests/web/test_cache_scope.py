"""No client can tell from the prefix cache what another has sent."""

import asyncio
import hashlib
import itertools

import aiohttp
import pytest

from layershift.web.auth import Access, Keys
from tests.support import DATA, held_at, spill_all, until
from tests.web.harness import HELLO, run_server

SECRET = list(range(20, 90))


async def cached(server, prompt=SECRET, source="127.0.0.1", headers=None, **fields):
    connector = aiohttp.TCPConnector(local_addr=(source, 0))
    body = {"prompt": prompt, "max_tokens": 1, "ignore_eos": True, **fields}
    async with (
        aiohttp.ClientSession(server.url, connector=connector, headers=headers) as http,
        http.post("/v1/completions", json=body) as response,
    ):
        return (await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"]


def sending(name, value):
    return {"headers": {name: value}}


CLIENTS = [
    {},
    {"source": "127.0.0.2"},
    sending("X-Forwarded-For", "10.0.0.1"),
    sending("X-Forwarded-For", "10.0.0.2"),
    sending("X-Forwarded-For", "10.0.0.1, 10.0.0.2"),  # the second poses as the first
    sending("X-Forwarded-For", "10.0.0.1") | {"source": "127.0.0.2"},
    sending("X-Forwarded-For", "127.0.0.1"),
    sending("X-Real-IP", "10.0.0.3"),
    sending("Forwarded", "for=10.0.0.4"),
    {"user": "a"},
    {"user": {"id": 7}},
    {"cache_salt": "a"},
]


@pytest.mark.parametrize("tier", ["device", "memory", "disk"])
async def test_each_client_reuses_only_its_own(tier, tmp_path):
    settings = {"cache_dir": tmp_path, "context": 4096}
    async with run_server(**settings) as server:
        for client in CLIENTS:
            assert await cached(server, **client) == 0, client
            if tier != "device":
                await spill_all(server.engine)
        if tier != "disk":
            assert {await cached(server, **client) for client in CLIENTS} == {69}
    async with run_server(**settings) as server:
        assert await cached(server, user="c") == 0
        assert {await cached(server, **client) for client in CLIENTS} == {69}


async def test_a_request_in_flight_lends_nothing_to_another_client(server):
    with held_at(server.engine, 1):
        first = asyncio.create_task(cached(server, user="a", max_tokens=50))
        await until(lambda: any(r["generated_tokens"] for r in server.engine.status()["requests"]))
        later = [asyncio.create_task(cached(server, user=user)) for user in "ab"]
        await until(lambda: server.sequences() == 3)
    assert await asyncio.gather(first, *later) == [0, 69, 0]
    together = (cached(server, SECRET[::-1], user=user) for user in "cd")
    assert await asyncio.gather(*together) == [0, 0]


async def test_a_forwarded_port_and_a_placeholder_key_change_nothing(server):
    for name, form in ("X-Forwarded-For", "10.0.0.1:{}"), ("Forwarded", 'for="[::2]:{}"'):
        assert [await cached(server, **sending(name, form.format(n))) for n in (1, 2)] == [0, 69]
    assert [await cached(server, **sending("X-Api-Key", key)) for key in "ab"] == [0, 69]


async def test_keys_separate_clients_and_never_reach_the_files(tmp_path):
    keys = "first-key", "second-key"
    for expected in [0, 0], [69, 69]:
        async with run_server(access=Access(keys=Keys(keys)), cache_dir=tmp_path) as server:
            assert [await cached(server, **sending("X-Api-Key", key)) for key in keys] == expected
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("snapshots/*"))
    for key in map(str.encode, keys):
        assert key not in stored and hashlib.sha256(key).hexdigest().encode() not in stored
    (tmp_path / "scope-secret.1").unlink()  # without it, the files tell no key from another
    async with run_server(access=Access(keys=Keys(keys)), cache_dir=tmp_path) as server:
        assert await cached(server, **sending("X-Api-Key", keys[0])) == 0


async def test_one_person_keeps_their_cache_when_they_set_a_key(tmp_path):
    for access, expected in (Access(), 0), (Access(keys=Keys("key")), 69):
        async with run_server(access=access, cache_dir=tmp_path) as server:
            assert await cached(server, **sending("X-Api-Key", "key")) == expected


async def test_pins_are_shared_and_a_team_may_share_all(server):
    await server.post("/admin/snapshots", {"name": "bot", "prompt": SECRET[:40]})
    assert {await cached(server, **client) for client in CLIENTS} == {40}
    async with run_server(access=Access(shares_cache=True)) as team:
        assert [await cached(team, **client) for client in CLIENTS] == [0, *[69] * 10, 0]


async def test_every_route_is_scoped(server):
    async def reused(route, user):
        body = {"messages": HELLO, "input": HELLO, "max_tokens": 1, "max_output_tokens": 1}
        if route == "/ws/chat":
            async with server.http.ws_connect(route, headers={"X-Real-IP": user}) as chat:
                await chat.send_json({"type": "message", "content": "Hello", "max_tokens": 1})
                while (answer := await chat.receive_json())["type"] != "done":
                    pass
        elif route == "/v1/messages":
            who = {"user_id": f"{user}_session_{next(sessions)}"}
            _, answer = await server.post(route, body | {"metadata": who})
        else:
            _, answer = await server.post(route, body | {"user": route + user})
        usage = answer["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return bool(details["cached_tokens"] if details else usage["cache_read_input_tokens"])

    sessions = itertools.count()
    for route in "/v1/chat/completions", "/v1/responses", "/v1/messages", "/ws/chat":
        assert [await reused(route, user) for user in "aba"] == [False, False, True], route


@pytest.mark.parametrize("draft", [None, DATA / "llama.gguf"])
async def test_a_private_request_leaves_nothing_even_if_it_is_preempted(tmp_path, draft):
    prompts = [[n, *SECRET[:30]] for n in range(10, 14)]
    settings = {"cache_dir": tmp_path, "context": 192, "snapshot_ram": 0, "draft": draft}
    async with run_server(**settings) as server:
        body = {"max_tokens": 80, "ignore_eos": True, "temperature": 0, "cache_prompt": False}
        asks = [server.post("/v1/completions", body | {"prompt": each}) for each in prompts * 2]
        together = await asyncio.gather(*asks[:4])
        for (_, crowded), alone in zip(together, asks[4:], strict=True):
            assert crowded["choices"] == (await alone)[1]["choices"]
        assert (await server.get("/admin/snapshots"))[1]["snapshots"] == []
    assert not list(tmp_path.glob("snapshots/*"))


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded", "X-Real-IP", "Via", None])
async def test_a_keyless_admin_call_through_a_proxy_is_refused(server, header):
    proxied = {"headers": {header: "for=x"}} if header else {"version": aiohttp.HttpVersion10}
    async with aiohttp.ClientSession(server.url, **proxied) as http:
        for method, route in ("POST", "resize"), ("POST", "snapshots"), ("DELETE", "snapshots/a"):
            async with http.request(
                method, f"/admin/{route}", json={"boundaries": [2, 6]}
            ) as answer:
                assert answer.status == 403 and "--admin-key" in await answer.text()
        async with http.get("/v1/models") as answer:
            assert answer.status == 200
    if header:
        async with server.http.ws_connect("/ws/chat", **proxied) as chat:
            await chat.send_json({"type": "message", "content": "/resize 2,6"})
            assert (await chat.receive_json())["code"] == 403
    assert server.ends() == [3, 6]
