"""Token-expert assignments are counted on a GPU as they are on the CPU."""

import pytest

from tests.logits import run_alone
from tests.shards.cuda.simulated import Gpu, simulate
from tests.shards.cuda.support import MOE, backends_of, opened


async def heat_after_a_move(devices, **settings):
    async with opened(MOE, devices, [2], **settings) as engine:
        await run_alone(engine, MOE.tokens[:3], generate=6)
        await engine.resize([1])
        await run_alone(engine, MOE.tokens[5:7])
        for backend in backends_of(engine) * 2:
            await backend.count_heat()
        return engine.status()["experts"]["heat"]


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param({"kernels": "reference"}, marks=pytest.mark.slow), {"cpu_moe": 1}],
    ids=["graphs", "torch", "stored"],
)
async def test_steps_count_and_warm_ups_and_captures_do_not(settings):
    expected = await heat_after_a_move("cpu,cpu")
    with simulate(Gpu(), kernels="quick") as machine:
        assert await heat_after_a_move("cuda:0,cpu", **settings) == expected
    assert {sum(row) for row in expected} == {2 * 10}
    assert bool(machine.counts["replays"]) == ("kernels" not in settings)
