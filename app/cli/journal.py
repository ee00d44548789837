"""The log of requests, on standard output. A pipe that nobody reads must not stop the server."""

import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

MAX_LINES = 10_000  # that wait to be written; later ones are lost
_FLUSH_SECONDS = 1.0


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S"))
        self.waiting: queue.SimpleQueue[str] = queue.SimpleQueue()

    def emit(self, record: logging.LogRecord) -> None:
        if self.waiting.qsize() < MAX_LINES:
            self.waiting.put(self.format(record) + "\n")

    def write_all(self, descriptor: int) -> None:
        """Past `sys.stdout`: Python could not exit while this thread held its lock."""
        while line := self.waiting.get():
            with suppress(OSError):
                os.write(descriptor, line.encode(errors="replace"))


@contextmanager
def journal() -> Iterator[None]:
    log, lines = logging.getLogger("layershift.service"), _Lines()
    writer = threading.Thread(target=lines.write_all, args=[sys.stdout.fileno()], daemon=True)
    writer.start()
    log.setLevel(logging.INFO)
    log.addHandler(lines)
    try:
        yield
    finally:
        log.removeHandler(lines)
        lines.waiting.put("")
        writer.join(_FLUSH_SECONDS)
