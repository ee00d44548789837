"""Expert stores by name, and what a package needs to add one. docs/experts.md shows how."""

from __future__ import annotations

import os
from collections.abc import Mapping

from .core.errors import ExpertStoreError, ModelError, SettingError
from .core.experts import ExpertKey, ExpertStore, StoreStatistics
from .files.gguf_file import GGUFFile
from .models.model import record_model
from .stores.experts.conformance import run_checks
from .stores.experts.disk import DiskStore
from .stores.experts.model import ExpertModel
from .stores.experts.reading import ReadingStore
from .stores.experts.registry import Registry

__all__ = [
    "ExpertKey",
    "ExpertModel",
    "ExpertStore",
    "ExpertStoreError",
    "ReadingStore",
    "StoreStatistics",
    "check_store",
    "lookup",
    "names",
    "open_store",
    "register",
]

_registry = Registry()
register, lookup, names = _registry.register, _registry.lookup, _registry.names
open_store = _registry.open


def check_store(
    name: str,
    model: str | os.PathLike[str],
    options: Mapping[str, str] | None = None,
    timeout: float = 120,
) -> dict[str, str | None]:
    """Try a store on a GGUF. Gives each rule of the protocol, with how it was broken or None.

    `timeout` is in seconds, for each rule.
    """
    lookup(name)
    with GGUFFile.open(model) as file:
        experts = _all_experts(file)
        return dict(run_checks(lambda: open_store(name, experts, options), experts, timeout))


def _all_experts(file: GGUFFile) -> ExpertModel:
    model = record_model(file)
    if not model.graph.stacks:
        raise ModelError(f"{file.path} has no experts. Pass a mixture-of-experts model.")
    return ExpertModel(file, model.expert_tensors(model.graph.stacks))


def _host(model: ExpertModel, options: Mapping[str, str]) -> ExpertStore:
    from .shards.experts.host import HostStore  # only this store needs the kernels

    return HostStore(model, options)


def _auto(model: ExpertModel, options: Mapping[str, str]) -> ExpertStore:
    raise SettingError("auto is the engine's choice among the stores. Name one of them.")


register("auto", _auto)
register("resident", _host)
register("host", _host)
register("disk", DiskStore)
