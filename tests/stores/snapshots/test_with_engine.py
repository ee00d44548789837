"""Faults of the disk, as an engine meets them."""

import os
import random

import pytest

from layershift import Engine
from tests.stores.snapshots.support import disk_full, flip, make_newer, refused, truncate
from tests.support import DATA, reply_ids

pytestmark = pytest.mark.usefixtures("lazy_templates")

PROMPTS = [[10 + n, *random.Random(n).choices(range(10, 250), k=70)] for n in range(3)]


def open_engine(folder, model="qwen35", **settings):
    return Engine.open(DATA / f"{model}.gguf", devices="cpu", cache_dir=folder, **settings)


async def reuse(engine, prefix):
    """The tokens reused, and the reply with its exact logprobs."""
    stream = engine.complete([*prefix, 5], max_tokens=8, ignore_eos=True, seed=1, logprobs=0)
    chunks = [chunk async for chunk in stream]
    reply = [(token.id, token.logprob) for chunk in chunks for token in chunk.tokens]
    return chunks[-1].usage.cached_tokens, reply


async def reused(engine, prefix):
    cached, reply = await reuse(engine, prefix)
    assert reply == await reply_ids(engine, [*prefix, 5], 8, cache_prompt=False)
    return cached


@pytest.mark.parametrize("model", ["qwen35", "gemma3"])
@pytest.mark.parametrize(
    "harm",
    [lambda path: flip(path, 50), lambda path: flip(path, -1), truncate, make_newer],
    ids=["header", "state", "truncated", "newer"],
)
async def test_a_bad_snapshot_is_one_line_and_the_others_serve(harm, model, tmp_path, caplog):
    async with open_engine(tmp_path, model) as engine:
        await engine.pin_snapshot("harmed", PROMPTS[0])
        (path,) = tmp_path.glob("snapshots/*")
        await engine.pin_snapshot("sound", PROMPTS[1])
    harm(path)
    for automatic in tmp_path.glob("snapshots/*.snapshot"):
        automatic.unlink()
    async with open_engine(tmp_path, model) as engine:
        assert [await reused(engine, prompt) for prompt in PROMPTS[:2]] == [0, 71]
        assert engine.problem is None
    (line,) = caplog.messages
    assert path.name in line


async def test_a_full_disk_costs_only_the_snapshots_it_cannot_take(tmp_path, caplog, monkeypatch):
    with monkeypatch.context() as patch:
        async with open_engine(tmp_path) as engine:
            await engine.pin_snapshot("before", PROMPTS[0])
            patch.setattr(os, "fsync", disk_full)
            with refused("disk is full"):
                await engine.pin_snapshot("after", PROMPTS[1])
            assert await reused(engine, PROMPTS[2]) == 0
    assert caplog.messages and all("disk is full" in line for line in caplog.messages)
    assert len(list(tmp_path.glob("snapshots/*"))) == 1
    async with open_engine(tmp_path) as engine:
        assert [await reused(engine, prompt) for prompt in PROMPTS] == [71, 0, 0]
