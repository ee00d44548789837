"""Simulated GPUs at either end of a link."""

import asyncio
from types import SimpleNamespace

import pytest

from benchmarks.hosts import ADDRESS
from layershift.core.config import Settings
from layershift.core.devices import Device
from layershift.shards.remote.client import RemoteShard
from layershift.shards.remote.weights import ModelFileInfo
from layershift.shards.remote.worker import NodeWorker
from tests.logits import errors, loop_of, run_alone, run_moving, watching
from tests.models.fixtures import FLOAT32_LIMIT
from tests.shards.cuda.simulated import Gpu, simulate
from tests.shards.cuda.support import LLAMA, assert_right, opened

PROMPT = LLAMA.tokens[:12]


@pytest.mark.cluster
async def test_hidden_states_and_state_pass_between_gpus_and_a_node(node):
    with simulate(Gpu(), Gpu(), kernels="quick"):
        devices, settings = "cuda:0,attic/cpu,cuda:1", {"ray": ADDRESS, "node_timeout": 60}
        async with opened(LLAMA, devices, [2, 4], **settings) as engine:
            run = await run_moving(engine, PROMPT, 20, [[1, 5], [3, 4]])
    await assert_right(LLAMA, run)


async def test_a_gpu_on_a_node_answers_in_plain_data():
    steps, worker, layers = [], NodeWorker(), range(3)
    async with opened(LLAMA, "cpu,cpu", [3]) as engine:
        with watching(engine, steps.append):
            await run_alone(engine, PROMPT)
        loaded = engine._loaded
        expected = await loaded.shards[0].execute(layers, steps[0], None)
        original = ModelFileInfo.of(loaded.plan.model.file)
    with simulate(Gpu(), kernels="quick"):
        await worker.open([Device.parse("attic/cuda:0")], Settings())
        try:
            assert (await worker.free_memory())["attic/cuda:0"]
            await worker.start(
                [original], 0, False, {}, loaded.plan.capacity, {}, loaded.experts.usage.heat
            )
            for layer in layers:
                await worker.change(0, "load", layer)
            await worker.change(0, "prepare", layers)
            hidden, _ = await worker.execute(0, layers, steps[0], None)
            worker._shards[0].backend._resources.graphs.disable("for this test")
            assert (await worker.report()).shards[0].fallbacks == {"CUDA graphs"}
        finally:
            await worker.close()
    assert errors(hidden, expected).max() < FLOAT32_LIMIT


async def test_a_gpu_on_a_node_that_has_every_layer_keeps_its_tokens():
    """The worker runs in this process, since a node's own would have no simulated GPU."""
    worker, steps, layers, device = NodeWorker(), [], range(6), Device.parse("attic/cuda:0")

    def call(name, *arguments, **options):
        return asyncio.ensure_future(getattr(worker, name)(*arguments))

    node = SimpleNamespace(devices=[device], problem=None, connection=SimpleNamespace(call=call))
    with simulate(Gpu(), kernels="quick"):
        async with opened(LLAMA, "cpu", None, snapshot_ram=0, snapshot_disk=0) as engine:
            plan, executor = engine._loaded.plan, loop_of(engine).executor
            await worker.open([device], Settings())
            try:
                files, heat = [ModelFileInfo.of(plan.model.file)], engine._loaded.experts.usage.heat
                await worker.start(files, 0, False, {}, plan.capacity, {}, heat)
                executor.shards = [shard := RemoteShard(node, 0, plan.model.graph, plan.capacity)]
                for layer in layers:
                    await shard.load(layer)
                await shard.prepare(layers)
                executor.set_layout(executor.layout)
                with watching(engine, steps.append):
                    run = await run_alone(engine, PROMPT, generate=6, scored=False)
            finally:
                await worker.close()
    assert [batch.source_step for batch in steps] == [None, 0, 1, 2, 3, 4]
    await assert_right(LLAMA, run)
