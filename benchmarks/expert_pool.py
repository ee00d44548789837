"""The CPU's side of a GPU's cache misses, with a C thread in the GPU's place.

    python -m benchmarks.expert_pool [DENSE_MODEL] [--threads N] [--rounds 7]

The experts are random, with Qwen3-30B-A3B's shapes and Q4_K_M's types. Each round times a dense
model's decode and then the pool, with as many threads. The stand-in needs a core of its own.
"""

import argparse
import asyncio
import ctypes
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks.models import model_file
from benchmarks.peer import bytes_per_token
from benchmarks.servers import build_peer
from layershift import Engine
from layershift.core.weights import TENSOR_TYPES, Weight
from layershift.ir import ops
from layershift.ir.values import Stack
from layershift.kernels.cpu import library
from layershift.kernels.cpu.pool import ExpertPool, MailboxMemory
from layershift.kernels.cpu.weights import load_bundle
from layershift.kernels.selftest import RandomWeights, random_blocks, rows

WIDTH, HIDDEN, EXPERTS, USED = 2048, 768, 128, 8
LAYERS = 4  # 1.5 GB, far more than any processor's cache
GAP_SECONDS = 100e-6  # between an answer and the next request
MISSES = (0, 1, 2, 4, 8)
_REQUESTS, _DENSE_TOKENS = 400, 12


class _RepeatedBlocks:
    def read_into(self, weight: Weight, out: memoryview) -> None:
        out[: weight.nbytes] = np.resize(random_blocks(weight.type), weight.nbytes).data


class StandIn:
    """A mailbox with some layers of experts behind it, and the C code that posts to it."""

    def __init__(self, pool: ExpertPool, folder: Path) -> None:
        source, built = Path(__file__).with_name("stand_in_mailbox.c"), folder / "stand_in.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", built], check=True)
        self._post_all, self._pool, self._sent = ctypes.CDLL(str(built)).post_all, pool, 0
        flags = (library.allocate(128).view(np.int64) for _ in range(2))
        floats = (library.allocate(4 * n).view(np.float32) for n in (WIDTH, 2 * USED, WIDTH))
        self._memory, self._random = MailboxMemory(*flags, *floats), np.random.default_rng(0)
        mailbox, small = pool.open_mailbox(self._memory, 1), RandomWeights()
        wide, narrow = _weight("Q4_K", HIDDEN, WIDTH), _weight("Q6_K", WIDTH, HIDDEN)
        stack = Stack(wide, _weight("Q4_K", HIDDEN, WIDTH, name="up"), narrow)
        op = ops.experts(rows(small, WIDTH), ops.route(rows(small, EXPERTS), USED), stack, "silu")
        for _ in range(LAYERS):
            (host,) = load_bundle((stack,), _RepeatedBlocks(), library.load()).values()
            mailbox.add(op.op, host, {})
        self.expert_bytes = stack.expert_bytes

    def seconds(self, misses: int) -> np.ndarray:
        """Time requests with so many misses. An expert recurs only after all others have."""
        numbers = self._sent + np.arange(_REQUESTS)
        words, self._sent = (numbers + 1) << 32 | numbers % LAYERS << 20 | 1, numbers[-1] + 1
        routings = np.full((_REQUESTS, 2 * USED), EXPERTS, np.float32)
        turns = numbers[:, None] // LAYERS * misses + np.arange(misses)
        routings[:, :misses] = self._random.permutation(EXPERTS)[turns % EXPERTS]
        seconds = np.zeros(_REQUESTS)
        self._pool.begin_step()
        self._post_all(
            *(array.ctypes for array in self._memory), WIDTH, USED, words.ctypes, routings.ctypes,
            _REQUESTS, ctypes.c_double(GAP_SECONDS), seconds.ctypes,
        )  # fmt: skip
        self._pool.end_step()
        return seconds


def _weight(kind: str, rows: int, columns: int, name: str = "") -> Weight:
    nbytes = EXPERTS * rows * TENSOR_TYPES[kind].bytes_of(columns)
    return Weight(name, kind, (EXPERTS, rows, columns), nbytes)


async def dense_bandwidth(engine: Engine, nbytes: float) -> float:
    """The bytes that a decode reads in a second, if a token reads `nbytes`."""
    options = {"max_tokens": _DENSE_TOKENS + 1, "ignore_eos": True, "cache_prompt": False}
    times = [
        time.perf_counter()
        async for chunk in engine.complete("Once", temperature=0, logprobs=0, **options)
        for _ in chunk.tokens
    ]
    return nbytes * _DENSE_TOKENS / (times[-1] - times[0])


async def measure(model: Path, threads: int, rounds: int, folder: Path) -> None:
    pool, nbytes = ExpertPool(library.load(), threads), bytes_per_token(model)
    stand_in, dense, timed = StandIn(pool, folder), [], defaultdict(list)
    async with Engine.open(model, devices="cpu", threads=threads, cache_dir=folder) as engine:
        await dense_bandwidth(engine, nbytes)
        for _ in range(rounds):
            dense.append(await dense_bandwidth(engine, nbytes))
            for misses in MISSES:
                timed[misses].append(stand_in.seconds(misses))
    pool.stop()
    usual, slow = 1e6 * np.percentile(timed.pop(0), [50, 99])
    print(f"A request without misses: {usual:.1f} µs, and {slow:.1f} µs at the 99th percentile.")
    print(f"Dense decode, -t {threads}: {median(dense) / 1e9:.1f} GB/s.\n")
    print("| Misses in a layer | µs | GB/s | Of dense decode | Rounds |\n|---:|---:|---:|---:|---|")
    for misses, own in timed.items():
        speeds = [misses * stand_in.expert_bytes / seconds.mean() for seconds in own]
        ratios = np.divide(speeds, dense)
        print(
            f"| {misses} | {1e6 * np.median(own):.0f} | {median(speeds) / 1e9:.1f} | "
            f"{median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="smollm2-1.7b:Q4_K_M")
    parser.add_argument("--threads", type=int, default=max(1, psutil.cpu_count(logical=False) - 1))
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    model = model_file(given.model, None if given.model.endswith(".gguf") else build_peer())
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(model, given.threads, given.rounds, Path(folder)))


if __name__ == "__main__":
    main()
