"""A thread that runs jobs in order, for an event loop to await."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Unlike an executor's, its thread is a daemon: a job that hangs does not hold up the exit."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = (
            SimpleQueue()
        )
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, job: Callable[[], T]) -> asyncio.Future[T]:
        """A job that is cancelled before its turn does not run."""
        future = asyncio.get_running_loop().create_future()
        self._jobs.put((job, future))
        return future

    def stop(self) -> None:
        """After the jobs so far."""
        self._jobs.put(None)

    def _serve(self) -> None:
        while entry := self._jobs.get():
            _run(*entry)
            del entry  # what a job refers to must not outlive it


def in_thread(job: Callable[[], T]) -> asyncio.Future[T]:
    """Like `asyncio.to_thread`, but Ctrl-C does not wait for a download to end."""
    worker = Worker("layershift")
    future = worker.submit(job)
    worker.stop()
    return future


def _run(job: Callable[[], Any], future: asyncio.Future[Any]) -> None:
    if future.cancelled():
        return
    try:
        outcome = future.set_result, job()
    except Exception as error:
        outcome = future.set_exception, error
    with contextlib.suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(_settle, future, *outcome)
    del job, future, outcome  # an error's traceback holds this frame, and would so hold itself


def _settle(future: asyncio.Future[Any], settle: Callable[[Any], None], value: object) -> None:
    if not future.done():
        settle(value)
