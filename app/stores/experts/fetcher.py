"""Ranges of the files at a URL, with retries, for callers that are threads."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Coroutine, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, TypeVar

from fsspec.asyn import get_loop

from ...core.errors import ExpertStoreError, SettingError
from .address import public_name, without_secrets
from .model import ByteRange
from .remote import Piece, Refusal, connect

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0


@dataclass(frozen=True)
class Patience:
    timeout: float  # seconds without an answer, after which an attempt has failed
    retries: int
    deadline: float  # seconds for all attempts at a range


class Fetcher:
    """Its errors have no cause attached: those of libraries quote URLs whole."""

    def __init__(self, urls: Sequence[str], settings: dict[str, Any], patience: Patience) -> None:
        self.names = [public_name(url) for url in urls]
        self._url, self._settings, self._patience = urls[0], settings, patience
        try:
            self._remotes = [connect(url, settings, patience.timeout) for url in urls]
        except Exception as error:  # fsspec's ImportError names the package to install
            remedy = "" if isinstance(error, ImportError) else " Check the URL and its options."
            raise SettingError(
                f"--expert-store {self.names[0]} cannot be opened: {self._cause(error)}.{remedy}"
            ) from None
        self._loop = get_loop()
        self._tasks: set[asyncio.Task[Piece]] = set()  # these two belong to that loop
        self._is_closed = False

    def fetch(self, ranges: Sequence[ByteRange]) -> list[Piece]:
        """All at once."""
        try:
            return self._run(self._fetch_all(ranges))
        except CancelledError:
            raise ExpertStoreError("The expert store is closed.") from None

    def close(self) -> None:
        """Ends the fetches that are under way."""
        self._run(self._close())

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _close(self) -> None:
        self._is_closed = True
        await _cancel(list(self._tasks))
        for remote in self._remotes:
            await remote.close()

    async def _fetch_all(self, ranges: Sequence[ByteRange]) -> list[Piece]:
        if self._is_closed:
            raise asyncio.CancelledError
        tasks = [asyncio.create_task(self._persist(span)) for span in ranges]
        self._tasks.update(tasks)
        try:
            return await asyncio.gather(*tasks)
        finally:
            await _cancel(tasks)
            self._tasks.difference_update(tasks)

    async def _persist(self, span: ByteRange) -> Piece:
        name, patience, loop = self.names[span.part], self._patience, self._loop
        end, attempts = loop.time() + patience.deadline, 0
        while True:
            attempts += 1
            try:
                async with asyncio.timeout_at(end):
                    return await self._remotes[span.part].fetch(span.offset, span.nbytes)
            except Refusal as refusal:
                raise ExpertStoreError(f"The expert store {name} {refusal}") from None
            except Exception as error:  # each back end has errors of its own
                cause = self._cause(error)
            pause = min(_FIRST_PAUSE * 2 ** (attempts - 1), _LONGEST_PAUSE) * random.uniform(0.5, 1)
            if attempts > patience.retries or loop.time() + pause >= end:
                raise ExpertStoreError(
                    f"The expert store {name} failed after {attempts} "
                    f"attempt{'s' * (attempts > 1)}: {cause}. Check its server and the network."
                )
            await asyncio.sleep(pause)

    def _cause(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return "it timed out"
        text = str(error) or type(error).__name__
        return without_secrets(text, self._url, self._settings).rstrip(".")


async def _cancel(tasks: list[asyncio.Task[Piece]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
