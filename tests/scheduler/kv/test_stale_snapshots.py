"""KV is never reused once the weights, the code or the kernels that computed it have changed."""

import asyncio
import os
import shutil
import threading
import time

import numpy as np
import pytest

from layershift import Engine, LayershiftError
from layershift.model_io import fingerprint
from layershift.model_io.gguf_reader import GGUFFile, Part
from layershift.models.llama import Llama
from layershift.shards.remote.weights import ModelFileInfo, ReceivedPart
from tests.stores.snapshots.test_with_engine import reuse
from tests.support import DATA, reply_ids, until

pytestmark = pytest.mark.usefixtures("lazy_templates")

PIN, TALK = list(range(100, 132)), list(range(20, 50))


@pytest.fixture
def model(tmp_path, monkeypatch):
    """As with a model of real size, the fingerprint sees only samples of it."""
    monkeypatch.setattr(fingerprint, "SAMPLE_BYTES", 1 << 14)
    monkeypatch.setattr(fingerprint, "SMALL_BYTES", 1 << 10)
    monkeypatch.setattr(fingerprint, "WINDOWS", 1)
    return shutil.copyfile(DATA / "llama.gguf", tmp_path / "model.gguf")


def edit(path, keep_time=False):
    """Swaps two rows of the embedding that the pin uses, and two that the conversation does."""
    before = path.stat()
    with GGUFFile.open(path) as file:
        table, sampled = file.weights["token_embd.weight"], fingerprint.fingerprint(file)
    rows = np.memmap(path, np.float32, "r+", table.offset, table.shape)
    rows[[21, 22, 101, 102]] = rows[[22, 21, 102, 101]]
    rows.flush()
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with GGUFFile.open(path) as file:
        assert fingerprint.fingerprint(file) == sampled


def start(model, **settings):
    return Engine.open(model, **{"devices": "cpu", "cache_dir": model.parent} | settings)


async def fill(model, **settings):
    async with start(model, **settings) as engine:
        await engine.pin_snapshot("bot", PIN)
        await reuse(engine, TALK)
    return set(model.parent.glob("snapshots/*.pinned"))


async def assert_computed_again(model, old_pins, **settings):
    async with start(model, **settings) as engine:
        assert (await reuse(engine, TALK))[0] == 0
        await until(lambda: not any(path.exists() for path in old_pins))
        await engine.delete_automatic_snapshots()
        assert [each["name"] for each in (await engine.snapshots())["snapshots"]] == ["bot"]
        cached, reply = await reuse(engine, PIN)
        assert cached == len(PIN)
        expected = await reply_ids(engine, [*PIN, 5], 8, cache_prompt=False)
        np.testing.assert_allclose(reply, expected, atol=1e-3 if settings else 0)


@pytest.mark.parametrize("keep_time", [False, True])
async def test_an_edit_that_the_samples_miss(model, keep_time):
    pins = await fill(model)
    edit(model, keep_time)
    await assert_computed_again(model, pins)


async def test_a_fix_to_the_architecture(model, monkeypatch):
    pins, embed = await fill(model), Llama.embed
    monkeypatch.setattr(Llama, "embed", lambda self: embed(self) * 1.5)
    await assert_computed_again(model, pins)


@pytest.mark.parametrize("settings", [{"kernels": "reference"}, {"rope_freq_base": 500.0}], ids=str)
async def test_other_kernels_or_another_rope(model, settings):
    await assert_computed_again(model, await fill(model), **settings)


async def test_a_copy_with_a_draft_is_the_same_model(model):
    await fill(model)
    async with start(shutil.copyfile(model, model.with_name("b.gguf")), draft="ngram") as engine:
        assert [(await reuse(engine, prompt))[0] for prompt in (PIN, TALK)] == [32, 30]


async def test_a_file_is_hashed_once_and_in_the_background(model, monkeypatch):
    may_hash, digest = threading.Event(), Part._digest
    monkeypatch.setattr("layershift.loader._HASH_SECONDS", 0)
    monkeypatch.setattr(Part, "_digest", lambda *given: may_hash.wait(60) and digest(*given))
    await asyncio.sleep(0.05)  # a file that has only just changed is not remembered
    async with start(model) as engine:
        pinning = asyncio.create_task(engine.pin_snapshot("bot", PIN))
        assert (await reuse(engine, TALK))[0] == 0
        assert (await engine.snapshots())["tiers"]["disk"]["snapshots"] == 0
        may_hash.set()
        await pinning
    monkeypatch.setattr("layershift.loader._HASH_SECONDS", 60)
    monkeypatch.setattr(Part, "_digest", None)
    async with start(model) as engine:
        assert (await reuse(engine, TALK))[0] == 30


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
async def test_a_touch_is_harmless_and_an_edit_is_not(tmp_path, name):
    model = shutil.copyfile(DATA / f"{name}.gguf", tmp_path / "model.gguf")
    experts = {"expert_store": "disk", "expert_cache": "100k"} if name != "llama" else {}
    async with start(model, devices="cpu,cpu", **experts) as engine:
        layers = engine.status()["layers"]
        expected = await reply_ids(engine, TALK, cache_prompt=False)
        for boundary in 1, layers - 1:
            os.utime(model, (time.time() + boundary,) * 2)
            await engine.resize([boundary, layers])
            assert await reply_ids(engine, TALK, cache_prompt=False) == expected
        before = model.stat()
        with model.open("r+b") as file:
            file.seek(before.st_size // 4)
            file.write(bytes(before.st_size // 2))
        os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(LayershiftError, match="has changed"):
            await engine.resize([1, layers])
            await reply_ids(engine, PIN)


def test_a_node_does_not_take_an_edited_copy_for_the_model(model, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(model.parent))
    with GGUFFile.open(model) as file:
        original = ModelFileInfo.of(file)
    for is_received in False, True:
        with original.open() as file:
            assert isinstance(file.parts[0], ReceivedPart) == is_received
        edit(model)
