"""A lane's five streams, and the threads that block on its behalf."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from ..worker import Worker
from . import driver, faults
from .gate import gate

T = TypeVar("T")


class Streams:
    """torch hands a freed tensor's memory straight back to the stream that allocated it. So
    whoever uses a tensor on another stream keeps hold of it until that work has ended."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self.compute, self.chores = driver.Stream(gpu), driver.Stream(gpu)
        # A copy between cards holds up a stream on each, so neither may be one that computes.
        self.inbound, self.outbound = driver.Stream(gpu), driver.Stream(gpu)
        self.supplies = driver.Stream(gpu)  # uploads the experts that a step misses
        watched = self.compute, self.outbound, self.supplies
        self._watchers = {stream: driver.Watcher(stream) for stream in watched}
        self.step_thread = Worker(f"cuda:{gpu} steps")  # for kernels that wait for the card
        self.chore_thread = Worker(f"cuda:{gpu} chores")
        self._tasks: set[asyncio.Task[Any]] = set()

    async def drain(self, stream: driver.Stream) -> None:
        """Until the work so far has ended."""
        await self.reached(stream, stream.mark())

    async def reached(self, stream: driver.Stream, event: driver.Event) -> None:
        try:
            await self._watchers[stream].reached(event)
        except RuntimeError as error:  # waiting fails only once a kernel or the card has
            faults.give_up(self.gpu, error)

    def detach(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A caller can be cancelled but queued work cannot, so that gets a task of its own."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def chore(self, job: Callable[[], T]) -> T:
        """Run it beside the steps, in a thread and on the chore stream, until that has ended."""

        def run() -> T:
            with faults.translated(self.gpu), self.chores.current():
                try:
                    return job()
                finally:
                    self.chores.mark().synchronize()

        async def admit() -> T:
            async with gate().shared(chore=True):
                try:
                    return await self.chore_thread.submit(run)
                except Exception as error:
                    traceback.clear_frames(
                        error.__traceback__
                    )  # or it keeps what the job allocated
                    raise

        return await asyncio.shield(self.detach(admit()))

    async def settle(self) -> None:
        """Until all that was begun so far has ended."""
        if self._tasks:
            await asyncio.wait(self._tasks)

    def stop(self) -> None:
        for watcher in self._watchers.values():
            watcher.stop()
        self.step_thread.stop()
        self.chore_thread.stop()
