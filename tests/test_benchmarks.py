import asyncio
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu import run_apart
from benchmarks.random_model import write_random_model
from benchmarks.shapes import SHAPES
from layershift import Engine
from layershift.kernels.selftest import CASES
from tests.peer import assert_agrees_with_llama_cpp
from tests.support import DATA, reply_ids

TINY = ["llama-tiny", "qwen35-tiny", "deepseek4-tiny"]


def run(name, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)]
    return subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    ("name", "parameters"), [("llama2-7b", 6_738_415_616), ("qwen35-0.8b", 752_393_024)]
)
def test_a_shape_keeps_its_size(name, parameters):
    assert sum(math.prod(tensor.shape) for tensor in SHAPES[name].tensors()) == parameters


@pytest.mark.parametrize("name", TINY)
async def test_a_random_model_has_logits_of_a_sane_size(name, tmp_path):
    async with Engine.open(write_random_model(name, tmp_path / "m.gguf"), devices="cpu") as engine:
        assert engine.properties()["fallbacks"] == []
        assert engine.tokenizer.decode(engine.tokenizer.encode("Olá, w1")) == "Olá, w1"
        prompt = await engine.encode_chat([{"role": "user", "content": "Hello"}])
        reply = await reply_ids(engine, prompt, temperature=0)
    flat = -math.log(SHAPES[name].vocabulary)
    assert all(flat + 1 < logprob < -0.5 for _, logprob in reply)


def test_the_command_writes_what_the_function_does(tmp_path):
    result = run("random_model", "llama-tiny", "-o", tmp_path / "a.gguf", "--seed", 3)
    assert (result.returncode, result.stderr) == (0, "")
    same, other = (write_random_model("llama-tiny", tmp_path / f"{n}.gguf", n) for n in (3, 4))
    assert same.read_bytes() == (tmp_path / "a.gguf").read_bytes() != other.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
async def test_llama_cpp_reads_a_random_model_as_we_do(name, tmp_path, llama_cpp):
    path = write_random_model(name, tmp_path / "m.gguf")
    await assert_agrees_with_llama_cpp(llama_cpp, path, [40, 71, 78, 78, 81], tolerance=0.2)


def test_the_gpu_benchmark_runs_every_part_on_the_cpu(tmp_path):
    result = run("gpu", "--device", "cpu", "--tiny", "-o", tmp_path / "results.json")
    assert result.returncode == 0, result.stdout + result.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results) == ["cpu", "one shard", "two shards on one device"]
    device, one, two = results.values()
    assert (device["trials_agree"], device["trials_differ"]) == (len(CASES), [])
    speeds = {"prefill_tokens_per_second", "decode_tokens_per_second", "share_of_bandwidth"}
    assert speeds <= one.keys() < two.keys()
    assert {"pause_ms", "longest_stall_ms"} <= two.keys()
    assert (two["devices"], two["moved_layers"]) == (["cpu", "cpu"], 1)
    assert "share of bandwidth" in result.stdout


@pytest.mark.slow
def test_the_snapshot_benchmark_resumes_from_every_tier(smollm):
    result = run("snapshots", smollm, "--tokens", 400, "--rounds", 1, "--drop-page-cache")
    assert result.returncode == 0, result.stderr
    for row in ("Cold", "From the device", "From host memory", "From disk", "Worst gap during"):
        assert f"| {row}" in result.stdout


@pytest.mark.slow
def test_the_expert_benchmark_measures_each_cache_warm_and_cold():
    result = run("experts", DATA / "granitemoe.gguf", "--cache", "100k", "--rounds", 1)
    assert result.returncode == 0, result.stderr
    for row in ("Peak resident size", "| 25% | warm", "| 100% | cold", "All 11 runs gave the same"):
        assert row in result.stdout


async def raises():
    yield {"measured": 1}
    raise MemoryError("the GPU is full")


async def dies():
    yield {"measured": 1}
    os._exit(70)


async def hangs():
    await asyncio.Event().wait()
    yield {"measured": 1}


@pytest.mark.parametrize(
    ("part", "failure"),
    [(raises, "MemoryError: the GPU is full"), (dies, "Its process ended with status 70.")],
)
def test_a_part_that_fails_keeps_what_it_measured(part, failure):
    assert run_apart(part, 600) == {"measured": 1, "failure": failure}


def test_a_part_that_hangs_is_stopped():
    assert run_apart(hangs, 0) == {"failure": "Stopped after 0 s."}


@pytest.mark.slow
def test_a_short_soak_gets_every_answer_right():
    result = run("soak", "--requests", 300, "--clients", 30, "--rounds", 1)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Wrong: 0\n" in result.stdout
    assert "never returned: 0\n" in result.stdout


@pytest.mark.slow
def test_the_overlap_benchmark_streams_whole_replies_with_and_without_overlap():
    result = run("overlap", "--streams", 1, 3, "--tokens", 60, "--rounds", 1)
    assert result.returncode == 0, result.stdout + result.stderr
    for row in ("| 1 | on |", "| 3 | on |", "| 1 | off |", "| 3 | off |"):
        assert row in result.stdout
