import json
from unittest.mock import AsyncMock

from layershift import Engine
from layershift.core.config import Settings
from layershift.core.devices import DeviceSpeed
from layershift.engine import plan
from layershift.model_io.gguf_reader import GGUFFile
from layershift.shards.shard import LocalShard
from tests.cli.harness import MODEL, failure, run
from tests.heads import head_of
from tests.models.fixtures import Fixture


async def test_a_plan_reads_no_weight_and_is_what_a_start_does(monkeypatch):
    settings = {"devices": "cpu,cpu", "memory": "cpu=8M"}
    # Both must find the same speeds, which on a busy machine two probes do not.
    monkeypatch.setattr(
        LocalShard, "measure", AsyncMock(return_value=DeviceSpeed(1e10, 1e10, 1e-6, 1e-5))
    )
    async with Engine.open(MODEL, **settings) as engine:
        shards, context = engine.status()["shards"], engine.properties()["context"]
        longest = engine.properties()["max_sequence_tokens"]
    monkeypatch.delattr(GGUFFile, "read_into")
    planned = await plan(MODEL, Settings(**settings))
    assert planned["context"] == context < planned["trained_context"]
    assert planned["max_sequence_tokens"] == longest
    for shard, foreseen in zip(shards, planned["shards"], strict=True):
        del foreseen["token_ms"]
        assert foreseen.items() <= shard.items()


def test_the_largest_context_fits_and_one_more_does_not():
    flags = "plan", MODEL, "--device", "cpu,cpu", "-ts", "2/1", "-ngl", "all"
    flags += "--memory", "cpu=20 MB"
    largest = json.loads(run(*flags, "--json").stdout)["largest_context"]
    table = run(*flags, "-c", largest).stdout
    assert "layers 0-3" in table
    assert "layers 4-5" in table
    line = failure(run(*flags, "-c", largest + 1), 1)
    assert "cpu needs" in line
    assert f"-c {largest}." in line


def test_it_shows_the_snapshot_tiers(tmp_path):
    flags = "--snapshot-ram", "2G", "--cache-dir", tmp_path
    shown = run("plan", MODEL, *flags).stdout
    assert f"2,048.0 MiB in host memory, and up to 10,240.0 MiB on disk in {tmp_path}" in shown


def test_llama_cpps_flags_for_a_head_are_understood():
    flags = "--spec-type draft-mtp,ngram-mod --spec-draft-n-max 3 --spec-draft-p-min 0.5 -hfd"
    result = run("plan", Fixture("gemma4").path, *flags.split(), head_of("gemma4"))
    assert "Draft: the MTP head in mtp-gemma4" in result.stdout, result.stderr


def test_llama_cpps_cache_types_are_mapped_and_the_command_line_wins():
    variables = {"LLAMA_ARG_CACHE_TYPE_K": "q5_1", "LLAMA_ARG_CACHE_TYPE_V": "q4_1"}
    said = run("plan", MODEL, "-ctv", "iq4_nl", **variables).stderr
    assert "q5_0 in place of q5_1" in said and "q4_0 in place of iq4_nl" in said
    assert "q4_1" not in said
    result = run("plan", MODEL, "--cache-type", "f16", **variables)
    assert not result.returncode and "in place of" not in result.stderr
