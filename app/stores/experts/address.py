"""A store's URL: what may be shown of it, and where the other parts of a split model are."""

from __future__ import annotations

import re
from collections.abc import Iterator
from urllib.parse import unquote

from ...files.split import part_names

_URL = re.compile(r"(?P<scheme>.*?://)(?:(?P<user>[^/?#]*)@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)")
_HOST = re.compile(r"(\[[^]]*]|[^:]*)(:[0-9]*)?")
_SHORTEST_SECRET = 4


def is_url(name: str) -> bool:
    return "://" in name


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def public_name(name: str) -> str:
    """A store's name for messages and the status: a URL loses its login and its query."""
    if not (url := _URL.match(name)):
        return name.partition("?")[0]
    if not _HOST.fullmatch(url["host"]):  # a password with a slash in it, perhaps
        return url["scheme"] + "..."
    path, chained, rest = url["path"].partition("::")  # fsspec's way to stack file systems
    return url["scheme"] + url["host"] + path + chained + public_name(rest)


def without_secrets(text: str, url: str, settings: object) -> str:
    """Someone else's message, on one line, with nothing of the URL's login, query or settings."""
    text = re.sub(r"\w+://\S+", lambda found: public_name(found[0]), " ".join(text.split()))
    shown = public_name(url)
    words = [*re.split(r"[/:@?#&=]", url), *_strings(settings)]
    for word in sorted({*words, *map(unquote, words)}, key=len, reverse=True):
        if len(word) >= _SHORTEST_SECRET and word not in unquote(shown) and word not in shown:
            text = text.replace(word, "...")
    return text[:300]


def part_urls(url: str) -> list[str]:
    path, mark, query = url.partition("?")
    folder, slash, name = path.rpartition("/")
    return [folder + slash + part + mark + query for part in part_names(name)]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from value.split()
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
