"""One attempt at a range of a file that is elsewhere. All of it runs on fsspec's event loop."""

from __future__ import annotations

import asyncio
import os
import re
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote

import aiohttp
import fsspec
from fsspec.implementations.http import HTTPFileSystem

from .address import is_http
from .daemon import in_daemon

_CHECK_ACCESS = "Check the URL and its credentials."


class Piece(NamedTuple):
    data: bytes
    file_size: int | None  # if the server tells


class Refusal(Exception):
    """Asking again would not help. The message follows the file's name, and has the remedy."""


class Remote(Protocol):
    async def fetch(self, offset: int, nbytes: int) -> Piece:
        """It is short only where the file ends."""

    async def close(self) -> None: ...


def connect(url: str, settings: dict[str, Any], timeout: float) -> Remote:
    return (_Http if is_http(url) else _Object)(url, settings, timeout)


class _Http:
    """Uses fsspec's session only: its own reads hide the headers, and accept a whole file."""

    def __init__(self, url: str, settings: dict[str, Any], timeout: float) -> None:
        # A signature covers the URL as it is spelled, so nothing in it is quoted anew.
        client = {"requote_redirect_url": False, **settings.get("client_kwargs", {})}
        own = {"client_kwargs": client, "encoded": True, "asynchronous": True}
        self._system = HTTPFileSystem(**settings | own, skip_instance_cache=True)
        self._url = self._system.encode_url(quote(url, safe="%/:?#[]@!$&'()*+,;="))
        self._timeout = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
        self._session: aiohttp.ClientSession | None = None

    async def fetch(self, offset: int, nbytes: int) -> Piece:
        session = self._session = await self._system.set_session()
        wanted = {"Range": f"bytes={offset}-{offset + nbytes - 1}", "Accept-Encoding": "identity"}
        headers = self._system.kwargs.get("headers", {}) | wanted
        request = self._system.kwargs | {"headers": headers, "timeout": self._timeout}
        try:
            async with session.get(self._url, **request) as response:
                return await _receive(response, offset, nbytes)
        except (aiohttp.InvalidURL, aiohttp.TooManyRedirects):
            raise Refusal("leads to no file. Check the URL.") from None
        except aiohttp.ClientSSLError:
            raise Refusal("fails the TLS handshake. Check its certificate.") from None
        except aiohttp.ClientConnectorError as error:
            number = error.errno or 0
            raise OSError(os.strerror(number) if number > 0 else error.strerror) from None
        except (aiohttp.ClientPayloadError, aiohttp.ServerDisconnectedError, EOFError):
            raise OSError("the connection was dropped") from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()


async def _receive(response: aiohttp.ClientResponse, offset: int, nbytes: int) -> Piece:
    """The body is read only once the headers show that it is the range."""
    status, headers = response.status, response.headers
    if status >= 500 or status in (408, 429):
        raise OSError(f"HTTP {status}")
    if status == 200:
        raise Refusal("ignores range requests. Use a server that supports them.")
    if status not in (206, 416):
        raise Refusal(f"answers HTTP {status}. {_CHECK_ACCESS}")
    found = re.fullmatch(r"bytes (?:(\d+)-(\d+)|\*)/(?:(\d+)|\*)", headers.get("Content-Range", ""))
    size = int(found[3]) if found and found[3] else None
    if status == 416:
        return Piece(b"", size)
    end = min(offset + nbytes, size or offset + nbytes)
    if not found or (found[1], found[2]) != (str(offset), str(end - 1)):
        raise Refusal("sends other ranges than those asked for. Use another server.")
    data = await response.content.readexactly(end - offset)
    if await response.content.read(1):
        raise Refusal("sends more than the range asked for. Use another server.")
    return Piece(data, size)


class _Object:
    def __init__(self, url: str, settings: dict[str, Any], timeout: float) -> None:
        self._system, self._path = fsspec.url_to_fs(url, **settings)
        self._timeout = timeout

    async def fetch(self, offset: int, nbytes: int) -> Piece:
        try:
            async with asyncio.timeout(self._timeout):
                fetching = in_daemon(lambda: self._fetch(offset, nbytes), "expert-fetch")
                return await asyncio.wrap_future(fetching)
        except (FileNotFoundError, IsADirectoryError):
            raise Refusal("is no file. Check the URL.") from None
        except PermissionError:
            raise Refusal(f"may not be read. {_CHECK_ACCESS}") from None

    async def close(self) -> None:
        """fsspec shares file systems, and closes them itself."""

    def _fetch(self, offset: int, nbytes: int) -> Piece:
        data = self._system.cat_file(self._path, start=offset, end=offset + nbytes)
        self._system.invalidate_cache(self._path)
        size = self._system.info(self._path).get("size")
        if len(data) > nbytes:
            raise Refusal("ignores range requests. Use a server that supports them.")
        if len(data) < nbytes and offset + nbytes <= (size or 0):
            raise OSError("the answer was cut short")
        return Piece(data, size)
