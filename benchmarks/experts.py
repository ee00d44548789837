"""What the `disk` expert store saves in memory, and costs in speed. Over HTTP; Linux only.

    python -m benchmarks.experts [MODEL] [--only decode|prefill] [--shares 0.25 0.5 1] [--rounds 2]

Each run has servers and folders of its own, so it remembers no heat. One reply that is not measured
fills the cache. Then a server with resident experts and one with the store answer in turn.

Warm: the file was read in order just before, as after a copy or a checksum. Scattered: it was
cached by requests of an expert's size, as the store's own are, which Linux keeps in smaller pages.
Cold: it is dropped from the page cache every 20 ms. The last column shows whether that worked.

Prefill: one prompt of English prose, with the file dropped from the page cache just before.
"""

import argparse
import asyncio
import json
import os
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import aiohttp
import psutil

from benchmarks.footprint import peak_mb
from benchmarks.models import model_file
from benchmarks.servers import OURS, build_peer, start

WARM_UP = "Plan a weekend in Lisbon for two people who like old bookshops."
PROMPTS = (
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Why did the Western Roman Empire fall? Give the three causes that matter most.",
    "Erkläre einem Kind, warum der Himmel blau ist und der Sonnenuntergang rot.",
)
PROSE = "\n".join(topics[name] for name in ("execmodel", "objects", "types", "specialnames"))
DROP_SECONDS = 0.02
PAGE_CACHES = ("warm", "scattered", "cold")
_PIECE = 256 << 10


@dataclass(frozen=True)
class Prefill:
    logprobs: dict
    speed: float
    reads: float  # of each expert, on average
    disk_reads: float  # the bytes that came from the disk, over those of all experts
    peak_mib: float
    expert_bytes: int


@contextmanager
def page_cache(model: Path, state: str) -> Iterator[None]:
    over, is_cold = threading.Event(), state == "cold"

    def keep_cold() -> None:
        while is_cold and not over.is_set():
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            over.wait(DROP_SECONDS)

    drop_from_page_cache(model)
    with model.open("rb") as file:
        for at in range(0, model.stat().st_size * (state == "scattered"), _PIECE):
            os.posix_fadvise(file.fileno(), at, _PIECE, os.POSIX_FADV_WILLNEED)
        while not is_cold and file.read(1 << 20):
            pass
        dropper = threading.Thread(target=keep_cold)
        dropper.start()
        try:
            yield
        finally:
            over.set()
            dropper.join()


async def read_status(http: aiohttp.ClientSession) -> dict:
    async with http.get("/admin/shards") as response:
        if experts := (await response.json())["experts"]:
            return experts
    raise SystemExit("This model has no experts.")


async def ask(
    http: aiohttp.ClientSession, process: psutil.Process, prompt: str, tokens: int
) -> tuple[str, dict[str, float]]:
    """The reply, and what happened after its first token."""

    async def counters() -> dict[str, int]:
        experts, disk = await read_status(http), process.io_counters().read_bytes
        return {"hits": experts["hits"], "misses": experts["misses"], "disk_bytes": disk}

    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}
    body |= {"temperature": 0, "ignore_eos": True, "cache_prompt": False, "stream": True}
    text, before, timings = "", None, {}
    async with http.post("/v1/chat/completions", json=body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                if "error" in (event := json.loads(line[6:])):
                    raise SystemExit(event["error"]["message"])
                text += "".join(c["delta"].get("content") or "" for c in event["choices"])
                timings = event.get("timings") or timings
                if text and not before:
                    before = await counters()
    counts = {name: count - before[name] for name, count in (await counters()).items()}
    return text, counts | {"tokens": tokens - 1, "seconds": timings["predicted_ms"] / 1000}


@asynccontextmanager
async def serving(
    model: Path, cache: object
) -> AsyncIterator[tuple[aiohttp.ClientSession, psutil.Process]]:
    """A server with the `disk` store and this cache, or with resident experts if it is None."""
    store = ["resident"] if cache is None else ["disk", "--expert-cache", cache]
    with tempfile.TemporaryDirectory() as folder:
        async with (
            start(*OURS, model, "--cache-dir", folder, "--expert-store", *store) as server,
            aiohttp.ClientSession(server.url, raise_for_status=True) as http,
        ):
            await ask(http, server.process, WARM_UP, 24)
            yield http, server.process


def peak_mib(process: psutil.Process) -> float:
    return peak_mb([process, *process.children()]) * 1e6 / 2**20


async def decode(model: Path, tokens: int, share: float, states: list[str]) -> None:
    """Print a row for each state of the page cache."""
    async with serving(model, None) as resident:
        size = int(share * (await read_status(resident[0]))["total_bytes"])
        async with serving(model, size) as stored:
            for state in states:
                ratios, counts = [], Counter()
                with page_cache(model, state):
                    for prompt in PROMPTS * (1 if state == "cold" else 3):
                        expected, base = await ask(*resident, prompt, tokens)
                        text, own = await ask(*stored, prompt, tokens)
                        if text != expected:
                            raise SystemExit("The text differs from that of resident experts.")
                        ratios.append(base["seconds"] / own["seconds"])
                        counts.update(own)
                print(
                    f"| {share:.0%} | {state} | {counts['tokens'] / counts['seconds']:.1f} | "
                    f"{median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} | "
                    f"{counts['hits'] / (counts['hits'] + counts['misses']):.0%} | "
                    f"{peak_mib(stored[1]):,.0f} of {peak_mib(resident[1]):,.0f} | "
                    f"{counts['disk_bytes'] / counts['tokens'] / 1e6:.1f} |",
                    flush=True,
                )


def drop_from_page_cache(model: Path) -> None:
    with model.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def prefill(model: Path, tokens: int, cache: object = None) -> Prefill:
    async with serving(model, cache) as (http, process):
        async with http.post("/tokenize", json={"content": PROSE}) as response:
            prompt = (await response.json())["tokens"][:tokens]
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 5}
        drop_from_page_cache(model)
        before, disk = await read_status(http), process.io_counters().read_bytes
        async with http.post("/v1/completions", json=body | {"cache_prompt": False}) as response:
            reply = await response.json()
        read, total = (await read_status(http))["bytes_read"], before["total_bytes"]
        return Prefill(
            reply["choices"][0]["logprobs"],
            len(prompt) / reply["timings"]["prompt_ms"] * 1000,
            (read - before["bytes_read"]) / total,
            (process.io_counters().read_bytes - disk) / total,
            peak_mib(process),
            total,
        )


