"""A CPU shard streams its misses from the `disk` store's file."""

import os
import shutil
from collections import Counter

import numpy as np
import pytest

from layershift import Engine
from layershift.core.errors import EngineError
from layershift.expert_stores import ExpertKey
from layershift.shards import expert_streamer
from layershift.stores.experts.local import DiskStore
from tests.logits import assert_same_bits, logits_of, run_alone
from tests.stores.experts.support import GRANITE, flipped, refuse_streaming
from tests.support import reply_ids, stacks_of

pytestmark = pytest.mark.usefixtures("lazy_templates")

STACKS = stacks_of(GRANITE)
QUARTER = {"expert_store": "disk", "expert_cache": sum(s.nbytes for s in STACKS.values()) // 4}
PROMPT = range(10, 210)


@pytest.fixture
def leased(monkeypatch):
    """Counts each expert's leases. The kernel's reads may block, so none fails by chance."""
    counts, real = Counter(), DiskStore.lease
    monkeypatch.setattr(DiskStore, "may_wait", lambda store: True)
    monkeypatch.setattr(DiskStore, "lease", lambda s, keys: counts.update(keys) or real(s, keys))
    return counts


async def test_a_prompt_reads_each_expert_once_and_again_only_to_cache_it(leased):
    async with Engine.open(GRANITE, **QUARTER) as engine:
        await reply_ids(engine, PROMPT, 1)
        status = engine.status()["experts"]
    assert set(leased.values()) == {1}
    assert len(leased) * STACKS[0].expert_bytes == status["cache_bytes"]
    assert status["misses"] == np.count_nonzero(status["heat"]) > 2 * len(leased)
    assert status["reads"] == status["misses"] + len(leased)
    assert status["bytes_read"] == status["reads"] * STACKS[0].expert_bytes


async def test_a_prompt_leaves_hot_experts_in_the_cache(leased):
    async with Engine.open(GRANITE, **QUARTER) as engine:
        for _ in range(24):
            await reply_ids(engine, [17], 1)
        hot = set(leased)
        leased.clear()
        await reply_ids(engine, PROMPT, 1)
        before = engine.status()["experts"]["hits"]
        await reply_ids(engine, [17], 1)
        assert engine.status()["experts"]["hits"] - before == len(hot) > 0
    assert not hot & set(leased)


@pytest.mark.parametrize("matrix", [0, 2])
async def test_only_unread_experts_are_leased_and_the_next_layers_are_hinted(
    leased, monkeypatch, matrix
):
    expected, hints = await logits_of(GRANITE, PROMPT, expert_store="resident"), []
    refuse_streaming(monkeypatch, np.s_[::2, matrix])
    monkeypatch.setattr(DiskStore, "prefetch", lambda store, keys: hints.append(keys[0].layer))
    monkeypatch.setattr(expert_streamer, "_MARGIN", np.inf)
    async with Engine.open(GRANITE, expert_store="disk", expert_cache=0) as engine:
        run = await run_alone(engine, PROMPT)
        status = engine.status()["experts"]
    assert_same_bits(run.logits, expected)
    assert {key.expert % 2 for key in leased} == {0}
    assert status["reads"] == status["misses"] > leased.total()
    assert hints[: len(STACKS) - 1] == list(STACKS)[1:]


@pytest.mark.usefixtures("leased")
@pytest.mark.parametrize("prompt", [[17], PROMPT], ids=["decode", "prefill"])
@pytest.mark.parametrize("change", ["touch", "overwrite", "truncate"])
async def test_a_file_that_changes_is_an_error_unless_its_bytes_stay(tmp_path, change, prompt):
    path = shutil.copy(GRANITE, tmp_path / "a.gguf")
    async with Engine.open(path, expert_store="disk", expert_cache=0) as engine:
        model = engine._loaded.experts.store.model
        model.fingerprint()
        expected = await run_alone(engine, prompt)
        offsets = [model.ranges(ExpertKey(1, e))[2].offset + 2 for e in range(STACKS[1].count)]
        if change == "overwrite":
            with path.open("r+b") as file:
                file.write(flipped(GRANITE.read_bytes(), *offsets))
        elif change == "truncate":
            os.truncate(path, offsets[0])
        os.utime(path, (1, 1))
        if change == "touch":
            assert_same_bits((await run_alone(engine, prompt)).logits, expected.logits)
        else:
            with pytest.raises(EngineError, match=r"a\.gguf has changed"):
                await run_alone(engine, prompt)
