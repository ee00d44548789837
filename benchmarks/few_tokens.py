"""What a step of a few tokens costs beside a step of one, as when a draft is verified.

    python -m benchmarks.few_tokens [MODEL] [--threads N] [--rounds 15]

Every token's logits are computed, and also its logprob.
"""

import argparse
import asyncio
import time
from pathlib import Path

import numpy as np

from benchmarks.models import model_file
from benchmarks.servers import build_peer
from layershift import Engine

COUNTS = (1, 2, 4, 8, 16)


async def step_seconds(engine: Engine, count: int) -> float:
    options = {"max_tokens": 1, "temperature": 0, "echo": True, "logprobs": 0}
    start = time.perf_counter()
    async for _ in engine.complete(list(range(500, 500 + count)), cache_prompt=False, **options):
        pass
    return time.perf_counter() - start


async def measure(model: Path, threads: int | None, rounds: int) -> None:
    async with Engine.open(model, devices="cpu", threads=threads, snapshot_disk=0) as engine:
        table = np.array([[await step_seconds(engine, n) for n in COUNTS] for _ in range(rounds)])
    print("| Tokens | ms | Of one token |\n|---:|---:|---:|")
    ratios = np.median(table / table[:, :1], axis=0)
    for count, seconds, ratio in zip(COUNTS, np.median(table, axis=0), ratios, strict=True):
        print(f"| {count} | {1000 * seconds:.1f} | {ratio:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2-1.7b:Q4_K_M")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=15)
    given = parser.parse_args()
    model = model_file(given.model, None if given.model.endswith(".gguf") else build_peer())
    asyncio.run(measure(model, given.threads, given.rounds))


if __name__ == "__main__":
    main()
