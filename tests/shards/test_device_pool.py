from contextlib import AsyncExitStack

from layershift import Engine
from layershift.core.config import Settings
from layershift.core.protocols import silent
from layershift.core.request import Request, Sampling
from layershift.loader import load
from layershift.planner import make_plan
from layershift.shards.devices import DevicePool
from tests.models.fixtures import Fixture
from tests.support import until

OPTIONS = {"devices": "cpu,cpu", "boundaries": [2], "context": 64}


async def tokens_of(chunks):
    return [(token.id, token.logprob) async for chunk in chunks for token in chunk.tokens]


async def test_a_pool_outlives_the_models_that_it_serves_in_turn(lazy_templates):
    request = Request((17, 230, 45), Sampling(temperature=0), 8, ignore_eos=True, logprobs=0)
    settings, replies = Settings(**OPTIONS), []
    async with AsyncExitStack() as pool_cleanup:
        pool = await DevicePool.open(settings, pool_cleanup)
        for path in Fixture("llama").path, Fixture("qwen3moe").path:
            async with AsyncExitStack() as cleanup:
                plan = await make_plan(path, settings, pool, silent, cleanup)
                model = await load(plan, settings, pool, silent, cleanup)
                sequence = model.prompts.new_sequence(request)
                replies.append(await tokens_of(model.loop.generate(sequence)))
            seen = pool.readings()[0]
            async with Engine.open(path, **OPTIONS) as engine:
                assert replies[-1] == await tokens_of(engine.generate(request))
            await until(lambda seen=seen: pool.readings()[0] is not seen)  # it is still monitored
    assert len(replies[0]) == 8 and replies[0] != replies[1]
