"""What several test files need."""

from pathlib import Path

DATA = Path(__file__).parent / "data"


async def reply_ids(engine, prompt, max_tokens=24, **options):
    """A seeded reply, with each token's exact logprob."""
    options = {"ignore_eos": True, "seed": 1, "logprobs": 0} | options
    chunks = engine.complete(prompt, max_tokens=max_tokens, **options)
    return [(token.id, token.logprob) async for chunk in chunks for token in chunk.tokens]


def pages_in_use(engine):
    return sum(len(pages.in_use()) for pages in engine._runtime.pipeline.scheduler.pages)
