"""The head of `benchmarks.train_mtp` in the engine: its acceptance, its speed-up, and its cost
once it has been made useless.

    python -m benchmarks.mtp [acceptance] [speed] [--prompts 32] [--device cpu:0]

Speeds are medians of ratios to an engine without a head. The engines take turns at each prompt.
"""

import argparse
import asyncio
import shutil
import tempfile
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median
from unittest import mock

import gguf
import numpy as np
import uvloop

from benchmarks.models import model_file
from benchmarks.train_mtp import HEAD, HELD_OUT, MODEL, REPLY_TOKENS, prompt_ids
from layershift import Engine
from layershift.core.request import Usage
from layershift.scheduler.speculative import controller

PLAIN, WITH_NGRAMS = "None", "Trained, with n-grams"
PREFILL_TOKENS = 512


def opened(given: argparse.Namespace, draft: Path | str) -> Engine:
    settings = {"devices": given.device, "context": 4096, "snapshot_disk": 0, "snapshot_ram": 0}
    return Engine.open(model_file(f"{MODEL}:Q8_0"), draft=draft, **settings)


async def run(engine: Engine, prompt: list[int], tokens: int) -> tuple[list[int], Usage]:
    reply = engine.complete(prompt, max_tokens=tokens, temperature=0, cache_prompt=False)
    chunks = [chunk async for chunk in reply]
    assert chunks[-1].usage
    return [token.id for chunk in chunks for token in chunk.tokens], chunks[-1].usage


async def measure_acceptance(given: argparse.Namespace) -> None:
    """Draft one token at every step, from the head alone."""
    with mock.patch.object(controller, "best_draft", lambda offers: (0, 1)):
        async with opened(given, given.head) as engine:
            engine._loaded.speculation.lookup = None
            prompts = [prompt_ids(engine, prompt) for prompt in HELD_OUT[: given.prompts]]
            await asyncio.gather(*(run(engine, prompt, REPLY_TOKENS) for prompt in prompts))
            draft = engine.status()["draft"]
    accepted, drafted = draft["accepted"], draft["guessed"]
    print(f"First-position acceptance: {accepted / drafted:.1%} ({accepted} of {drafted}).")


def spoil(head: Path, copy: Path) -> Path:
    """Copy the head, with the rows of its first projection shuffled."""
    tensors = gguf.GGUFReader(shutil.copy(head, copy), "r+").tensors
    (rows,) = (tensor.data for tensor in tensors if "eh_proj" in tensor.name)
    rows[:] = np.random.default_rng(0).permutation(rows)
    return copy


async def measure_speed(given: argparse.Namespace) -> None:
    async with AsyncExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        useless = spoil(given.head, folder / "useless.gguf")
        drafts = {PLAIN: "off", "Trained": given.head, WITH_NGRAMS: given.head, "Useless": useless}
        engines = {
            n: await cleanup.enter_async_context(opened(given, d)) for n, d in drafts.items()
        }
        for name in engines.keys() - {PLAIN, WITH_NGRAMS}:
            engines[name]._loaded.speculation.lookup = None
        decodes, prefills = defaultdict(list), defaultdict(list)
        for turn, task in enumerate(HELD_OUT[: given.prompts]):
            prompt, replies = prompt_ids(engines[PLAIN], task), set()
            for name in np.roll(list(engines), turn):
                tokens, usage = await run(engines[name], prompt, REPLY_TOKENS)
                decodes[name].append(usage)
                replies.add(tuple(tokens))
            if len(replies) > 1:
                raise SystemExit(f"The replies to {task!r} differ.")
            for name in np.roll([PLAIN, "Useless"], turn):
                long = (prompt * PREFILL_TOKENS)[:PREFILL_TOKENS]
                prefills[name].append((await run(engines[name], long, 1))[1].prompt_ms)
    print(
        "| Head | Tokens/s | Of plain | Prompts | Accepted of drafted |\n|---|---:|---:|---|---:|"
    )
    for name in drafts:
        usages = decodes[name]
        pairs = zip(decodes[PLAIN], usages, strict=True)
        ratios = [plain.completion_ms / own.completion_ms for plain, own in pairs]
        speed = median(1000 * (u.completion_tokens - 1) / u.completion_ms for u in usages)
        right, drafted = (
            sum(getattr(u, f"{kind}_tokens") for u in usages) for kind in ("accepted", "drafted")
        )
        print(
            f"| {name} | {speed:.1f} | {median(ratios):.3f} | "
            f"{min(ratios):.2f} to {max(ratios):.2f} | {right} of {drafted} |"
        )
    ratio = median(np.divide(prefills[PLAIN], prefills["Useless"]))
    print(f"\nWith a head, {PREFILL_TOKENS} tokens prefill at {ratio:.3f} of the plain speed.")


def main() -> None:
    parts = {"acceptance": measure_acceptance, "speed": measure_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default, both")
    parser.add_argument("--head", type=Path, default=HEAD)
    parser.add_argument("--prompts", type=int, default=len(HELD_OUT))
    parser.add_argument("--device", default="cpu:0")
    given = parser.parse_args()
    if not given.head.exists():
        raise SystemExit(f"{given.head} does not exist. Run `python -m benchmarks.train_mtp`.")
    if unknown := set(given.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)}")
    for name in given.parts or parts:
        uvloop.run(parts[name](given))


if __name__ == "__main__":
    main()
