"""A server's time to be ready, its peak memory, and its use of a core while idle. Linux only.

python -m benchmarks.footprint [MODEL]
"""

import asyncio
import re
import sys
from pathlib import Path

import aiohttp
import psutil

from benchmarks.models import model_file
from benchmarks.servers import OURS, build_peer, start
from layershift.cli.bench import connect

PROMPT, TOKENS, IDLE_SECONDS = 512, 32, 20


def peak_mb(processes: list[psutil.Process]) -> float:
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return sum(int(re.findall(r"VmHWM:\s*(\d+)", text)[0]) for text in statuses) * 1024 / 1e6


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


async def measure(model: Path) -> None:
    weights = (await asyncio.to_thread(model.stat)).st_size / 1e6
    async with start(*OURS, model):  # warms the page cache
        pass
    async with start(*OURS, model) as server:
        processes = [server.process, *server.process.children()]
        loading = peak_mb(processes)
        print(f"Ready in {server.ready_seconds:.1f} s; peak: weights + {loading - weights:.0f} MB")
        async with connect(server.url) as bench:
            await bench.complete(PROMPT, TOKENS)
        async with aiohttp.request("GET", f"{server.url}/admin/shards") as response:
            (shard,) = (await response.json())["shards"]
        async with aiohttp.request("GET", f"{server.url}/props") as response:
            context = (await response.json())["context"]
        state = shard["state_bytes"] * (PROMPT + TOKENS) / context / 1e6
        beyond = peak_mb(processes) - weights - state
        print(
            f"Peak after a reply: {weights:.0f} MB of weights + {state:.0f} of state + {beyond:.0f}"
        )
        before = cpu_seconds(processes)
        await asyncio.sleep(IDLE_SECONDS)
        print(f"Idle: {(cpu_seconds(processes) - before) / IDLE_SECONDS:.2%} of a core")


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else "smollm2-1.7b:Q4_K_M"
    asyncio.run(measure(model_file(name, build_peer())))
