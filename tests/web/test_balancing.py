import pytest

from tests.web.harness import run_server, say


async def put(server, path, body):
    async with server.http.put(path, json=body) as response:
        return response.status, await response.json()


async def test_a_resize_turns_the_balancer_off_until_it_is_turned_on():
    async with run_server(boundaries=None) as server:
        assert (await server.get("/admin/balancer"))[1] == {
            "enabled": True,
            "objective": "auto",
            "decisions": [],
        }
        _, dry = await server.post("/admin/resize", {"boundaries": [1], "dry_run": True})
        assert server.engine.balancer()["enabled"]
        assert dry["predicted_tokens_per_second"] > 0
        _, moved = await server.post("/admin/resize", {"boundaries": [1]})
        assert not moved["balancer"]["enabled"]
        _, balancer = await put(server, "/admin/balancer", {"objective": "throughput"})
        assert (balancer["enabled"], balancer["objective"]) == (False, "throughput")
        async with server.http.ws_connect("/ws/chat") as chat:
            assert (await say(chat, "/balance ON"))[1]["text"] == "The balancer is on."
            assert (await say(chat, "/balance maybe"))[1]["type"] == "error"
        assert (await server.get("/admin/shards"))[1]["balancer"]["enabled"]


async def test_a_budget_empties_a_shard_and_is_on_record():
    async with run_server() as server:
        code, status = await put(server, "/admin/shards/0/budget", {"bytes": 0})
        assert (code, status["moved_layers"], server.ends()) == (200, 3, [0, 6])
        (decision,) = (await server.get("/admin/balancer"))[1]["decisions"]
        assert (decision["from"], decision["to"]) == ([3, 6], [0, 6])
        assert "budget" in decision["reason"]
        assert (await server.post("/admin/resize", {"boundaries": [3]}))[0] == 409


@pytest.mark.parametrize(
    ("path", "body", "code"),
    [
        ("/admin/shards/2/budget", {"bytes": 1}, 404),
        ("/admin/shards/0/budget", {"bytes": -1}, 400),
        ("/admin/shards/0/budget", {}, 400),
        ("/admin/balancer", {"objective": "both", "enabled": True}, 400),
        ("/admin/balancer", {"enabled": "yes"}, 400),
    ],
)
async def test_a_bad_request_changes_nothing(path, body, code):
    async with run_server() as server:
        assert (await put(server, path, body))[0] == code
        assert (server.ends(), server.engine.balancer()["enabled"]) == ([3, 6], False)
