"""The exact logits of a running Engine, and how far they are from others."""

import asyncio
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np

from layershift import Engine
from layershift.core.request import Request, Sampling
from layershift.shards import cpu_lane
from layershift.shards.cuda import flight


def errors(got, expected):
    """|got - expected| / |expected| in the L2 norm, for each position."""
    assert got.shape == expected.shape
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)


def assert_same_bits(got, expected):
    assert got.shape == expected.shape
    differing = np.flatnonzero((got.view(np.uint32) != expected.view(np.uint32)).any(axis=1))
    assert not len(differing), f"rows {differing} differ, by up to {errors(got, expected).max()}"


@contextmanager
def tap_lanes(keep):
    """Calls `keep(pick, row)` for each row of logits that a lane samples from.

    It patches modules, so two taps may nest but must not otherwise overlap.
    """
    choose, start_choosing = cpu_lane.choose, flight.start_choosing

    def tapped(row, pick):
        keep(pick, row)
        return choose(row, pick)

    def tapped_on_gpu(logits, picks, transfers):
        rows, finish = transfers.download(logits), start_choosing(logits, picks, transfers)

        def tapped_finish():
            for pick, row in zip(picks, rows, strict=True):
                keep(pick, row)
            return finish()

        return tapped_finish

    with (
        mock.patch.object(cpu_lane, "choose", tapped),
        mock.patch.object(flight, "start_choosing", tapped_on_gpu),
    ):
        yield


@dataclass(frozen=True)
class Run:
    tokens: list[int]  # the prompt, then the reply
    logits: np.ndarray  # after each token but the last
    cached: int = 0


async def run_together(engine, prompts, generate=1, scored=True, **options):
    """A Run for each prompt, continued greedily by `generate` tokens. They arrive at once.

    Unless `scored`, prompts go through as they do in a chat, and the logits start at their end.
    """
    requests = [
        Request(
            tuple(map(int, prompt)),
            Sampling(temperature=0),
            generate,
            ignore_eos=True,
            logprobs=0 if scored else None,
            echo=scored,
            **options,
        )
        for prompt in prompts
    ]
    # A pick carries its request's own Sampling, and only its step knows its position.
    rows = {id(request.sampling): {} for request in requests}
    picked = {}

    def keep(pick, row):
        if id(pick.sampling) in rows:
            picked[id(pick)] = np.array(row)

    def place(step):
        for span in step.spans:
            for position, pick in enumerate(span.picks, span.end - len(span.picks)):
                if id(pick) in picked:
                    rows[id(pick.sampling)][position] = picked.pop(id(pick))

    async def run(request):
        chunks = [chunk async for chunk in engine.generate(request)]
        tokens = [token.id for chunk in chunks for token in chunk.tokens]
        own, first = rows[id(request.sampling)], 0
        if not scored:
            tokens, first = [*request.prompt, *tokens], len(request.prompt) - 1
        logits = np.stack([own[position] for position in range(first, len(tokens) - 1)])
        return Run(tokens, logits, chunks[-1].usage.cached_tokens)

    with tap_lanes(keep), watching(engine, place):
        return await asyncio.gather(*map(run, requests))


async def run_alone(engine, prompt, generate=1, **options):
    """With one token generated, there is a row of logits for each of the prompt's."""
    (run,) = await run_together(engine, [prompt], generate, **options)
    return run


async def logits_of(model, prompt, **settings):
    """[token, vocabulary], from an engine opened for the purpose."""
    async with Engine.open(model, **settings) as engine:
        return (await run_alone(engine, prompt)).logits


def pipeline_of(engine):
    return engine._runtime.pipeline


@contextmanager
def watching(engine, watcher):
    """Calls `watcher(step)` as each step ends."""
    watchers = pipeline_of(engine).watchers
    watchers.append(watcher)
    try:
        yield
    finally:
        watchers.remove(watcher)


async def run_moving(engine, prompt, generate, layouts, steps_each=4):
    """A Run, during which the engine moves to each of `layouts` in turn.

    A tiny model would finish before the first move did, so steps are rationed: `steps_each`
    before the first move, and as many alongside each. Once all are made, the rest run freely.
    """
    pipeline, spent = pipeline_of(engine), asyncio.Event()
    plan, ration = pipeline.scheduler.plan, 0

    def rationed(depth):
        nonlocal ration
        step = plan(depth) if ration else None
        ration -= bool(step)
        if not ration:
            spent.set()
        return step

    async def allow_steps():
        nonlocal ration
        ration = steps_each
        spent.clear()
        pipeline.dispatch()
        await spent.wait()

    async def move():
        try:
            with mock.patch.object(pipeline.scheduler, "plan", rationed):
                await asyncio.wait_for(allow_steps(), 60)
                for layout in layouts:
                    await asyncio.gather(engine.resize(layout), asyncio.wait_for(allow_steps(), 60))
                    assert pipeline.scheduler.running, "the reply ended before the moves did"
        finally:
            pipeline.dispatch()

    _, run = await asyncio.gather(move(), run_alone(engine, prompt, generate))
    return run
