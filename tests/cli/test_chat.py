import asyncio
import os
import pty
import re
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.test_utils import TestServer as StandIn

from layershift.cli.chat import strip_controls
from layershift.core.request import Usage
from layershift.web.auth import Access, Keys
from layershift.web.generation import timings_json, usage_json
from tests.cli.harness import COMMAND, environment, failure
from tests.support import until
from tests.web.harness import HELLO, Gate, run_server

# Makes its terminal the controlling one, so that Ctrl-C becomes a signal.
ON_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
GREEDY = {"sampling": {"temperature": 0}, "context": 256}


async def piped(url, text, *flags):
    command = [*COMMAND, "chat", "--url", url, *flags]
    options = {"env": environment(), "capture_output": True, "text": True}
    return await asyncio.to_thread(subprocess.run, command, input=text, **options)


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.unread = descriptor, b""

    def take(self):
        with suppress(OSError):
            self.unread += os.read(self.descriptor, 65536)

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    async def shows(self, text):
        """Wait for that text, and return the output up to its end."""
        await until(lambda: text.encode() in self.unread)
        before, found, self.unread = self.unread.partition(text.encode())
        return (before + found).decode()


@asynccontextmanager
async def typed(url):
    ours, theirs = pty.openpty()
    terminal, loop = Terminal(ours), asyncio.get_running_loop()
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", ON_TERMINAL, *COMMAND, "chat", "--url", url),
        stdin=theirs,
        env=environment(TERM="xterm", NO_COLOR=""),
    )
    loop.add_reader(ours, terminal.take)
    try:
        await terminal.shows("\n> ")
        yield terminal
        terminal.type("\x04")
        assert await process.wait() == 0
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
        loop.remove_reader(ours)
        os.close(ours)
        os.close(theirs)


async def test_a_pipe_gets_the_replies_alone():
    async with run_server(access=Access(keys=Keys("key")), **GREEDY) as server:
        expected = strip_controls(
            "".join([chunk.text async for chunk in server.engine.chat(HELLO)])
        )
        lines = "Hello\n\n/resize 2\n/dance\nnever sent\n"
        result = await piped(f"127.0.0.1:{server.port}/v1/", lines, "--api-key", "key")
        assert result.stdout.startswith(expected.removesuffix("\n") + "\nMoved 1 layer")
        cost, error = result.stderr.splitlines()
        assert re.search(r"\d+ tokens, [\d.]+ tokens/s; prompt \d+, [1-9]\d* cached", cost)
        assert (result.returncode, server.ends()) == (1, [2, 6])
        assert "no command /dance" in error


async def test_a_server_that_cannot_chat_is_one_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        away = await piped(f"http://127.0.0.1:{unused.getsockname()[1]}", "Hi\n")
    assert "layershift serve" in failure(away, 1)
    async with run_server(start=False, access=Access(keys=Keys("key"))) as server:
        assert "--api-key" in failure(await piped(server.url, "Hi\n"), 1)
        assert "loading" in failure(await piped(server.url, "Hi\n", "--api-key", "key"), 1)


async def test_ctrl_c_cancels_the_reply_and_the_chat_goes_on():
    async with run_server(**GREEDY) as server, typed(server.url) as terminal:
        gate = Gate(server.engine)
        terminal.type("Hello\n")
        await until(lambda: server.limiter.used_slots)
        terminal.type("\x03")
        assert "[cancelled after" in await terminal.shows("cached]")
        await terminal.shows("\n> ")
        assert gate.finished == 0
        terminal.type("/dance\n")
        assert "no command" in await terminal.shows("\n> ")
        terminal.type("/layers\n")
        assert "layers 3-5" in await terminal.shows("\n> ")


async def test_reasoning_is_dim_and_a_reply_cannot_drive_the_terminal():
    usage = Usage(9, 5, 4, 10, 100)

    async def models(request):
        return web.json_response({"data": [{"id": "stand-in"}]})

    async def converse(request):
        await (chat := web.WebSocketResponse()).prepare(request)
        async for _ in chat:
            await chat.send_json({"type": "reasoning", "text": "Hmm"})
            for text in ("[red]a\x1b[2Jb\x1b", "]0;title\x07\r\x9b1m"):
                await chat.send_json({"type": "token", "text": text})
            cost = {"usage": usage_json(usage), "timings": timings_json(usage)}
            await chat.send_json({"type": "done", "finish_reason": "stop", **cost})
        return chat

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.get("/ws/chat", converse)])
    async with StandIn(app) as server, typed(str(server.make_url(""))) as terminal:
        terminal.type("Hi\n")
        assert (
            "\x1b[2mHmm\x1b[0m\r\n[red]ab]0;title1m\r\n"
            "\x1b[2m[5 tokens, 40.0 tokens/s; prompt 9, 4 cached]"
        ) in await terminal.shows("\n> ")
