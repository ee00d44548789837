"""Sampling on a card gives the tokens that sampling on the host does."""

import asyncio
import random

import numpy as np
import pytest
import torch

from layershift.core.request import NO_TOKEN, Sampling
from layershift.core.step import Pick
from layershift.decoding.device_sampler import start_choosing
from layershift.decoding.sampler import choose
from layershift.shards.cuda import driver
from layershift.shards.cuda.staging import Staging
from tests.shards.cuda.simulated import Gpu, simulate

VOCABULARY = 3000


class InPlace:
    upload, download = staticmethod(torch.from_numpy), staticmethod(torch.Tensor.numpy)


def random_pick(draw):
    sampling = Sampling(
        temperature=draw.choice([0, 1e-20, 0.3, 1, 5]),
        top_k=draw.choice([-1, 0, 1, 40, 1024, 2000, 10**12]),
        top_p=draw.choice([0, 0.5, 0.95, 1, 1]),
        min_p=draw.choice([0, 0, 0.05, 1]),
        repeat_penalty=draw.choice([0.7, 1.3]),
    )
    ids = range(VOCABULARY)
    offsets = {id: draw.choice([-np.inf, -0.1, 7.3]) for id in draw.sample(ids, 50)}
    return Pick(
        sampling,
        draw=draw.choice([0.0, 1 - 2**-53, *(draw.random() for _ in range(8))]),
        logprobs=draw.choice([None, None, 0, 5, 1000]),
        given=draw.choice([None] * 7 + [draw.choice(ids)]),
        recent=draw.choice([(), draw.choices(ids, k=900)]),
        offsets=draw.choice([{}, offsets]),
        allowed=draw.choice([None, None, b"\x05", draw.randbytes(VOCABULARY // 8 + 4)]),
    )


def random_case(seed):
    draw = random.Random(seed)
    picks = [random_pick(draw) for _ in range(draw.choice([1, 2, 12]))]
    logits = np.random.default_rng(seed).normal(0, 3, (len(picks), VOCABULARY))
    if seed % 2:  # many ties, and zeros of both signs among the best
        logits = np.minimum(logits.round(), np.where(logits > 5, 0.0, -0.0))
    return logits.astype(np.float32), picks


def assert_as_on_the_host(tokens, logits, picks):
    for token, row, pick in zip(tokens, logits, picks, strict=True):
        expected = choose(row, pick)
        assert token.id == expected.id, pick
        if pick.allowed and pick.given is None:
            assert pick.allowed[token.id // 8] >> token.id % 8 & 1
        assert token.logprob == pytest.approx(expected.logprob, abs=1e-6)
        assert [id for id, _ in token.top] == [id for id, _ in expected.top]
        assert dict(token.top) == pytest.approx(dict(expected.top), abs=1e-6)


def choose_on_card(logits, picks):
    stream = driver.Stream(0)
    staging = Staging(stream.device)
    with stream.current():
        finish = start_choosing(staging.upload(logits), picks, staging)
    stream.mark().synchronize()
    return finish()


def test_every_kind_of_pick():
    for seed in range(80):
        logits, picks = random_case(seed)
        tokens = start_choosing(torch.from_numpy(logits.copy()), picks, InPlace)()
        assert_as_on_the_host(tokens, logits, picks)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_numbers(bad):
    picks = [random_pick(random.Random(seed)) for seed in range(40)]
    logits = np.zeros((len(picks), VOCABULARY), np.float32)
    logits[1:, 77] = bad
    first, *others = start_choosing(torch.from_numpy(logits), picks, InPlace)()
    assert_as_on_the_host([first], logits[:1], picks[:1])
    assert {token.id for token in others} == {NO_TOKEN}


async def test_it_never_waits_and_only_candidates_leave_the_card():
    picks = [Pick(Sampling(top_k=k, top_p=p), 0.5, 3) for k in (0, 40) for p in (0.9, 1)]
    picks += [Pick(Sampling(temperature=0), recent=[1], offsets={2: 1.0})]
    logits = np.random.default_rng(0).normal(0, 3, (len(picks), VOCABULARY)).astype(np.float32)
    with simulate(Gpu()) as machine:
        tokens = await asyncio.to_thread(choose_on_card, logits, picks)
    assert_as_on_the_host(tokens, logits, picks)
    assert machine.counts["syncs"] == 1  # the test's own
    assert sum(machine.downloads) < 400 * len(picks)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_real_card():
    for seed in range(200):
        logits, picks = random_case(seed)
        assert_as_on_the_host(choose_on_card(logits, picks), logits, picks)
