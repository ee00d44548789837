"""Conversations that are reused on simulated GPUs, from each tier and across kinds of device."""

import pytest

from tests.logits import run_together, watching
from tests.models.fixtures import Fixture
from tests.shards.cuda.simulated import Gpu, simulate
from tests.shards.cuda.support import HYBRID, assert_right, opened
from tests.support import spill_all

SLIDING = Fixture("gemma4")
LENGTH = 21  # ends inside a page, so a request that resumes there must copy it

every_kind = pytest.mark.parametrize(
    "fixture", [HYBRID, pytest.param(SLIDING, marks=pytest.mark.slow)], ids=str
)


async def ask(engine, prompt, generate=1):
    (run,) = await run_together(engine, [prompt], generate, scored=False)
    return run


@every_kind
@pytest.mark.parametrize("tier", ["device", "memory"])
async def test_reused_on_two_gpus(fixture, tier):
    """Regenerating starts with a step of one token: the last time, copies go ahead of a graph."""
    prompt, runs, steps = fixture.tokens[:LENGTH], [], []
    with simulate(Gpu(), Gpu(), kernels="quick"):
        async with opened(fixture, "cuda:0,cuda:1", [2]) as engine:
            await ask(engine, prompt, 5)
            for more in [], fixture.tokens[40:43]:
                if tier == "memory":
                    await spill_all(engine)
                with watching(engine, steps.append):
                    runs.append(await ask(engine, prompt + more, 2))
    assert min(run.cached for run in runs) >= LENGTH - 1
    assert tier == "memory" or any(step.copies for step in steps)
    await assert_right(fixture, *runs)


@every_kind
@pytest.mark.parametrize(("saved_on", "restored_on"), [("cpu", "cuda:0"), ("cuda:0", "cpu")])
async def test_reused_from_the_disk_on_another_device(fixture, saved_on, restored_on, tmp_path):
    settings = {"cache_dir": tmp_path}
    if fixture is SLIDING:  # whose logits on the tuned CPU kernels are not exact
        settings["kernels"] = "reference"
    with simulate(Gpu(), kernels="quick"):
        async with opened(fixture, saved_on, None, **settings) as engine:
            earlier = (await ask(engine, fixture.tokens[:LENGTH], 2)).tokens
        async with opened(fixture, restored_on, None, **settings) as engine:
            run = await ask(engine, earlier + fixture.tokens[40:43], 2)
    assert run.cached == len(earlier) - 1
    await assert_right(fixture, run)
