"""Starting layershift or llama-server for a benchmark."""

import asyncio
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil

SERVE = [sys.executable, "-m", "layershift.cli.main", "serve"]
# The developer's own snapshots are neither used nor evicted.
OURS = [*SERVE, "--device", "cpu", "--snapshot-disk", "0"]


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    ready_seconds: float


def build_peer(*flags: str) -> Path:
    """The folder of llama.cpp's programs, compiled for this processor on first use."""
    script = Path(__file__).with_name("build-peer")
    return Path(subprocess.check_output(["bash", script, *flags], text=True).strip())


@asynccontextmanager
async def start(*command: object) -> AsyncIterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, started = f"http://127.0.0.1:{port}", time.perf_counter()
    words = [*map(str, command), "--port", str(port)]
    process = psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while not await _is_healthy(url):
            if process.poll() is not None:
                raise SystemExit(f"This ended early; run it to see why: {' '.join(words)}")
            await asyncio.sleep(0.05)
        yield Server(url, process, time.perf_counter() - started)
    finally:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
        process.wait()


async def _is_healthy(url: str) -> bool:
    with suppress(aiohttp.ClientError):
        async with aiohttp.request("GET", f"{url}/health") as response:
            return response.status == 200
    return False
