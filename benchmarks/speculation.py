"""Decoding with a small draft and with n-grams, against plain decoding, over two even shards.

    python -m benchmarks.speculation [--rounds 7] [--tokens 48]

One engine serves all three in turn, so that they share the weights and the machine's moods.
"""

import argparse
from collections import defaultdict
from statistics import median

import uvloop

from benchmarks.models import model_file
from layershift import Engine
from layershift.core.request import Usage
from layershift.scheduler.speculative.controller import SpeculativeController

CODE = """def summarize(orders):
    total = 0
    largest = None
    for order in orders:
        if order.status != "paid":
            continue
        total += order.amount
        if largest is None or order.amount > largest.amount:
            largest = order
    return {"total": total, "largest": largest, "count": len(orders)}
"""
TASKS = {
    "Code with a rename": f"Repeat this code, renaming `total` to `paid`.\n\n```python\n{CODE}```",
    "A story": "Write a story about a lighthouse keeper who finds something strange on the beach.",
}
PLAIN = "None"


async def run(engine: Engine, task: str, tokens: int) -> tuple[str, Usage]:
    chat = engine.chat([{"role": "user", "content": task}], max_tokens=tokens, temperature=0)
    chunks = [chunk async for chunk in chat]
    assert chunks[-1].usage
    return "".join(chunk.text for chunk in chunks), chunks[-1].usage


async def measure(given: argparse.Namespace) -> None:
    settings = {"devices": given.device, "tensor_split": "1,1", "snapshot_disk": 0, "context": 2048}
    model, draft = map(model_file, (given.model, given.draft))
    async with Engine.open(model, draft=draft, **settings) as engine:
        loop = engine._loaded.loop
        ngram = SpeculativeController(
            None, engine.settings.draft_max, 64, engine.tokenizer.stop_ids
        )
        ways = {PLAIN: None, given.draft: loop._speculation, "ngram": ngram}
        print("| Task | Draft | Tokens/s | Of plain | Rounds | Accepted of drafted |")
        print("|---|---|---:|---:|---|---:|")
        for name, task in TASKS.items():
            found, texts = defaultdict(list), set()
            for _ in range(given.rounds):
                for way, loop._speculation in ways.items():
                    text, usage = await run(engine, task, given.tokens)
                    found[way].append(usage)
                    texts.add(text)
            if len(texts) > 1:
                raise SystemExit(f"The replies differ: {texts}")
            for way, usages in found.items():
                pairs = zip(found[PLAIN], usages, strict=True)
                ratios = [plain.completion_ms / own.completion_ms for plain, own in pairs]
                speed = median(1000 * (u.completion_tokens - 1) / u.completion_ms for u in usages)
                right, drafted = (
                    sum(getattr(u, f"{kind}_tokens") for u in usages)
                    for kind in ("accepted", "drafted")
                )
                print(
                    f"| {name} | {way} | {speed:.1f} | {median(ratios):.2f} | "
                    f"{min(ratios):.2f} to {max(ratios):.2f} | {right} of {drafted} |",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-1.7b:Q8_0")
    parser.add_argument("--draft", default="smollm2-135m:Q8_0")
    parser.add_argument("--device", default="cpu:0,cpu:1")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=48)
    uvloop.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
