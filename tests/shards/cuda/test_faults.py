"""Full GPUs, dead GPUs, lying links and a Triton that does not work."""

import asyncio
import subprocess
import sys

import pytest

from layershift.core.errors import EngineError, LayershiftError
from layershift.shards import devices
from tests.logits import run_alone
from tests.shards.cuda.simulated import Gpu, simulate
from tests.shards.cuda.support import LLAMA, assert_right, opened

PROMPT = LLAMA.tokens[:20]


def fill_up(gpu, leaving):
    """Behind the back of the budgets, as another program would."""
    gpu.cached = 0
    gpu.taken = gpu.memory - gpu.used - leaving


@pytest.mark.parametrize("leaving", [0, 12_000])
async def test_out_of_memory_in_the_second_shard_fails_only_the_request(leaving):
    with simulate(Gpu(), gpu := Gpu(), kernels="quick"):
        async with opened(LLAMA, "cuda:0,cuda:1", [2]) as engine:
            fill_up(gpu, leaving)
            with pytest.raises(EngineError, match="out of memory: cuda:1 is full"):
                await run_alone(engine, PROMPT)
            assert engine.problem
            gpu.taken = 0
            await assert_right(LLAMA, await run_alone(engine, PROMPT))
            assert not engine.problem
            await engine.resize([6])
            assert gpu.free == gpu.memory  # the error kept nothing alive


async def test_out_of_memory_in_a_move_fails_only_the_move():
    with simulate(gpu := Gpu(), Gpu(), kernels="quick"):
        async with opened(LLAMA, "cuda:0,cuda:1", [1]) as engine:
            used = gpu.used
            fill_up(gpu, leaving=used)
            with pytest.raises(LayershiftError, match="cuda:0 is full"):
                await engine.resize([5])
            assert engine._loaded.placement.layout.ranges[0] == range(1)
            assert (gpu.used, gpu.cached) == (used, 0)
            await assert_right(LLAMA, await run_alone(engine, PROMPT[:4]))


async def test_a_full_gpu_that_gets_no_layers_stops_nothing(caplog):
    with simulate(Gpu(memory=1 << 20, taken=1 << 20), Gpu(), kernels="quick"):
        async with opened(LLAMA, "cuda:0,cuda:1", [0]) as engine:
            await assert_right(LLAMA, await run_alone(engine, PROMPT))
    assert "cuda:0 is full" in caplog.text


async def test_an_error_in_a_kernel_ends_the_process(caplog):
    with simulate(Gpu(), kernels="quick") as machine:
        async with opened(LLAMA, "cuda:0", None) as engine:
            machine.failure = RuntimeError("CUDA error: misaligned address\nCompile with ...")
            with pytest.raises(EngineError):  # only because the simulation cannot exit
                await run_alone(engine, PROMPT)
    assert machine.exit_status == 1
    assert "cannot recover within a process: CUDA error: misaligned address. Start" in caplog.text


def test_a_sticky_error_really_exits_with_one_line():
    script = """
from layershift.shards.cuda import runtime
try:
    with runtime.translate_errors(1):
        raise RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered")
finally:
    print("went on")
"""
    ended = subprocess.run([sys.executable, "-uc", script], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert ended.stderr.startswith("cuda:1 failed") and ended.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("peers", "said"),
    [("work", "peer to peer"), ("absent", "no peer access"), ("drop", "lost bytes")],
)
async def test_only_a_tested_peer_link_is_used(peers, said, caplog):
    with simulate(Gpu(), Gpu(), peers=peers, kernels="quick") as machine:
        async with opened(LLAMA, "cuda:0,cuda:1", [2]) as engine:
            probes = machine.counts["peer copies"]
            await assert_right(LLAMA, await run_alone(engine, PROMPT))
            assert (machine.counts["peer copies"] > probes) == (peers == "work")
            assert ("lose bytes" in caplog.text) == (peers == "drop")
        links = await asyncio.to_thread(devices.peer_links, devices.find_devices(None))
    assert list(links) == [("cuda:0", "cuda:1"), ("cuda:1", "cuda:0")]
    assert all(said in link for link in links.values())
