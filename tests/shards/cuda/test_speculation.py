"""Speculative decoding on simulated GPUs."""

import asyncio

import pytest

from tests.drafts import DFLASH, Scripted, always_draft, first_block, ids, reply
from tests.models.fixtures import FLOAT32_LIMIT, Fixture
from tests.shards.cuda.simulated import Gpu, simulate
from tests.shards.cuda.support import HYBRID, LLAMA, opened
from tests.support import held_at

INTERPRETED = pytest.param("interpreted", marks=pytest.mark.slow)


async def plain_reply(fixture, count):
    async with opened(fixture, "cpu", None, kernels="reference") as engine:
        return (await reply(engine, fixture.tokens[:10], count))[0]


def assert_close(tokens, plain):
    assert ids(tokens) == ids(plain)
    assert [t.logprob for t in tokens] == pytest.approx([t.logprob for t in plain], abs=1e-3)


@pytest.mark.parametrize(
    ("fixture", "count"),
    [
        (HYBRID, 36),
        pytest.param(Fixture("gemma4"), 50, marks=pytest.mark.slow),
        pytest.param(Fixture("deepseek4"), 20, marks=pytest.mark.slow),
    ],
    ids=str,
)
async def test_rejected_drafts_are_rolled_back_across_a_resize(fixture, count, monkeypatch):
    always_draft(monkeypatch, 3)
    prompt, plain = fixture.tokens[:10], await plain_reply(fixture, count)
    with simulate(Gpu(), Gpu(), kernels="quick") as machine:
        async with opened(fixture, "cuda:0,cuda:1", [2], draft="ngram") as engine:
            Scripted(engine, [prompt + ids(plain)])
            replying = asyncio.create_task(reply(engine, prompt, count))
            with held_at(engine, 10):  # the move's jobs put captures off, so steps must remain
                await engine.resize([3])
            tokens, chunk = await replying
    assert_close(tokens, plain)
    assert chunk.usage.drafted_tokens > chunk.usage.accepted_tokens > 0
    assert machine.counts["captures"] or count < 30  # steps with drafts are captured too


async def test_a_small_model_runs_on_a_gpu_beside_a_shard(monkeypatch):
    always_draft(monkeypatch, 3)
    plain = await plain_reply(LLAMA, 12)
    with simulate(Gpu(), kernels="quick"):
        async with opened(LLAMA, "cuda:0,cpu", [3], draft=LLAMA.path) as engine:
            tokens, chunk = await reply(engine, LLAMA.tokens[:10], 12)
            assert engine.status()["draft"]["device"] == "cuda:0"
    assert_close(tokens, plain)
    assert chunk.usage.accepted_tokens


@pytest.mark.parametrize("kernels", ["quick", INTERPRETED])
async def test_a_dflash_step_gathers_its_taps_from_all_gpus(kernels, monkeypatch):
    with simulate(Gpu(), Gpu(), kernels=kernels):
        # In one step, the interpreter takes the prompt in tiles, and not token by token.
        settings = {
            "devices": "cuda:0,cpu,cuda:1",
            "step_tokens": 40 if kernels == "quick" else 128,
        }
        found = await first_block(monkeypatch, DFLASH, [2, 4], **settings)
    assert found.max() < FLOAT32_LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("fixture", [HYBRID, Fixture("deepseek4")], ids=str)
async def test_tritons_own_kernels_take_the_empty_chunks_that_pad_a_draft(fixture, monkeypatch):
    always_draft(monkeypatch, 2)  # three tokens in one chunk are padded to four in four
    prompt = fixture.tokens[:1]
    async with opened(fixture, "cpu", None, kernels="reference") as engine:
        plain, _ = await reply(engine, prompt, 4)
    with simulate(Gpu()):
        async with opened(fixture, "cuda:0", None, draft="ngram") as engine:
            Scripted(engine, [prompt + ids(plain)])
            tokens, chunk = await reply(engine, prompt, 4)
    assert ids(tokens) == ids(plain) and chunk.usage.drafted_tokens >= 2
    assert [t.logprob for t in tokens] == pytest.approx([t.logprob for t in plain], abs=1e-2)
