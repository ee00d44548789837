"""What a quantized KV cache costs in accuracy, beside llama.cpp's, and in speed.

    python -m benchmarks.kv_cache [MODEL] [--only accuracy|speed] [--types q4_0 q8_0/q4_0 ...]

Accuracy is the mean KL divergence of each program from its own `f16` cache, on the text and the
positions of `perplexity`. Speed is that of decoding after a long prompt, with the types in turn.
"""

import argparse
import asyncio
import re
import subprocess
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np

from benchmarks.models import model_file
from benchmarks.perplexity import CHUNK, TEXT
from benchmarks.servers import build_peer
from layershift import Engine
from layershift.core.kv_layout import split_cache_type
from layershift.shards import cpu

_DECODED = 16


def opened(model: Path, cache_type: str):
    keys, values = split_cache_type(cache_type)
    return Engine.open(
        model, devices="cpu", cache_type_k=keys, cache_type_v=values, snapshot_disk=0
    )


async def our_logprobs(model: Path, cache_type: str, chunks: int) -> np.ndarray:
    """The whole distribution at each position of the second half of each chunk."""
    rows, halves, sample = [], [], cpu.sample

    def keep(row, metadata):
        rows.append(row - row.max() - np.log(np.exp(row - row.max()).sum()))
        return sample(row, metadata)

    scoring = {"max_tokens": 0, "echo": True, "logprobs": 0, "cache_prompt": False}
    async with opened(model, cache_type) as engine:
        tokens, bos = engine.tokenizer.encode(TEXT, bos=True), engine.tokenizer.encode("", bos=True)
        for start in range(0, chunks * CHUNK, CHUNK):
            prompt = [*bos, *tokens[start + len(bos) : start + CHUNK]]
            with mock.patch.object(cpu, "sample", keep):
                async for _ in engine.complete(prompt, **scoring):
                    pass
            halves += rows[CHUNK // 2 : CHUNK - 1]
            rows.clear()
    return np.stack(halves)


def their_divergences(programs: Path, model: Path, types: list[str], chunks: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        text, base = Path(folder) / "text", Path(folder) / "logits"
        text.write_text(TEXT, "utf-8")

        def run(*more: str) -> str:
            flags = "-m", model, "-f", text, "-c", CHUNK, "--chunks", chunks, "--no-escape"
            command = [programs / "llama-perplexity", *flags, "--kl-divergence-base", base, *more]
            return subprocess.check_output(
                list(map(str, command)), stderr=subprocess.STDOUT, text=True
            )

        run()
        outputs = [
            run("--kl-divergence", "-ctk", keys, "-ctv", values)
            for keys, values in map(split_cache_type, types)
        ]
    return [float(re.findall(r"Mean +KLD: +([0-9.]+)", output)[0]) for output in outputs]


async def accuracy(programs: Path, model: Path, types: list[str], chunks: int) -> None:
    base = await our_logprobs(model, "f16", chunks)
    print("| Keys/values | layershift | llama.cpp |\n|---|---:|---:|")
    for name, theirs in zip(types, their_divergences(programs, model, types, chunks), strict=True):
        ours = (np.exp(base) * (base - await our_logprobs(model, name, chunks))).sum(1).mean()
        print(f"| {name} | {ours:.4f} | {theirs:.4f} |", flush=True)


async def decode_speed(engine: Engine, depth: int) -> float:
    """All but the first call find the prompt in the prefix cache."""
    prompt = engine.tokenizer.encode(TEXT, bos=True)[:depth]
    options = {"max_tokens": _DECODED + 1, "ignore_eos": True, "temperature": 0, "logprobs": 0}
    times = [
        time.perf_counter() async for c in engine.complete(prompt, **options) for _ in c.tokens
    ]
    return _DECODED / (times[-1] - times[0])


async def speed(model: Path, types: list[str], depth: int, rounds: int) -> None:
    async with AsyncExitStack() as stack:
        names = ["f16", *types]
        engines = [await stack.enter_async_context(opened(model, name)) for name in names]
        table = [[await decode_speed(e, depth) for e in engines] for _ in range(rounds + 1)][1:]
    print("| Keys/values | Tokens/s | Of f16 | Rounds |\n|---|---:|---:|---|")
    for name, own in zip(names, np.transpose(table), strict=True):
        ratios = own / np.transpose(table)[0]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {name} | {median(own):.1f} | {median(ratios):.2f} | {spread} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2-1.7b:Q4_K_M")
    parser.add_argument("--only", choices=("accuracy", "speed"))
    parser.add_argument("--types", nargs="+", default=["q8_0", "q5_0", "q4_0"])
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--depth", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    given, programs = parser.parse_args(), build_peer()
    model = model_file(given.model, programs)
    if given.only != "speed":
        asyncio.run(accuracy(programs, model, given.types, given.chunks))
    if given.only != "accuracy":
        asyncio.run(speed(model, given.types, given.depth, given.rounds))


if __name__ == "__main__":
    main()
