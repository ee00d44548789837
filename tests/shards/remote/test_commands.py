"""The commands, with a node, through real sockets."""

import asyncio
import json
import signal

import aiohttp
import pytest

from benchmarks.hosts import ADDRESS, HEAD_IP
from tests.cli.harness import MODEL, failure, printed, run, serve

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("node")]

ACROSS = ("--device", "cpu,attic/cpu", "-c", "512")


@pytest.mark.parametrize("address", ["auto", HEAD_IP])
def test_plan_shows_the_nodes_share(address):
    result = run("plan", MODEL, "--ray", address, *ACROSS, "-ts", "1,2", "--json")
    shards = json.loads(result.stdout)["shards"]
    assert [(shard["device"], shard["end"]) for shard in shards] == [("cpu", 2), ("attic/cpu", 6)]
    assert not result.stderr


@pytest.mark.parametrize(
    ("address", "words"),
    [
        (f"{HEAD_IP}:1", "Nothing answers"),
        (f"ray://{ADDRESS}", "HOST:PORT"),
        ("desk:x", "HOST:PORT"),
    ],
)
def test_a_wrong_address_gets_one_message(address, words):
    assert words in failure(run("plan", MODEL, "--ray", address, *ACROSS), 1)


def test_a_wrong_token_is_named():
    result = run("plan", MODEL, "--ray", ADDRESS, *ACROSS, RAY_AUTH_TOKEN="0" * 64)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "Copy ~/.ray/auth_token" in result.stderr.splitlines()[-1]  # Ray has its say first


async def test_health_follows_a_node_that_the_model_needs_and_a_signal_saves(node, tmp_path):
    async def call(path, method="GET", **body):
        async with aiohttp.request(method, url + path, json=body or None) as response:
            return response.status, await response.json()

    async def health_becomes(status):
        async with asyncio.timeout(90):
            while (answer := await call("/health"))[0] != status:
                await asyncio.sleep(0.1)
        return answer[1]

    def complete():
        return call(
            "/v1/completions", "POST", prompt=list(range(10, 50)), temperature=0, max_tokens=8
        )

    flags = "--ray", ADDRESS, *ACROSS, "--boundaries", 2, "--node-timeout", 5
    async with serve(MODEL, *flags, "--cache-dir", tmp_path) as process:
        url = await printed(process)
        (_, before), (_, status) = await complete(), await call("/admin/shards")
        held = sum(status["shards"][0][f"{k}_bytes"] for k in ("weight", "state", "scratch"))
        assert (await call("/admin/shards/0/budget", "PUT", bytes=held))[0] == 200
        node.kill()
        health = await health_becomes(503)
        assert "attic" in health["error"]["message"]
        assert await complete() == (503, health)
        await asyncio.to_thread(node.boot)
        await health_becomes(200)
        assert (await complete())[1]["choices"] == before["choices"]
        process.send_signal(signal.SIGTERM)
        assert await process.wait() == 0
        assert b"Traceback" not in await process.stderr.read()
    async with serve(MODEL, "--cache-dir", tmp_path, "--device", "cpu") as process:
        url = await printed(process)
        _, after = await complete()
    assert after["choices"] == before["choices"]
    assert after["usage"]["prompt_tokens_details"]["cached_tokens"] == 39
