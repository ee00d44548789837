"""The one way to run a blocking call, and the one way to own background tasks."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, Self, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_Job = tuple[Callable[[], Any], asyncio.Future[Any] | Future[Any]]


class ThreadPool:
    """Runs blocking calls on up to `threads` threads, which start as they are needed.

    With one thread, calls run in order and always on that thread. The threads are daemons, unlike
    a `ThreadPoolExecutor`'s, so a download or a plug-in that hangs cannot hold up the exit. A
    thread whose call has run for `hang_seconds` stops counting towards the limit.
    """

    def __init__(self, name: str, threads: int = 1, hang_seconds: float = math.inf) -> None:
        self._name, self._size, self._hang_seconds = name, threads, hang_seconds
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._busy_since: dict[threading.Thread, float] = {}  # infinity while a thread is idle
        self._unfinished = 0
        self._is_shut_down = False

    def run(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        """Queue a call from the event loop. It is skipped if it is cancelled before its turn."""
        future = asyncio.get_running_loop().create_future()
        self._enqueue((partial(call, *args, **kwargs), future))
        return future

    def submit(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queue a call from any thread."""
        future: Future[T] = Future()
        self._enqueue((partial(call, *args, **kwargs), future))
        return future

    def shutdown(self, wait: bool = False) -> None:
        """End the threads once the queued calls have run.

        With `wait`, the caller runs the queued calls itself, since every thread may hang, and then
        waits for the threads that do not.
        """
        with suppress(Empty):
            while wait and (job := self._jobs.get_nowait()):
                self._execute(job)
        with self._lock:
            self._is_shut_down = True
            for _ in self._busy_since:
                self._jobs.put(None)
            healthy = self._healthy()
        for thread in healthy if wait else ():
            thread.join(min(self._hang_seconds, threading.TIMEOUT_MAX))

    def _enqueue(self, job: _Job) -> None:
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError(f"The threads for {self._name} have been shut down.")
            self._jobs.put(job)
            self._unfinished += 1
            if self._unfinished > len(self._busy_since) and len(self._healthy()) < self._size:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                self._busy_since[thread] = math.inf
                thread.start()

    def _healthy(self) -> list[threading.Thread]:
        hung_before = time.monotonic() - self._hang_seconds
        return [thread for thread, since in self._busy_since.items() if since > hung_before]

    def _serve(self) -> None:
        thread = threading.current_thread()
        while job := self._jobs.get():
            self._busy_since[thread] = time.monotonic()
            self._execute(job)
            self._busy_since[thread] = math.inf
            del job  # an idle thread must not keep the call's arguments alive

    def _execute(self, job: _Job) -> None:
        call, future = job
        outcome: tuple[Callable[[Any], None], object] | None = None
        is_wanted = (
            future.set_running_or_notify_cancel()
            if isinstance(future, Future)
            else not future.cancelled()
        )
        try:
            outcome = (future.set_result, call()) if is_wanted else None
        except BaseException as error:
            outcome = future.set_exception, error
        with self._lock:
            self._unfinished -= 1
        if outcome and isinstance(future, Future):
            outcome[0](outcome[1])
        elif outcome and isinstance(future, asyncio.Future):
            with suppress(RuntimeError):  # the loop has closed
                future.get_loop().call_soon_threadsafe(_settle, future, *outcome)
        del job, call, future, outcome  # an error's traceback holds this frame: avoid a cycle


def _settle(future: asyncio.Future[Any], settle: Callable[[Any], None], value: object) -> None:
    if not future.done():
        settle(value)


# For blocking calls that need no pool of their own.
run_blocking = ThreadPool("layershift", threads=64).run


class Tasks:
    """Background tasks that end with their owner. One that fails does not cancel the others."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._running)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._running.discard)
        return task

    async def wait(self) -> None:
        """Wait for the tasks that have been spawned so far."""
        if self._running:
            await asyncio.wait(self._running)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def close(self) -> None:
        """Cancel every task, and wait until they have ended."""
        self.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
