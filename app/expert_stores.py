"""The public interface for expert stores and their plug-ins. docs/moe-offload.md describes it."""

from .core.errors import ExpertStoreError
from .core.protocols import ExpertKey, ExpertStore, StoreStatistics
from .stores.experts.base import ExpertModel, ReadingStore
from .stores.experts.conformance import check_store
from .stores.experts.registry import lookup, names, open_store, register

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
