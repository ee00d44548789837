"""What several test files need."""

import asyncio
from collections import Counter
from pathlib import Path

DATA = Path(__file__).parent / "data"


async def reply_ids(engine, prompt, max_tokens=24, **options):
    """A seeded reply, with each token's exact logprob."""
    options = {"ignore_eos": True, "seed": 1, "logprobs": 0} | options
    chunks = engine.complete(prompt, max_tokens=max_tokens, **options)
    return [(token.id, token.logprob) async for chunk in chunks for token in chunk.tokens]


async def spill_all(engine):
    """Off the devices, as if their pages were needed."""
    loaded = engine._runtime
    while loaded.pipeline.scheduler.cache.evict(()):
        await asyncio.gather(*loaded.transfers._arrivals.values())


def pages_in_use(engine):
    """Other than by what is cached. A page that was held once too often counts too."""
    scheduler = engine._runtime.pipeline.scheduler
    holds = Counter()
    for pool, pages in scheduler.ledger.items():
        holds.update({(pool, page): count for page, count in pages._holders.items()})
    for prefix in scheduler.cache.prefixes:
        for held in (prefix.history, *prefix.checkpoints.values()):
            holds.subtract((pool, page) for pool, pages in held.items() for page in pages)
    return sum(map(bool, holds.values()))
