"""Someone else's code may hang. Unlike a pool's thread, a daemon then does not hold up the exit."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")


def in_daemon(work: Callable[[], T], name: str | None = None) -> Future[T]:
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome


class DaemonPool:
    """Runs jobs on up to `size` threads. A thread whose job has passed the deadline no longer
    counts, so jobs that hang do not starve the later ones."""

    def __init__(self, size: int, name: str, deadline: float) -> None:
        self._size, self._name, self._deadline = size, name, deadline
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._lock = threading.Lock()
        self._busy_since: dict[threading.Thread, float | None] = {}

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        with self._lock:
            healthy = self._healthy()
            if not (healthy and self._idle.acquire(blocking=False)) and len(healthy) < self._size:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                self._busy_since[thread] = None
                thread.start()

    def shutdown(self) -> None:
        """Run the waiting jobs here, and wait for the running ones until their deadline."""
        with suppress(Empty):
            while job := self._jobs.get_nowait():
                job()
        with self._lock:
            for _ in self._busy_since:
                self._jobs.put(None)
            healthy = self._healthy()
        for thread in healthy:
            thread.join(self._deadline)

    def _healthy(self) -> list[threading.Thread]:
        late = time.monotonic() - self._deadline
        return [t for t, since in self._busy_since.items() if since is None or since > late]

    def _serve(self) -> None:
        thread = threading.current_thread()
        while job := self._jobs.get():
            self._busy_since[thread] = time.monotonic()
            job()
            self._busy_since[thread] = job = None
            self._idle.release()
