"""Perplexity beside llama.cpp's, on the English prose of Python's own reference manual.

python -m benchmarks.perplexity [MODEL ...] [--chunks 8] [--cache-type f16] [--exact]
"""

import argparse
import asyncio
import math
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean

from benchmarks.models import model_file
from benchmarks.peer import SUITE
from benchmarks.servers import build_peer
from layershift import Engine

CHUNK = 512
TEXT = " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "types")).split())


async def ours(model: Path, chunks: int, cache_type: str) -> float:
    """As llama-perplexity does it: each chunk starts afresh, and its second half is scored."""
    logprobs = []
    async with Engine.open(model, devices="cpu", cache_type=cache_type, snapshot_disk=0) as engine:
        tokens, bos = engine.tokenizer.encode(TEXT, bos=True), engine.tokenizer.encode("", bos=True)
        if not 1 <= chunks <= len(tokens) // CHUNK:
            raise SystemExit(f"--chunks may be from 1 to {len(tokens) // CHUNK} with this text.")
        for start in range(0, chunks * CHUNK, CHUNK):
            prompt = [*bos, *tokens[start + len(bos) : start + CHUNK]]
            scoring = {"max_tokens": 0, "echo": True, "logprobs": 0, "cache_prompt": False}
            async for chunk in engine.complete(prompt, **scoring):
                logprobs += [token.logprob or 0.0 for token in chunk.tokens[CHUNK // 2 + 1 :]]
    return math.exp(-mean(logprobs))


def theirs(programs: Path, model: Path, chunks: int) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(TEXT)
        file.flush()
        flags = "-m", model, "-f", file.name, "-c", CHUNK, "--chunks", chunks, "--no-escape"
        command = [programs / "llama-perplexity", *map(str, flags)]
        output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    return float(re.findall(r"PPL = ([0-9.]+)", output)[-1])


def exact(programs: Path, model: Path, chunks: int) -> float:
    """With the same weights as F16, llama.cpp rounds no activation to 8 bits."""
    with tempfile.TemporaryDirectory() as folder:
        wide = Path(folder) / "wide.gguf"
        command = [programs / "llama-quantize", "--allow-requantize", model, wide, "F16"]
        subprocess.run(command, check=True, capture_output=True)
        return theirs(programs, wide, chunks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[name for name in SUITE if ":" in name])
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--cache-type", default="f16", help="ours; llama.cpp's stays f16")
    parser.add_argument("--exact", action="store_true", help="where the two differ by over 0.5%%")
    given, programs = parser.parse_args(), build_peer()
    print("| Model | layershift | llama.cpp | Difference | Exact |\n|---|---:|---:|---:|---:|")
    for name in given.models:
        model = model_file(name, programs)
        a, b = (
            asyncio.run(ours(model, given.chunks, given.cache_type)),
            theirs(programs, model, given.chunks),
        )
        is_wanted = given.exact and abs(a / b - 1) > 0.005
        true = f"{exact(programs, model, given.chunks):.3f}" if is_wanted else ""
        print(f"| {name} | {a:.3f} | {b:.3f} | {a / b - 1:+.2%} | {true} |", flush=True)


if __name__ == "__main__":
    main()
