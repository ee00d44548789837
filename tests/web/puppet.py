"""Replies that a test dictates piece by piece, and a page that may not complain."""

import asyncio
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from layershift.core.request import Chunk, Usage
from tests.web.harness import CLOSED_PORTS, open_page

USAGE = {"prompt_tokens": 40, "completion_tokens": 11, "cached_tokens": 32}
TIMES = {"prompt_ms": 25, "completion_ms": 500}


class Puppet:
    def __init__(self, engine):
        self.requests = []
        self._chunks = asyncio.Queue()
        self._tokenizer = engine.tokenizer
        engine.submit = self._submit

    @property
    def prompt(self):
        return self._tokenizer.decode(self.requests[-1].prompt, special=True)

    def say(self, text="", reasoning=""):
        self._chunks.put_nowait(Chunk(text, reasoning=reasoning))

    def end(self, text="", **usage):
        usage = Usage(**USAGE, **TIMES, **usage)
        self._chunks.put_nowait(Chunk(text, finish_reason="stop", usage=usage))

    def fail(self, failure):
        self._chunks.put_nowait(failure)

    def _submit(self, request, sink):
        async def play():
            while True:
                sink(chunk := await self._chunks.get())
                if isinstance(chunk, Exception) or chunk.finish_reason:
                    return

        self.requests.append(request)
        return asyncio.create_task(play()).cancel


@asynccontextmanager
async def quiet_page():
    """Console errors fail the test, CSP's included, but for those in `page.provoked`."""
    async with open_page() as first:
        context = await first.context.browser.new_context()  # one that can hold several tabs
        await first.close()
        complaints = []

        def hear(line):
            is_late = urlsplit(line.location["url"]).port in CLOSED_PORTS
            if line.type == "error" and not (is_late and "Failed to load resource" in line.text):
                complaints.append(line.text)

        context.on("console", hear)
        context.on("weberror", lambda failure: complaints.append(str(failure.error)))
        page = await context.new_page()
        page.provoked = []
        yield page
        unexpected = [line for line in complaints if not any(p in line for p in page.provoked)]
        assert not unexpected, unexpected
