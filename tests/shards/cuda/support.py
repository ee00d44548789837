"""Runs on simulated cards, held against the reference kernels on the CPU."""

import inspect
import sys

import numpy as np

from layershift import Engine
from layershift.shards.cuda import driver, streams
from layershift.shards.cuda.miss_costs import MissCosts
from tests.logits import errors, logits_of
from tests.models.fixtures import FLOAT32_LIMIT, Fixture
from tests.shards.cuda.simulated import api
from tests.support import stacks_of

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


def storing(fixture, store, experts):
    """Settings for a cache of so many experts, over all layers."""
    size = max(stack.expert_bytes for stack in stacks_of(fixture.path).values())
    return {"expert_store": store, "expert_cache": experts * size}


def fix_misses(monkeypatch, most_visits):
    """The CPU takes the misses with up to so many visits, whatever this machine's clock says."""
    split, costs = MissCosts.split, MissCosts(upload=most_visits, first_visit=1, further_visit=1)
    monkeypatch.setattr(MissCosts, "split", lambda self, visits: split(costs, visits))


def remove_wait(monkeypatch, site):
    """`site` is a function's name and its line. Gives a list that grows with each wait left out."""
    skipped = []

    async def nothing():
        pass

    def skipping(wait):
        def maybe(*args):
            caller = inspect.getframeinfo(sys._getframe(1))
            if (caller.function, caller.code_context[0].strip()) != site:
                return wait(*args)
            skipped.append(site)
            return nothing() if inspect.iscoroutinefunction(wait) else None

        return maybe

    for owner, name in (
        (driver.Stream, "wait"),
        (api.Event, "synchronize"),
        (streams.Streams, "drain"),
        (streams.Streams, "reached"),
    ):
        monkeypatch.setattr(owner, name, skipping(getattr(owner, name)))
    return skipped
