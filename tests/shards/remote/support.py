"""Engines across two machines, and what one process gives."""

import asyncio
import shutil
from functools import cache

from benchmarks.hosts import ADDRESS
from layershift import Engine
from tests.models.edits import ModelCopy
from tests.models.fixtures import Fixture

LLAMA, HYBRID, MOE = Fixture("llama"), Fixture("qwen35"), Fixture("qwen3moe")
PROMPT = LLAMA.tokens[:20]
SMALL = {"context": 512, "parallel": 4, "threads": 1}


def opened(model, devices, boundaries=None, **settings):
    settings = SMALL | {"node_timeout": 60} | settings
    return Engine.open(model, ray=ADDRESS, devices=devices, boundaries=boundaries, **settings)


def out_of_sight(node, fixture):
    """A copy of its file, or its parts, that only this machine has."""
    for path in fixture.folder.glob(fixture.path.name.replace("-00001-", "-*-")):
        shutil.copy(path, node.hidden)
    return node.hidden / fixture.path.name


def widened(path, times):
    """The llama fixture, with layers that outweigh all else on the cable."""
    wide = ModelCopy.of("llama")
    for name, values in wide.tensors.items():
        if "ffn_" in name and values.ndim == 2:
            wide.tensors[name] = values.repeat(times, axis=int("down" in name))
    wide.keys["feed_forward_length"] *= times
    return wide.write(path)


async def scores(engine, prompt=PROMPT, count=24, **options):
    """A seeded reply, with the logprob of every token of the vocabulary at each position. These
    show the logits wherever the head is."""
    every = engine.properties()["vocabulary"]
    chunks = engine.complete(
        prompt, max_tokens=count, ignore_eos=True, seed=1, logprobs=every, **options
    )
    tokens = [token async for chunk in chunks for token in chunk.tokens]
    assert [len(token.top) for token in tokens] == [every] * count
    return tokens


@cache
def _alone(model, prompt, count):
    async def run():
        async with Engine.open(model, devices="cpu", **SMALL) as engine:
            return await scores(engine, prompt, count)

    return asyncio.run(run())


async def in_one_process(model, prompt=PROMPT, count=24):
    return await asyncio.to_thread(_alone, model, tuple(prompt), count)


def generated(engine):
    return [request["generated_tokens"] for request in engine.status()["requests"]]
