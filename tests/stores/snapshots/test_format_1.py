"""A file as users have them on their disks. If these fail, raise the version; keep the file."""

import hashlib
import os
import shutil

import numpy as np
import pytest

from tests.stores.snapshots.support import contents, store_in
from tests.stores.snapshots.test_with_engine import open_engine, reuse
from tests.support import DATA, reply_ids, until
from tests.web.harness import run_server
from tests.web.test_cache_scope import cached

BINDING = "a9104cfa1ebdf937a96172bacc8f652b6dc8e49c2553c0a013e9b71d9b2b3436"
TOKENS = list(range(20, 41))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "format-1", tmp_path / "snapshots", copy_function=shutil.copyfile)


def test_the_store_opens_it(folder):
    store = store_in(folder, binding=BINDING)
    (snapshot,) = store.snapshots()
    assert (snapshot.name, snapshot.checkpoints, snapshot.essential) == ("format 1", (20, 21), 21)
    assert np.frombuffer(snapshot.tokens, "<u4").tolist() == TOKENS
    assert (snapshot.sections["layer.3.0"], snapshot.sections["layer.0.1@21"]) == (8192, 4096)
    state = b"".join(contents(store, snapshot).values())
    assert hashlib.sha256(state).hexdigest().startswith("f3f93b400ecc4b38")


async def test_an_engine_resumes_from_it(folder):
    async with open_engine(folder.parent) as engine:
        count, reply = await reuse(engine, TOKENS)
        expected = await reply_ids(engine, [*TOKENS, 5], 8, cache_prompt=False)
    assert count == len(TOKENS)
    np.testing.assert_allclose(reply, expected, atol=0.01)  # another processor may have made it


PIN, CONVERSATION = [*range(100, 132), 5], [*range(20, 50), 5]


def serve(folder, **settings):
    return run_server(cache_dir=folder.parent, cache_type="f16", **settings)


async def test_a_released_servers_pin_and_conversation_resume(folder, caplog):
    async with serve(folder) as server:
        assert [await cached(server, each, user="a") for each in (PIN, CONVERSATION)] == [32, 0]
        assert await cached(server, CONVERSATION) == 30
    assert not caplog.messages


@pytest.mark.parametrize("doubt", ["newer model", "reference kernels"])
async def test_in_doubt_only_the_pin_is_kept_and_is_computed_again(folder, doubt, monkeypatch):
    settings = {"kernels": "reference"}
    if doubt == "newer model":
        monkeypatch.setattr("layershift.models.identity.is_sampled", lambda file: True)
        settings = {"model": shutil.copyfile(DATA / "llama.gguf", folder.parent / "llama.gguf")}
        os.utime(settings["model"], (2**33, 2**33))
    (old,) = folder.glob("5591*.pinned")
    async with serve(folder, **settings) as server:
        await until(lambda: not old.exists())
        await server.engine.snapshots()
        assert [await cached(server, PIN, user="a"), await cached(server, CONVERSATION)] == [32, 0]


async def test_a_large_model_that_is_older_than_them_adopts_them(folder, monkeypatch):
    monkeypatch.setattr("layershift.models.identity.is_sampled", lambda file: True)
    monkeypatch.setattr("layershift.model_io.gguf_reader.Part.changed_at", 1e9)
    async with serve(folder) as server:
        assert await cached(server, CONVERSATION) == 30
