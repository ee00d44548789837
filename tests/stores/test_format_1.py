"""A file as users have them on their disks. If these fail, raise the version; keep the file."""

import hashlib
import shutil

import numpy as np
import pytest

from tests.stores.support import contents, store_in
from tests.stores.test_with_engine import open_engine, reuse
from tests.support import DATA, reply_ids

BINDING = "a9104cfa1ebdf937a96172bacc8f652b6dc8e49c2553c0a013e9b71d9b2b3436"
TOKENS = list(range(20, 41))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "format-1", tmp_path / "snapshots")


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
        cached, reply = await reuse(engine, TOKENS)
        expected = await reply_ids(engine, [*TOKENS, 5], 8, cache_prompt=False)
    assert cached == len(TOKENS)
    np.testing.assert_allclose(reply, expected, atol=0.01)  # another processor may have made it
