"""What the heaviest legal requests cost in memory, and to another client's stream. Linux only.

python -m benchmarks.heavy_requests [MODEL]
"""

import asyncio
import json
import random
import re
import sys
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import aiohttp

from benchmarks.models import model_file
from benchmarks.servers import OURS, Server, start

CONTEXT, WATCHED_SECONDS = 110_000, 12  # a request that takes longer is then abandoned


def requests() -> dict[str, tuple[str, bytes, int]]:
    """Each one's route, its body, and how many are sent at once."""
    rng = random.Random(0)

    def han(count: int) -> str:
        return "".join(map(chr, rng.choices(range(0x4E00, 0x9FA5), k=count)))

    bias = {str(token): 0.5 for token in range(49_000)}
    long, huge = rng.choices(range(100, 40_000), k=100_000), han(4 << 20)
    bodies = {
        "49,000 `logit_bias` entries, `n` 500": (
            "/v1/completions",
            {"prompt": "Hi", "logit_bias": bias, "n": 500, "seed": 1, "max_tokens": 4},
            1,
        ),
        "100,000 tokens, `n` 1000": ("/v1/completions", {"prompt": long, "n": 1000}, 1),
        "`/tokenize`, 4 Mi CJK characters": ("/tokenize", {"content": huge}, 1),
        "The same `with_pieces`": ("/tokenize", {"content": huge, "with_pieces": True}, 1),
        "`count_tokens` of the same": (
            "/v1/messages/count_tokens",
            {"messages": [{"role": "user", "content": huge[:-1000]}]},
            1,
        ),
        "12 `/tokenize` of 1 MiB": ("/tokenize", {"content": han((1 << 20) // 3)}, 12),
    }
    return {
        title: (route, json.dumps(body, ensure_ascii=False).encode(), count)
        for title, (route, body, count) in bodies.items()
    }


def peak_mib(server: Server) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


async def stream(http: aiohttp.ClientSession, arrivals: list[float]) -> None:
    body = {"prompt": "Once", "ignore_eos": True, "stream": True, "logprobs": 0}
    async with http.post("/v1/completions", json=body) as response:
        async for _ in response.content.iter_any():
            arrivals.append(time.perf_counter())


async def send(http: aiohttp.ClientSession, route: str, body: bytes) -> None:
    async with http.post(route, data=body) as response:
        if response.status != 200:
            raise SystemExit(await response.text())
        async for _ in response.content.iter_any():
            pass


async def measure(model: Path, title: str, route: str, body: bytes, count: int) -> None:
    flags = "-c", CONTEXT, "--rope-scaling", "linear", "--rope-scale", 16
    async with start(*OURS, model, *flags) as server, aiohttp.ClientSession(server.url) as http:
        arrivals: list[float] = []
        streaming = asyncio.create_task(stream(http, arrivals))
        await asyncio.sleep(1)
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # noqa: ASYNC240
        before, first = peak_mib(server), len(arrivals) - 1
        with suppress(TimeoutError):
            async with asyncio.timeout(WATCHED_SECONDS):
                await asyncio.gather(*(send(http, route, body) for _ in range(count)))
        gap = max(b - a for a, b in pairwise([*arrivals[first:], time.perf_counter()]))
        print(f"| {title} | {peak_mib(server) - before:.0f} MiB | {gap:.2f} s |", flush=True)
        streaming.cancel()


def main() -> None:
    model = model_file(sys.argv[1] if sys.argv[1:] else "smollm2-135m:Q8_0")
    print("| Request | Rise in peak memory | A running stream's worst gap |\n|---|---:|---:|")
    for title, request in requests().items():
        asyncio.run(measure(model, title, *request))


if __name__ == "__main__":
    main()
