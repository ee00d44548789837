"""What an open dashboard costs the server, and whether the page's memory grows. Needs Chromium.

python -m benchmarks.dashboard [MODEL [FLAGS OF SERVE]]
"""

import asyncio
import shutil
import statistics
import sys
import time
from collections import Counter

import aiohttp
from playwright.async_api import Page, async_playwright

from benchmarks.servers import OURS, Server, start

ROUNDS, SECONDS = 3, 8
LOOKS, MINUTES, FRAMES_A_MINUTE = 10, 180, 120  # the heap takes hours of frames to level off

# Keeps the status socket's frames, to play them again faster than time goes.
RECORDER = """
const kept = [];
window.WebSocket = class extends WebSocket {
  constructor(url) {
    super(url);
    if (!String(url).includes("status")) return;
    window.replay = async (count) => {
      const later = kept.slice(1);
      for (let i = 0; i < count; i++) {
        this.onmessage({ data: later[i % later.length] });
        if (i % 200 === 0) await new Promise(requestAnimationFrame);
      }
    };
    this.addEventListener("message", ({ data }) => kept.length < 16 && kept.push(data));
  }
};
"""


def loop_seconds(server: Server) -> float:
    """The event loop does all of the dashboard's work. The other threads compute the model."""
    (loop,) = (thread for thread in server.process.threads() if thread.id == server.process.pid)
    return float(loop.user_time + loop.system_time)


async def stream(url: str, counts: Counter[str]) -> None:
    body = {"prompt": "Once upon a time", "max_tokens": 128, "ignore_eos": True, "stream": True}
    async with aiohttp.ClientSession() as http:
        while True:
            async with http.post(f"{url}/v1/completions", json=body) as response:
                async for line in response.content:
                    counts["tokens"] += line.startswith(b"data: {")


async def compare(title: str, server: Server, page: Page, counts: Counter[str]) -> None:
    shares: dict[str, list[float]] = {"closed": [], "open": []}
    speeds: dict[str, list[float]] = {"closed": [], "open": []}
    for state in ["closed", "open"] * ROUNDS:
        await page.goto(server.url if state == "open" else "about:blank")
        await asyncio.sleep(1)
        started, used, tokens = time.perf_counter(), loop_seconds(server), counts["tokens"]
        await asyncio.sleep(SECONDS)
        seconds = time.perf_counter() - started
        shares[state].append((loop_seconds(server) - used) / seconds)
        speeds[state].append((counts["tokens"] - tokens) / seconds)
    for state, found in shares.items():
        print(
            f"{title}, page {state}: the loop takes {statistics.mean(found):.2%} of a core "
            f"({min(found):.2%} to {max(found):.2%}), {statistics.mean(speeds[state]):.0f} tokens/s"
        )


async def watch_memory(page: Page) -> None:
    devtools = await page.context.new_cdp_session(page)
    for look in range(1, LOOKS + 1):
        await page.evaluate("count => replay(count)", MINUTES * FRAMES_A_MINUTE)
        await devtools.send("HeapProfiler.collectGarbage")
        heap = (await devtools.send("Runtime.getHeapUsage"))["usedSize"]
        nodes = (await devtools.send("Memory.getDOMCounters"))["nodes"]
        print(f"{look * MINUTES} min of frames: {heap / 1e6:.2f} MB of JS heap, {nodes} DOM nodes")


async def measure(arguments: list[str]) -> None:
    counts: Counter[str] = Counter()
    async with (
        start(*OURS, *arguments) as server,
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page = await browser.new_page()
        await page.add_init_script(RECORDER)
        await compare("Idle", server, page, counts)
        streaming = asyncio.create_task(stream(server.url, counts))
        await compare("Streaming", server, page, counts)
        streaming.cancel()
        await watch_memory(page)


if __name__ == "__main__":
    asyncio.run(measure(sys.argv[1:]))
