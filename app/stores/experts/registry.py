"""Finds an expert store by name or URL, and hides a URL's credentials from messages."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from urllib.parse import unquote

from ...core.errors import ExpertStoreError, LayershiftError, SettingError
from ...core.protocols import ExpertStore
from .base import ExpertModel
from .local import DiskStore, HostStore

_Factory = Callable[[ExpertModel, Mapping[str, str]], ExpertStore]

_ENTRY_POINT_GROUP = "layershift.expert_stores"
_METHODS = ("lease", "release", "prefetch", "statistics", "close")
_URL = re.compile(r"(?P<scheme>.*?://)(?:(?P<user>[^/?#]*)@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)")
_HOST = re.compile(r"(\[[^]]*]|[^:]*)(:[0-9]*)?")
_MIN_SECRET_LENGTH = 4


def _auto(model: ExpertModel, options: Mapping[str, str]) -> ExpertStore:
    raise SettingError("auto is the engine's choice among the stores. Name one of them.")


_factories: dict[str, _Factory] = {
    "auto": _auto,
    "resident": HostStore,
    "host": HostStore,
    "disk": DiskStore,
}


def register(name: str, factory: _Factory) -> None:
    """Add a store for this process. It takes precedence over a plug-in of the same name."""
    if not re.fullmatch(r"[\w.-]+", name):
        raise SettingError(f"A store's name is letters, digits and _.- only; got {name!r:.60}.")
    if _factories.setdefault(name.lower(), factory) is not factory:
        raise SettingError(f"There is an expert store {name!r} already. Choose another name.")


def names() -> list[str]:
    """List the names of all stores, without importing any plug-in."""
    return sorted({*_factories, *_plug_ins()})


def lookup(name: str) -> _Factory:
    """Return the factory for a name, in any letter case, or for a URL."""
    name = name.strip()
    if "://" in name:
        from .url import UrlStore  # fsspec is slow to import

        return partial(UrlStore, name)
    if name.lower() in _factories:
        return _factories[name.lower()]
    if plug_in := _plug_ins().get(name.lower()):
        return _load(plug_in)
    raise SettingError(
        f"There is no expert store {public_name(name)!r:.100}. "
        f"--expert-store takes a URL or one of: {', '.join(names())}."
    )


def open_store(
    name: str, model: ExpertModel, options: Mapping[str, str] | None = None
) -> ExpertStore:
    """Open a store, which the caller must close. This may take long, so call it in a thread."""
    factory = lookup(name)
    try:
        store = factory(model, dict(options or {}))
        if missing := [m for m in _METHODS if not callable(getattr(store, m, None))]:
            raise TypeError(f"its {type(store).__name__} lacks {', '.join(missing)}")
    except (LayershiftError, MemoryError):
        raise
    except Exception as error:
        raise ExpertStoreError(
            f"The expert store {public_name(name)} did not open ({_one_line(error)}). "
            "Check its --expert-option values."
        ) from error
    return store


def _plug_ins() -> dict[str, EntryPoint]:
    return {point.name.lower(): point for point in entry_points(group=_ENTRY_POINT_GROUP)}


def _load(plug_in: EntryPoint) -> _Factory:
    try:
        factory: _Factory = plug_in.load()
        if not callable(factory):
            raise TypeError("it cannot be called")
    except Exception as error:
        raise SettingError(
            f"The plug-in {plug_in.value} failed ({_one_line(error)}). Reinstall it."
        ) from error
    return factory


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def public_name(name: str) -> str:
    """A store's name for messages and the status: a URL loses its login and its query."""
    if not (url := _URL.match(name)):
        return name.partition("?")[0]
    if not _HOST.fullmatch(url["host"]):  # a password with a slash in it, perhaps
        return url["scheme"] + "..."
    path, chained, rest = url["path"].partition("::")  # fsspec's way to stack file systems
    return url["scheme"] + url["host"] + path + chained + public_name(rest)


def without_secrets(text: str, url: str, settings: object) -> str:
    """Put a library's message on one line, without the URL's login, its query or the settings."""
    text = re.sub(r"\w+://\S+", lambda found: public_name(found[0]), " ".join(text.split()))
    shown = public_name(url)
    words = [*re.split(r"[/:@?#&=]", url), *_strings(settings)]
    for word in sorted({*words, *map(unquote, words)}, key=len, reverse=True):
        if len(word) >= _MIN_SECRET_LENGTH and word not in unquote(shown) and word not in shown:
            text = text.replace(word, "...")
    return text[:300]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from value.split()
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
