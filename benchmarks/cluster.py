"""What a shard on another machine costs: a hop, pipelined throughput, and a node's death.

    python -m benchmarks.cluster [hop] [throughput] [loss]

Two Ray nodes run in network namespaces on this machine, with a core each. Needs cores 0 and 1 to
itself, and root or user namespaces. All three parts take about four minutes.
"""

import argparse
import asyncio
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import uvloop

from benchmarks import hosts
from benchmarks.balance import (
    BOTH,
    ends,
    generate,
    open_engine,
    prompt_rate,
    report_ratio,
    streams_rate,
)
from benchmarks.models import model_file
from layershift import Engine

ACROSS = f"cpu:0,{hosts.NODE}/cpu:1"
ROUNDS = 5
TINY = Path(__file__).parents[1] / "tests" / "data" / "llama.gguf"


async def hop(model: Path, node: hosts.Node) -> None:
    async def stream(engine: Engine) -> list[float]:
        """The milliseconds of each token in which neither shard computed."""
        chunks = engine.complete([5, 6], max_tokens=101, ignore_eos=True, logprobs=0)
        gaps = [b - a for a, b in pairwise([time.perf_counter() async for _ in chunks])][:100]
        timings = (shard.meter.latest(len(gaps)) for shard in engine._loaded.shards)
        steps = zip(gaps, *timings, strict=True)
        return [1000 * (gap - sum(timing.seconds for _, timing in own)) for gap, *own in steps]

    # A real model's weights push Ray out of the processor's caches between two hops.
    for path in (TINY, model):
        async with (
            open_engine(path, ACROSS, ray=hosts.ADDRESS, tensor_split="1,1") as two,
            open_engine(path, BOTH, tensor_split="1,1") as one,
        ):
            rounds = [(await stream(two), await stream(one)) for _ in range(ROUNDS)]
        extra = [median(across) - median(within) for across, within in rounds]
        print(
            f"{path.name}: to the node and back adds {median(extra):.2f} ms to a token "
            f"(rounds {' '.join(f'{ms:.2f}' for ms in extra)})"
        )


async def throughput(model: Path, node: hosts.Node) -> None:
    async with (
        open_engine(model, ACROSS, ray=hosts.ADDRESS, balance=False, objective="throughput") as two,
        open_engine(model, BOTH, boundaries=ends(two)) as one,
        open_engine(model, "cpu:0") as alone,
    ):
        for name, work in ("16 streams", streams_rate), ("A prompt of 1,024 tokens", prompt_rate):
            rounds = [[await work(engine) for engine in (two, one, alone)] for _ in range(ROUNDS)]
            report_ratio(f"{name}, two machines over one of them", [(a, c) for a, _, c in rounds])
            report_ratio(f"{name}, over one process on both cores", [(a, b) for a, b, _ in rounds])


async def loss(model: Path, node: hosts.Node) -> None:
    async with open_engine(model, ACROSS, ray=hosts.ADDRESS, objective="throughput") as engine:
        arrivals: list[float] = []
        reply = asyncio.create_task(generate(engine, 500, 200, arrivals))
        while len(arrivals) < 20:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        before = ends(engine)
        node.kill()
        await reply
        gap = max(b - a for a, b in pairwise(arrivals))
        print(f"The node dies at {before}, 500 tokens in: the reply pauses for {gap:.1f} s.")
        await asyncio.to_thread(node.boot)
        booted = time.perf_counter()
        while ends(engine) != before:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        print(f"Its layers are back {time.perf_counter() - booted:.1f} s after `ray start` ends.")


def main() -> None:
    parts = {part.__name__: part for part in (hop, throughput, loss)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--model", default="smollm2-360m:Q8_0")
    arguments = parser.parse_args()
    model = model_file(arguments.model)  # while there is still a network
    hosts.isolate()
    with hosts.cluster() as node:
        for name in arguments.parts:
            uvloop.run(parts[name](model, node))


if __name__ == "__main__":
    main()
