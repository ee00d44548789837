"""Keys, signals and the log, of a real process."""

import asyncio
import json
import signal
import subprocess
import sys

import aiohttp
import pytest

from tests.cli.harness import MODEL, environment, failure, printed, run, serve

BODY = {"prompt": "Hi", "ignore_eos": True, "stream": True}
# Listens on loopback, as every test does, but takes that for an outside address.
AS_IF_OUTSIDE = (
    "import ipaddress; ipaddress.IPv4Address.is_loopback = False;"
    "from layershift.cli.main import main; main()"
)


async def status_of(url, key=None):
    async with aiohttp.request("GET", url, headers={"X-Api-Key": key or ""}) as response:
        return response.status


async def test_keys_come_from_flags_and_variables_and_are_never_shown():
    async with serve(MODEL, "--api-key", "secret-1", LAYERSHIFT_ADMIN_KEY=" secret-2\n") as process:
        url = await printed(process)
        keys = None, "secret-1", "secret-2"
        assert [await status_of(f"{url}/admin/shards", key) for key in keys] == [401, 403, 200]
        bench = "bench", "--url", url, "-r", 1, "-p", 8, "-n", 2, "--streams", 1
        assert "401" in failure(await asyncio.to_thread(run, *bench), 1)
        assert (await asyncio.to_thread(run, *bench, "--api-key", "secret-1")).returncode == 0
        process.terminate()
        log, errors = await process.communicate()
    assert b" GET /admin/shards 403 " in log
    assert b" POST /v1/completions 200 prompt=" in log
    assert (b"secret" in log, errors) == (False, b"")


@pytest.mark.parametrize(
    "flag", ["--api-key= ", "--api-key=,", "--api-key-file=/dev/null", "--api-key-file=missing"]
)
def test_an_empty_key_does_not_open_the_server(flag):
    assert "--api-key" in failure(run("serve", MODEL, flag), 2)


async def test_beyond_loopback_it_makes_an_admin_key(monkeypatch):
    monkeypatch.setattr("tests.cli.harness.COMMAND", [sys.executable, "-c", AS_IF_OUTSIDE])
    async with serve(MODEL) as process:
        key, url = await printed(process, r"(?<=Admin key: )\S{32}"), await printed(process)
        assert await status_of(f"{url}/v1/models") == 200
        assert await status_of(f"{url}/admin/shards") == 401
        assert await status_of(f"{url}/admin/shards", key) == 200


async def test_an_allowed_host_gets_an_admin_key():
    async with serve(MODEL, "--allowed-host", "llm.example.org") as process:
        await printed(process, "Admin key: |Serving")
        assert await status_of(f"{await printed(process)}/admin/shards") == 401


async def test_llama_servers_key_variables_are_read(tmp_path):
    (file := tmp_path / "keys").write_text("# staff\r\n third \r\n\r\nfo,urth", "utf-8-sig")
    async with serve(MODEL, LLAMA_API_KEY="first, second", LLAMA_ARG_API_KEY_FILE=file) as process:
        url, keys = await printed(process), [None, "# staff", "first", "second", "third", "fo,urth"]
        assert [await status_of(f"{url}/v1/models", key) for key in keys] == [401] * 2 + [200] * 4


async def begin_request(url):
    """Start a request that stays in progress until the rest of its body is sent."""
    body = json.dumps(BODY | {"max_tokens": 100, "stream": False}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", url.rpartition(":")[2])
    writer.write(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(body)
    )
    await reader.readuntil(b"100 Continue\r\n\r\n")
    return reader, writer, body


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
async def test_a_signal_lets_requests_finish_and_then_saves_them(tmp_path, number):
    async with serve(MODEL, "--drain-timeout", 600, "--cache-dir", tmp_path) as process:
        told = await printed(process, "Conversations: .*")
        assert "in host memory" in told and f"on disk in {tmp_path / 'snapshots'}" in told
        url = await printed(process)
        reader, writer, body = await begin_request(url)
        process.send_signal(number)
        await printed(process, "Stopping: 1 in progress")
        assert await status_of(f"{url}/health") == await status_of(f"{url}/props") == 503
        writer.write(body)
        reply = json.loads((await reader.read()).partition(b"\r\n\r\n")[2])
        writer.close()
        assert reply["usage"]["completion_tokens"] == 100
        assert (await process.wait(), await process.stderr.read()) == (0, b"")
    assert list(tmp_path.glob("snapshots/*-*"))


async def test_a_second_signal_exits_at_once():
    async with serve(MODEL, "--drain-timeout", 6000) as process:
        _, writer, _ = await begin_request(await printed(process))
        process.send_signal(signal.SIGINT)
        await printed(process, "Stopping")
        process.terminate()
        assert await process.wait() == 128 + signal.SIGTERM
        writer.close()


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_log_that_nobody_reads_holds_up_nothing(is_closed):
    script = (
        "import logging; from layershift.web.limits import access_log\n"
        "log = logging.getLogger('layershift.service')\n"
        "with access_log(): [log.info('x' * 99) for _ in range(20_000)]"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment(), **pipes) as process:
        if is_closed:
            process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (0, b"")
