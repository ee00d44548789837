"""Runs on simulated cards, held against the reference kernels on the CPU."""

import numpy as np

from layershift import Engine
from tests.logits import errors, logits_of
from tests.models.fixtures import FLOAT32_LIMIT, Fixture

LLAMA, MOE, HYBRID = Fixture("llama"), Fixture("qwen3moe"), Fixture("qwen35")

_expected = {}


def opened(fixture, devices, boundaries, **settings):
    settings = {"cache_type": "f32", "context": 256, "parallel": 4} | settings
    return Engine.open(fixture.path, devices=devices, boundaries=boundaries, **settings)


async def assert_right(fixture, *runs):
    for run in runs:
        tokens = tuple(run.tokens[:-1])
        if (fixture, tokens) not in _expected:
            _expected[fixture, tokens] = await logits_of(
                fixture.path, tokens, devices="cpu", kernels="reference", cache_type="f32"
            )
        expected = _expected[fixture, tokens]
        assert errors(run.logits, expected[-len(run.logits) :]).max() < FLOAT32_LIMIT
        assert run.tokens[-1] == np.argmax(expected[-1])


def lanes_of(engine):
    return [shard.lane for shard in engine._runtime.shards]
