"""Fetches byte ranges of remote files, with retries. The I/O runs on fsspec's event loop."""

from __future__ import annotations

import asyncio
import os
import random
import re
from collections.abc import Coroutine, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar
from urllib.parse import quote

import aiohttp
import fsspec
from fsspec.asyn import get_loop
from fsspec.implementations.http import HTTPFileSystem

from ...core.concurrency import ThreadPool
from ...core.errors import ExpertStoreError, SettingError
from .base import ByteRange
from .registry import public_name, without_secrets

_CHECK_ACCESS = "Check the URL and its credentials."
T = TypeVar("T")

_MIN_BACKOFF, _MAX_BACKOFF = 0.25, 8.0  # seconds
_THREADS = ThreadPool("expert-fetch", 1024)  # a call that hangs must not hold up the next


class FetchedRange(NamedTuple):
    data: bytes
    file_size: int | None  # if the server tells


@dataclass(frozen=True)
class RetryPolicy:
    timeout: float  # seconds without an answer, after which an attempt has failed
    retries: int
    deadline: float  # seconds for all attempts at a range


class Fetcher:
    """Fetches ranges of a model's remote parts for callers in threads. It owns the connections.

    Its errors have no cause attached, since libraries' errors quote URLs with their credentials.
    """

    def __init__(self, urls: Sequence[str], settings: dict[str, Any], policy: RetryPolicy) -> None:
        self.names = [public_name(url) for url in urls]
        self._url, self._settings, self._patience = urls[0], settings, policy
        try:
            self._remotes = [_connect(url, settings, policy.timeout) for url in urls]
        except Exception as error:  # fsspec's ImportError names the package to install
            remedy = "" if isinstance(error, ImportError) else " Check the URL and its options."
            raise SettingError(
                f"--expert-store {self.names[0]} cannot be opened: {self._cause(error)}.{remedy}"
            ) from None
        self._loop = get_loop()
        self._tasks: set[asyncio.Task[FetchedRange]] = set()  # these two belong to that loop
        self._is_closed = False

    def fetch(self, ranges: Sequence[ByteRange]) -> list[FetchedRange]:
        """Fetch the ranges concurrently, and block until all have arrived."""
        try:
            return self._run(self._fetch_all(ranges))
        except CancelledError:
            raise ExpertStoreError("The expert store is closed.") from None

    def close(self) -> None:
        """Cancel the fetches that are under way, and close the connections."""
        self._run(self._close())

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _close(self) -> None:
        self._is_closed = True
        await _cancel(list(self._tasks))
        for remote in self._remotes:
            await remote.close()

    async def _fetch_all(self, ranges: Sequence[ByteRange]) -> list[FetchedRange]:
        if self._is_closed:
            raise asyncio.CancelledError
        tasks = [asyncio.create_task(self._fetch_with_retries(wanted)) for wanted in ranges]
        self._tasks.update(tasks)
        try:
            return await asyncio.gather(*tasks)
        finally:
            await _cancel(tasks)
            self._tasks.difference_update(tasks)

    async def _fetch_with_retries(self, wanted: ByteRange) -> FetchedRange:
        name, policy, loop = self.names[wanted.part], self._patience, self._loop
        end, attempts = loop.time() + policy.deadline, 0
        while True:
            attempts += 1
            try:
                async with asyncio.timeout_at(end):
                    return await self._remotes[wanted.part].fetch(wanted.offset, wanted.nbytes)
            except _PermanentFailure as failure:
                raise ExpertStoreError(f"The expert store {name} {failure}") from None
            except Exception as error:  # each file system has errors of its own
                cause = self._cause(error)
            pause = min(_MIN_BACKOFF * 2 ** (attempts - 1), _MAX_BACKOFF) * random.uniform(0.5, 1)
            if attempts > policy.retries or loop.time() + pause >= end:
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


class _PermanentFailure(Exception):
    """A failure that no retry can fix. Its message follows the file's name, and has the remedy."""


class _RemoteFile(Protocol):
    async def fetch(self, offset: int, nbytes: int) -> FetchedRange:
        """Make one attempt at a range. The result is short only where the file ends."""

    async def close(self) -> None: ...


def _connect(url: str, settings: dict[str, Any], timeout: float) -> _RemoteFile:
    is_http = url.lower().startswith(("http://", "https://"))
    return (_HttpFile if is_http else _ObjectFile)(url, settings, timeout)


