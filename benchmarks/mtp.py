"""The head of `benchmarks.train_mtp` in the engine: its acceptance, its speed-up, and its cost
once it has been made useless.

    python -m benchmarks.mtp [PART ...] [--prompts 32] [--tokens 128] [--device cpu:0]

Speeds are medians of ratios to an engine without a head. The engines take turns.
"""

import argparse
import asyncio
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import uvloop

from benchmarks.models import model_file
from benchmarks.speculation import run_by_step
from layershift import Engine
from layershift.core.config import default_cache_dir
from layershift.core.request import Usage
from layershift.scheduler.speculative import controller

MODEL = "smollm2-135m"
# Not beside the model, where every other benchmark would find and use it.
HEAD = default_cache_dir() / "benchmarks" / "heads" / f"mtp-{MODEL}-Q8_0.gguf"
REPLY_TOKENS = 128
TASKS = (
    "Write a short story about {}.",
    "Explain {} to a beginner.",
    "List five facts about {}.",
    "Write an email to a colleague about {}.",
    "What are the advantages and disadvantages of {}?",
    "Write a Python class that models {}.",
    "Give me some tips on {}.",
    "Why do people care about {}?",
)
HELD_OUT_TOPICS = ["lighthouses", "penguins", "knitting", "satellites"]
HELD_OUT = [task.format(topic) for topic in HELD_OUT_TOPICS for task in TASKS]
PREFILL_TOKENS = 256


def prompt_ids(engine: Engine, prompt: str) -> list[int]:
    """A chat of one message, without the template's long system prompt."""
    text = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    return engine.tokenizer.encode(text, special=True)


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
    print(f"{accepted / drafted:.1%} at the first position ({accepted} of {drafted}).")


def spoil(head: Path, copy: Path) -> Path:
    """Copy the head, with the rows of its first projection shuffled."""
    tensors = gguf.GGUFReader(shutil.copy(head, copy), "r+").tensors
    (rows,) = (tensor.data for tensor in tensors if "eh_proj" in tensor.name)
    rows[:] = np.random.default_rng(0).permutation(rows)
    return copy


async def take_turns(
    given: argparse.Namespace, head: Path, has_lookup: bool, is_prefill: bool = False
) -> None:
    """Print the speed of an engine with this head, as a ratio to one without."""
    usages: tuple[list[Usage], list[Usage]] = [], []
    async with opened(given, "off") as plain, opened(given, head) as drafting:
        if not has_lookup:
            drafting._loaded.speculation.lookup = None
        for turn, task in enumerate(HELD_OUT[: given.prompts] * given.rounds):
            prompt, count, replies = prompt_ids(plain, task), given.tokens, set()
            if is_prefill:
                prompt, count = (prompt * PREFILL_TOKENS)[:PREFILL_TOKENS], 1
            for which in turn % 2, 1 - turn % 2:
                tokens, usage = await run((plain, drafting)[which], prompt, count)
                usages[which].append(usage)
                replies.add(tuple(tokens))
            if len(replies) > 1:
                raise SystemExit(f"The replies to {task!r} differ.")
    times = [[u.prompt_ms if is_prefill else u.completion_ms for u in own] for own in usages]
    low, middle, high = np.quantile(np.divide(*times), [0.25, 0.5, 0.75])
    counts = [PREFILL_TOKENS if is_prefill else u.completion_tokens - 1 for u in usages[0]]
    speed = 1000 * np.median(np.divide(counts, times[0]))
    accepted = sum(usage.accepted_tokens for usage in usages[1])
    drafted = sum(usage.drafted_tokens for usage in usages[1])
    print(
        f"{middle:.3f} times {speed:.0f} tokens/s (quartiles {low:.2f} and {high:.2f}); "
        f"{accepted} of {drafted} draft tokens accepted."
    )


async def measure_useless(given: argparse.Namespace) -> None:
    """The difference is small, so here the engines take turns at each step."""
    with tempfile.TemporaryDirectory() as folder:
        useless, ratios = spoil(given.head, Path(folder, "useless.gguf")), []
        async with opened(given, "off") as plain, opened(given, useless) as drafting:
            drafting._loaded.speculation.lookup = None
            for task in HELD_OUT[: given.prompts] * given.rounds:
                found = await run_by_step({"plain": plain, "head": drafting}, task, given.tokens)
                ((_, without),), ((_, beside),) = found.values()
                ratios.append(without.completion_ms / beside.completion_ms)
    low, middle, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    print(f"{middle:.3f} times the plain speed (quartiles {low:.2f} and {high:.2f}).")


PARTS = {
    "acceptance": measure_acceptance,
    "alone": lambda given: take_turns(given, given.head, has_lookup=False),
    "default": lambda given: take_turns(given, given.head, has_lookup=True),
    "useless": measure_useless,
    "prefill": lambda given: take_turns(given, given.head, has_lookup=False, is_prefill=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--head", type=Path, default=HEAD)
    parser.add_argument("--prompts", type=int, default=len(HELD_OUT))
    parser.add_argument("--tokens", type=int, default=REPLY_TOKENS, help="in a timed reply")
    parser.add_argument("--rounds", type=int, default=1, help="over the prompts")
    parser.add_argument("--device", default="cpu:0")
    given = parser.parse_args()
    if not given.head.exists():
        raise SystemExit(f"{given.head} does not exist. Run `python -m benchmarks.train_mtp`.")
    if unknown := set(given.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    for name in given.parts or PARTS:
        print(f"{name}: ", end="", flush=True)
        uvloop.run(PARTS[name](given))


if __name__ == "__main__":
    main()
