"""Readers take turns when tokens come faster than they can be woken."""

import asyncio
from types import SimpleNamespace

from layershift.sampling import output
from tests.support import until


async def test_readers_take_turns_but_ends_do_not_wait_and_nothing_is_left_behind(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(output, "time", clock)
    monkeypatch.setattr(output, "_MAX_WAKES", 2)
    box, got = output.Outbox(), {name: [] for name in "abcde"}

    async def step(token, last=""):
        for name, own in got.items():
            box.add(name, own.append, [token], may_wait=name != last)
        box.send()
        await asyncio.sleep(0)

    await step(1)
    assert got == {"a": [1], "b": [1], "c": [], "d": [], "e": []}
    clock.now += 1 / output._WAKES_PER_SECOND
    await step(2, last="e")
    assert got == {"a": [1], "b": [1], "c": [1, 2], "d": [], "e": [1, 2]}

    def has_all():
        clock.now += 1
        return all(own == [1, 2] for own in got.values())

    await until(has_all)  # without a further step
