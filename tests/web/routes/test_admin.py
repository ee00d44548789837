import asyncio

from tests.support import until
from tests.web.harness import DEVICES, run_server

RESIZE = "/admin/resize"


def layer_ranges(status):
    return [(shard["start"], shard["end"]) for shard in status["shards"]]


async def test_a_resize_shows_in_the_status(server):
    _, before = await server.get("/admin/shards")
    assert (before["layers"], layer_ranges(before)) == (6, [(0, 3), (3, 6)])
    assert [shard["device"] for shard in before["shards"]] == DEVICES

    status, dry = await server.post(RESIZE, {"boundaries": [1], "dry_run": True})
    assert (status, layer_ranges(dry), server.ends()) == (200, [(0, 1), (1, 6)], [3, 6])

    body = {"boundaries": [1, 6], "expected_version": before["version"], "dry_run": None}
    status, moved = await server.post(RESIZE, body)
    assert (status, moved["moved_layers"], moved["version"]) == (200, 2, before["version"] + 1)
    assert layer_ranges((await server.get("/admin/shards"))[1]) == [(0, 1), (1, 6)]

    status, stale = await server.post(RESIZE, body | {"boundaries": [5, 6]})
    assert (status, stale["error"]["type"], server.ends()) == (409, "conflict_error", [1, 6])


async def test_every_bad_layout_is_a_400_that_changes_nothing(server):
    version = server.engine.status()["version"]
    layouts = [None, [], [3, 5], [4, 2], [1, 2, 6], [-1, 6], [7], [2.5, 6], [True, 6], {"a": 1}]
    bodies = [{"boundaries": layout} for layout in layouts]
    bodies += [{"boundaries": [1], "dry_run": "yes"}, {"boundaries": [1], "expected_version": "1"}]
    for body in bodies:
        assert (await server.post(RESIZE, body))[0] == 400, body
    assert (server.ends(), server.engine.status()["version"]) == ([3, 6], version)


async def test_a_resize_in_mid_reply_changes_no_bit(server):
    body = {"prompt": "Once", "temperature": 0, "max_tokens": 600, "logprobs": 0}
    body |= {"ignore_eos": True}
    _, expected = await server.post("/v1/completions", body)
    reply = asyncio.create_task(server.post("/v1/completions", body))
    await until(lambda: server.sequences() or reply.done())
    for boundary in (0, 6, 2):
        assert (await server.post(RESIZE, {"boundaries": [boundary]}))[0] == 200
    assert (await reply)[1]["choices"] == expected["choices"]


async def test_the_status_socket_follows_loading_and_moves():
    async with run_server(start=False) as server, server.http.ws_connect("/ws/status") as socket:
        assert await socket.receive_json() == {"problem": server.engine.problem}
        await server.engine.start()
        while "problem" in (status := await socket.receive_json()):
            pass
        assert layer_ranges(status) == [(0, 3), (3, 6)]
        await server.engine.resize([5])
        while (moved := await socket.receive_json())["version"] == status["version"]:
            pass
        assert layer_ranges(moved) == [(0, 5), (5, 6)]