class _HttpFile:
    """A file on an HTTP server. Only fsspec's session is used, because fsspec's own reads hide the
    headers, and accept a whole file in place of a range."""

    def __init__(self, url: str, settings: dict[str, Any], timeout: float) -> None:
        # A signature covers the URL as it is spelled, so nothing in it is quoted anew.
        client = {"requote_redirect_url": False, **settings.get("client_kwargs", {})}
        own = {"client_kwargs": client, "encoded": True, "asynchronous": True}
        self._system = HTTPFileSystem(**settings | own, skip_instance_cache=True)
        self._url = self._system.encode_url(quote(url, safe="%/:?#[]@!$&'()*+,;="))
        self._timeout = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
        self._session: aiohttp.ClientSession | None = None

    async def fetch(self, offset: int, nbytes: int) -> FetchedRange:
        session = self._session = await self._system.set_session()
        wanted = {"Range": f"bytes={offset}-{offset + nbytes - 1}", "Accept-Encoding": "identity"}
        headers = self._system.kwargs.get("headers", {}) | wanted
        request = self._system.kwargs | {"headers": headers, "timeout": self._timeout}
        try:
            async with session.get(self._url, **request) as response:
                return await _receive(response, offset, nbytes)
        except (aiohttp.InvalidURL, aiohttp.TooManyRedirects):
            raise _PermanentFailure("leads to no file. Check the URL.") from None
        except aiohttp.ClientSSLError:
            raise _PermanentFailure("fails the TLS handshake. Check its certificate.") from None
        except aiohttp.ClientConnectorError as error:
            number = error.errno or 0
            raise OSError(os.strerror(number) if number > 0 else error.strerror) from None
        except (aiohttp.ClientPayloadError, aiohttp.ServerDisconnectedError, EOFError):
            raise OSError("the connection was dropped") from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()


async def _receive(response: aiohttp.ClientResponse, offset: int, nbytes: int) -> FetchedRange:
    """Read the body, but only once the headers show that it is the requested range."""
    status, headers = response.status, response.headers
    if status >= 500 or status in (408, 429):
        raise OSError(f"HTTP {status}")
    if status == 200:
        raise _PermanentFailure("ignores range requests. Use a server that supports them.")
    if status not in (206, 416):
        raise _PermanentFailure(f"answers HTTP {status}. {_CHECK_ACCESS}")
    found = re.fullmatch(r"bytes (?:(\d+)-(\d+)|\*)/(?:(\d+)|\*)", headers.get("Content-Range", ""))
    size = int(found[3]) if found and found[3] else None
    if status == 416:
        return FetchedRange(b"", size)
    end = min(offset + nbytes, size or offset + nbytes)
    if not found or (found[1], found[2]) != (str(offset), str(end - 1)):
        raise _PermanentFailure("sends other ranges than those asked for. Use another server.")
    data = await response.content.readexactly(end - offset)
    if await response.content.read(1):
        raise _PermanentFailure("sends more than the range asked for. Use another server.")
    return FetchedRange(data, size)


class _ObjectFile:
    """A file in any other fsspec file system, such as an object store."""

    def __init__(self, url: str, settings: dict[str, Any], timeout: float) -> None:
        self._system, self._path = fsspec.url_to_fs(url, **settings)
        self._timeout = timeout

    async def fetch(self, offset: int, nbytes: int) -> FetchedRange:
        try:
            async with asyncio.timeout(self._timeout):
                fetching = _THREADS.submit(self._fetch, offset, nbytes)
                return await asyncio.wrap_future(fetching)
        except (FileNotFoundError, IsADirectoryError):
            raise _PermanentFailure("is no file. Check the URL.") from None
        except PermissionError:
            raise _PermanentFailure(f"may not be read. {_CHECK_ACCESS}") from None

    async def close(self) -> None:
        """fsspec shares file systems, and closes them itself."""

    def _fetch(self, offset: int, nbytes: int) -> FetchedRange:
        data = self._system.cat_file(self._path, start=offset, end=offset + nbytes)
        self._system.invalidate_cache(self._path)
        size = self._system.info(self._path).get("size")
        if len(data) > nbytes:
            raise _PermanentFailure("ignores range requests. Use a server that supports them.")
        if len(data) < nbytes and offset + nbytes <= (size or 0):
            raise OSError("the answer was cut short")
        return FetchedRange(data, size)


async def _cancel(tasks: list[asyncio.Task[FetchedRange]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
