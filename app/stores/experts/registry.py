"""Expert stores by name: those registered here, and those of installed plug-ins."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import EntryPoint, entry_points

from ...core.errors import ExpertStoreError, LayershiftError, SettingError
from ...core.experts import ExpertStore
from .address import is_url, public_name
from .model import ExpertModel

Factory = Callable[[ExpertModel, Mapping[str, str]], ExpertStore]

GROUP = "layershift.expert_stores"
_METHODS = ("lease", "release", "prefetch", "statistics", "close")


class Registry:
    def __init__(self) -> None:
        self._factories: dict[str, Factory] = {}

    def register(self, name: str, factory: Factory) -> None:
        """Add a store, for this process. It goes before a plug-in of the same name."""
        if not re.fullmatch(r"[\w.-]+", name):
            raise SettingError(f"A store's name is letters, digits and _.- only; got {name!r:.60}.")
        if self._factories.setdefault(name.lower(), factory) is not factory:
            raise SettingError(f"There is an expert store {name!r} already. Choose another name.")

    def names(self) -> list[str]:
        """Of all stores. No plug-in is imported for it."""
        return sorted({*self._factories, *_plug_ins()})

    def lookup(self, name: str) -> Factory:
        """The factory for a name, in any letter case, or for a URL."""
        name = name.strip()
        if is_url(name):
            from .url import UrlStore  # fsspec is slow to import

            return partial(UrlStore, name)
        if name.lower() in self._factories:
            return self._factories[name.lower()]
        if plug_in := _plug_ins().get(name.lower()):
            return _load(plug_in)
        raise SettingError(
            f"There is no expert store {public_name(name)!r:.100}. "
            f"--expert-store takes a URL or one of: {', '.join(self.names())}."
        )

    def open(
        self, name: str, model: ExpertModel, options: Mapping[str, str] | None = None
    ) -> ExpertStore:
        """It may take long, so call it in a thread. The caller closes the store."""
        factory = self.lookup(name)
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
    return {point.name.lower(): point for point in entry_points(group=GROUP)}


def _load(plug_in: EntryPoint) -> Factory:
    try:
        factory: Factory = plug_in.load()
        if not callable(factory):
            raise TypeError("it cannot be called")
    except Exception as error:
        raise SettingError(
            f"The plug-in {plug_in.value} failed ({_one_line(error)}). Reinstall it."
        ) from error
    return factory


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
