"""Whole models through the backend's own code, on simulated streams."""

import re

import gguf
import pytest

from layershift.core.config import Settings
from layershift.core.devices import Device
from layershift.shards.cuda import runner
from layershift.shards.devices import make_backends
from layershift.shards.selftest import check_kernels
from tests.logits import errors, logits_of, run_alone, run_moving, run_together
from tests.models.edits import ModelCopy
from tests.models.fixtures import FLOAT32_LIMIT, Fixture
from tests.shards.cuda.simulated import Gpu, simulate
from tests.shards.cuda.support import HYBRID, LLAMA, MOE, assert_right, opened


@pytest.mark.slow
@pytest.mark.parametrize("fixture", [LLAMA, MOE, HYBRID], ids=str)
async def test_interpreted_kernels_give_the_expected_logits_across_a_resize(fixture):
    """Between two chunks, layers go from the CPU to a GPU, to another GPU, and to the CPU."""
    with simulate(Gpu(), Gpu()) as machine:
        async with opened(fixture, "cuda:0,cpu,cuda:1", [1, 2], step_tokens=4) as engine:
            assert "triton" in engine.properties()["kernels"]
            run = await run_moving(engine, fixture.tokens[:9], 1, [[3, 4]], steps_each=1)
    assert errors(run.logits, fixture.logits[:9]).max() < FLOAT32_LIMIT
    assert {gpu for gpu, _, on_loop in machine.launches if on_loop} == {0, 1}


def two_quantized_layers(fixture, path):
    """The first layer and the fourth, which in the hybrid are of different kinds, in Q8_0."""
    copy = ModelCopy.of(fixture.path)
    kept = {n: t for n, t in copy.tensors.items() if not re.match(r"blk\.[1245]\.", n)}
    copy.tensors = {name.replace("blk.3.", "blk.1."): tensor for name, tensor in kept.items()}
    copy.keys["block_count"] = 2
    for name, tensor in copy.tensors.items():
        if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and "gate_inp" not in name:
            copy.packed[name] = "Q8_0", gguf.quantize(tensor, gguf.GGMLQuantizationType.Q8_0)
    copy.write(path / "cut.gguf")
    return Fixture("cut", path)


@pytest.mark.parametrize("fixture", [LLAMA, MOE, HYBRID], ids=str)
async def test_interpreted_kernels_decode_fused_padded_captured_and_overlapped(fixture, tmp_path):
    prompts = [fixture.tokens[start : start + 1] for start in range(3)]
    cut = two_quantized_layers(fixture, tmp_path)
    with simulate(Gpu()) as machine:
        async with opened(cut, "cuda:0", None) as engine:
            runs = await run_together(engine, prompts, generate=4, scored=False)
    assert machine.counts["replays"] == 2
    assert any(
        "_few_matmul" in launch and "'TOKENS': 8" in launch for _, launch, _ in machine.launches
    )
    for run in runs:
        settings = {"devices": "cpu", "kernels": "reference", "cache_type": "f32"}
        expected = await logits_of(cut.path, run.tokens[:-1], **settings)
        assert errors(run.logits, expected).max() < 1e-2


@pytest.mark.parametrize(
    ("devices", "peers"),
    [
        ("cuda:0,cuda:1", "work"),
        ("cuda:1,cuda:0", "absent"),
        ("cuda:0,cuda:0", "work"),
        ("cpu,cuda:0", "work"),
        ("cuda:0,cpu", "work"),
    ],
)
async def test_moved_while_decoding(devices, peers):
    with simulate(Gpu(), Gpu(), peers=peers, kernels="quick"):
        async with opened(HYBRID, devices, [1]) as engine:
            last = engine.properties()["layers"]
            run = await run_moving(engine, HYBRID.tokens[:5], 22, [[last - 1], [0], [last], [2]])
    await assert_right(HYBRID, run)


@pytest.mark.parametrize("watchers", ["virtual", "threads"])
async def test_prompts_and_batches_of_every_size_share_a_pipeline(watchers):
    prompts = [MOE.tokens[:length] for length in (3, 40, 1, 9)]
    with simulate(Gpu(), Gpu(), watchers=watchers, kernels="quick"):
        async with opened(MOE, "cuda:0,cuda:1,cpu", [1, 3], step_tokens=8) as engine:
            runs = await run_together(engine, prompts, generate=10, scored=False)
    await assert_right(MOE, *runs)


async def test_reference_kernels_wait_for_the_gpu_but_not_on_the_loop():
    with simulate(Gpu(), kernels="quick") as machine:
        async with opened(HYBRID, "cuda:0,cpu", [2], kernels="reference") as engine:
            before = machine.counts["syncs"]
            run = await run_alone(engine, HYBRID.tokens[:4], generate=4)
            assert machine.counts["syncs"] > before
    await assert_right(HYBRID, run)


async def test_torch_kernels_that_gather_kv_take_a_long_step_in_slices(monkeypatch):
    monkeypatch.setattr(runner, "_GATHER_TOKENS", 5)
    fixture = Fixture("deepseek4")
    with simulate(Gpu(), kernels="quick"):
        async with opened(fixture, "cuda:0", None, kernels="reference") as engine:
            run = await run_alone(engine, fixture.tokens[:18])
    assert errors(run.logits, fixture.logits[:18]).max() < FLOAT32_LIMIT


async def test_an_8_bit_cache_moves_between_a_gpu_and_the_cpu():
    with simulate(Gpu()):
        async with opened(LLAMA, "cuda:0,cpu", [1], step_tokens=4, cache_type="q8_0") as engine:
            run = await run_moving(engine, LLAMA.tokens[:13], 1, [[2], [0]], steps_each=1)
    assert FLOAT32_LIMIT < errors(run.logits, LLAMA.logits[:13]).max() < 3e-2


async def test_the_doctor_can_self_test_a_gpus_kernels():
    with simulate(Gpu(), kernels="quick"):
        (backend,) = make_backends([Device.parse("cuda:0")], Settings())
        await backend.start()
        cases = ["matmul Q4_K", "attention", "convolve"]
        results = [result async for result in check_kernels(backend, cases)]
        await backend.close()
    assert [result.error < result.tolerance for result in results] == [True] * 3
