"""Conversations expire and can be deleted, and another server's lock holds up no route."""

import asyncio
import fcntl
import os
import time

from tests.support import spill_all
from tests.web.harness import run_server
from tests.web.test_cache_scope import SECRET, cached


async def test_delete_empties_every_tier_and_keeps_pins(tmp_path):
    prompts = [[n, *SECRET] for n in range(10, 14)]
    async with run_server(cache_dir=tmp_path, cache_type="f16") as other:
        await cached(other)
    others = set(tmp_path.glob("snapshots/*"))
    async with run_server(cache_dir=tmp_path) as server:
        await server.post("/admin/snapshots", {"name": "bot", "prompt": prompts[0]})
        await cached(server, prompts[1])
    async with run_server(cache_dir=tmp_path) as server:
        await cached(server, prompts[2])
        await spill_all(server.engine)
        await cached(server, prompts[3], user="a")
        _, before = await server.get("/admin/snapshots")
        assert all(tier["snapshots"] for tier in before["tiers"].values())
        async with server.http.delete("/admin/snapshots") as response:
            assert (await response.json())["deleted"] >= len(before["snapshots"]) - 1
        assert [each["name"] for each in (await server.engine.snapshots())["snapshots"]] == ["bot"]
        for prompt, expected in zip(prompts, [70, 0, 0], strict=False):
            assert await cached(server, prompt, cache_prompt=True) == expected
        await server.engine.delete_automatic_snapshots()
    assert [path.suffix for path in set(tmp_path.glob("snapshots/*")) - others] == [".pinned"]


async def test_an_automatic_snapshot_expires_after_30_days_without_use(tmp_path):
    async with run_server(cache_dir=tmp_path) as server:
        await server.post("/admin/snapshots", {"name": "bot", "prompt": SECRET[::-1]})
        await cached(server)
    for days, suffixes in (29, {".pinned", ".snapshot"}), (31, {".pinned"}):
        for path in tmp_path.glob("snapshots/*"):
            os.utime(path, (time.time() - days * 86_400,) * 2)
        async with run_server(cache_dir=tmp_path, cache_type="f16"):  # any server sees to it
            assert {path.suffix for path in tmp_path.glob("snapshots/*")} == suffixes


async def test_a_lock_on_the_folder_holds_up_no_route(tmp_path):
    (tmp_path / "snapshots").mkdir()
    descriptor = os.open(tmp_path / "snapshots", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)  # as a suspended server of the last release holds it
    async with run_server(cache_dir=tmp_path) as server:
        try:
            async with asyncio.timeout(50):
                pin = server.post("/admin/snapshots", {"name": "bot", "prompt": SECRET})
                answers = await asyncio.gather(pin, server.get("/admin/snapshots"))
        finally:
            os.close(descriptor)
    assert [status for status, _ in answers] == [200, 200]