async def measure_prefill(model: Path, shares: list[float], tokens: int, rounds: int) -> None:
    rows: dict[float, list[tuple[Prefill, Prefill]]] = defaultdict(list)
    for _ in range(rounds):
        for share in shares:
            resident = await prefill(model, tokens)
            own = await prefill(model, tokens, int(share * resident.expert_bytes))
            rows[share].append((own, resident))
            if own.logprobs != resident.logprobs:
                raise SystemExit("The logprobs differ from those of resident experts.")
    print("| Cache | Prefill tokens/s | Of resident | Rounds | Reads | From disk | Peak MiB |")
    print("|---|---:|---:|---|---:|---:|---:|")
    for share, pairs in rows.items():
        runs, ratios = [own for own, _ in pairs], [own.speed / other.speed for own, other in pairs]
        print(
            f"| {share:.0%} | {median(own.speed for own in runs):.0f} | {median(ratios):.2f} | "
            f"{min(ratios):.2f} to {max(ratios):.2f} | {max(own.reads for own in runs):.2f} | "
            f"{max(own.disk_reads for own in runs):.2f} | {max(o.peak_mib for o in runs):,.0f} |"
        )
    print("\nReads are for each expert. All logprobs were those of resident experts.\n", flush=True)


async def measure_decode(model: Path, shares: list[float], tokens: int, states: list[str]) -> None:
    print("| Cache | Page cache | Tokens/s | Of resident | Replies | Hits | Peak MiB | Disk MB |")
    print("|---|---|---:|---:|---|---:|---:|---:|")
    for share in shares:
        await decode(model, tokens, share, states)
    print("\nThe disk's bytes are for each token. All texts were those of resident experts.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="granite-1b-a400m:Q4_K_M")
    parser.add_argument("--page-cache", nargs="+", choices=PAGE_CACHES, default=PAGE_CACHES)
    parser.add_argument("--tokens", type=int, default=48, help="in each reply")
    parser.add_argument("--prompt-tokens", type=int, default=2048, help="for prefill")
    parser.add_argument("--only", choices=("decode", "prefill"))
    parser.add_argument("--shares", type=float, nargs="+", default=[0.25, 0.5, 1.0], help="cached")
    parser.add_argument("--rounds", type=int, default=2, help="of prefill")
    given = parser.parse_args()
    model = model_file(given.model, None if given.model.endswith(".gguf") else build_peer())
    if given.only != "decode":
        asyncio.run(measure_prefill(model, given.shares, given.prompt_tokens, given.rounds))
    if given.only != "prefill":
        asyncio.run(measure_decode(model, given.shares, given.tokens, given.page_cache))


if __name__ == "__main__":
    main()
