"""How busy the server keeps a stand-in GPU, while it streams chat replies through HTTP.

python -m benchmarks.overlap

It needs no GPU. The server is a process of its own: `stand_in_gpu` says which parts are real.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest import mock

import aiohttp
import uvloop

from benchmarks import servers
from benchmarks.random_model import write_random_model
from benchmarks.shapes import SHAPES

_CONTEXT = 32_768  # block tables are padded to it at each step, as a real model's are
_SETTLING_STEPS = 10  # in which the graph is captured


def write_model(path: Path) -> Path:
    """Its vocabulary is small, since the CPU copies its logits."""
    shape = replace(SHAPES["llama-tiny"], vocabulary=320, context=_CONTEXT)  # type: ignore[call-arg]
    with mock.patch.dict(SHAPES, {"stand-in": shape}):
        return write_random_model("stand-in", path)


async def stream(session: aiohttp.ClientSession, tokens: int, seed: int) -> tuple[float, float]:
    """Read one reply with the default sampling. Returns when it began and ended."""
    body = {"messages": [{"role": "user", "content": f"{seed}"}], "max_tokens": tokens}
    async with session.post("/v1/chat/completions", json=body | {"stream": True}) as response:
        response.raise_for_status()
        parts, began = [await response.content.readany()], time.monotonic()
        parts += [part async for part in response.content.iter_any()]
    ended, words = time.monotonic(), b"".join(parts).count(b" w")
    if words != tokens:
        raise SystemExit(f"A reply had {words} words, not {tokens}.")
    return began, ended


async def all_decoding(url: str, streams: int, tokens: int) -> tuple[float, float]:
    """Run replies side by side. Returns the span of time in which all of them were decoding."""
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        spans = await asyncio.gather(*(stream(session, tokens, seed) for seed in range(streams)))
    return max(began for began, _ in spans), min(ended for _, ended in spans)


async def measure(asked: argparse.Namespace, folder: Path, mode: str) -> None:
    log, spans = folder / "steps.json", {}
    command = sys.executable, "-m", "benchmarks.stand_in_gpu", asked.step_ms, mode, log, "serve"
    flags = "--device", "cpu", "-np", max(asked.streams), "-c", _CONTEXT, "--snapshot-disk", 0
    async with servers.start(*command, folder / "model.gguf", *flags) as server:
        for streams in asked.streams:
            rounds = range(asked.rounds)
            spans[streams] = [await all_decoding(server.url, streams, asked.tokens) for _ in rounds]
    steps = json.loads(log.read_text())
    for streams, own in spans.items():
        busy, cpu = [], []
        for began, ended in own:
            first, *rest = [step for step in steps if began < step[0] < ended][_SETTLING_STEPS:]
            busy.append(len(rest) * asked.step_ms / 1000 / (rest[-1][0] - first[0]))
            cpu.append(1000 * (rest[-1][1] - first[1]) / len(rest))
        shares = f"{median(busy):.1%} ({min(busy):.1%} to {max(busy):.1%})"
        overlap = "on" if mode == "overlap" else "off"
        print(f"| {streams} | {overlap} | {shares} | {median(cpu):.2f} ms |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--step-ms", type=float, default=3.0)
    parser.add_argument("--tokens", type=int, default=600, help="of each reply")
    parser.add_argument("--rounds", type=int, default=5)
    asked = parser.parse_args()
    print("| Streams | Overlap | GPU busy: median (range) | Server's CPU time a step |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        write_model(Path(name) / "model.gguf")
        for mode in ("overlap", "wait"):
            uvloop.run(measure(asked, Path(name), mode))


if __name__ == "__main__":
    main()
