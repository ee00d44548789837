"""Opens the memory and disk tiers of the prefix cache, and decides what on disk may be reused."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
import logging
import math
import secrets
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

from .core.errors import LayershiftError
from .core.layout import Footprint
from .core.settings import Settings
from .files.atomic import drafting
from .files.fingerprint import content_hash, is_sampled
from .models.format_1 import is_unchanged_since_format_1
from .models.model import Model
from .scheduler.pipeline import Pipeline
from .scheduler.shelves import Shelves
from .scheduler.transfers import Transfers, is_required, section_names
from .shards.worker import in_thread
from .stores.snapshots.disk import DiskStore, Origin
from .stores.snapshots.memory import MemoryStore

log = logging.getLogger("layershift")

_MOST_MEMORY_BYTES, _DISK_BYTES = 8 << 30, 10 << 30
_HASH_SECONDS = 2  # that a start waits for the model's hash, before it serves without the disk
_SECRET_BYTES = 32


class TierBudgets(NamedTuple):
    memory_bytes: int
    disk_bytes: int

    @classmethod
    def of(cls, settings: Settings, spare_bytes: int) -> TierBudgets:
        """`spare_bytes` is the host memory that stays free once the model has loaded."""
        memory, disk = settings.snapshot_ram, settings.snapshot_disk
        return cls(
            min(_MOST_MEMORY_BYTES, max(0, spare_bytes) // 4) if memory is None else int(memory),
            _DISK_BYTES if disk is None else int(disk),
        )


class Scopes:
    """Turns a request's `cache_salt` into the scope that its snapshots carry.

    A salt may follow from an API key. The scope is therefore keyed with a secret that lies outside
    the snapshots' folder, so that those files do not let anyone test guesses at a key.
    """

    def __init__(self, settings: Settings) -> None:
        """Blocks. Where the secret cannot be kept, scopes last until the process ends."""
        self._secret = secrets.token_bytes(_SECRET_BYTES)
        if settings.snapshot_disk == 0:
            return
        path = settings.snapshot_path.with_name("scope-secret.1")
        with suppress(OSError):
            if not path.exists() or path.stat().st_size != _SECRET_BYTES:
                path.parent.mkdir(parents=True, exist_ok=True)
                with drafting(path, mode=0o600) as draft:
                    draft.write_bytes(self._secret)
            self._secret = path.read_bytes()

    def of(self, salt: str) -> str:
        """No salt means the local caller, whose scope is empty."""
        return (
            salt and hmac.digest(self._secret, salt.encode(errors="surrogatepass"), "sha256").hex()
        )


def start_hashing(model: Model, cleanup: AsyncExitStack) -> asyncio.Future[str | None]:
    """Hash the model's files in a thread, which ends when they are closed. None means failure."""

    async def hash_files() -> str | None:
        try:
            weights = await in_thread(lambda: content_hash(model.file))
            if draft := model.dflash:  # so that it too survives a `touch`
                await in_thread(lambda: content_hash(draft))
        except LayershiftError as error:
            log.warning("The model cannot be hashed, so no snapshot on disk is used: %s", error)
            return None
        return weights

    hashing = asyncio.ensure_future(hash_files())
    cleanup.callback(hashing.cancel)
    return hashing


async def open_tiers(
    model: Model,
    hashing: asyncio.Future[str | None],
    pipeline: Pipeline,
    footprint: Footprint,
    budgets: TierBudgets,
    settings: Settings,
    cleanup: AsyncExitStack,
) -> Transfers:
    disk, cache_type = None, pipeline.scheduler.capacity.cache_type
    if budgets.disk_bytes:
        binding = await in_thread(lambda: _binding(model, footprint, cache_type))
        disk = DiskStore(settings.snapshot_path, budgets.disk_bytes, binding)
    kinds = sorted({"reference" if s.kernels == "reference" else "tuned" for s in pipeline.shards})

    async def identify() -> None:
        if disk and (weights := await hashing):
            disk.origin = await in_thread(lambda: _origin(model, weights, kinds))

    ready = asyncio.ensure_future(identify())
    cleanup.callback(ready.cancel)
    shelves = Shelves(pipeline.scheduler.ledger, MemoryStore(budgets.memory_bytes), disk, ready)
    await asyncio.wait([hashing], timeout=_HASH_SECONDS)
    if hashing.done():
        await ready
    await shelves.refresh()
    transfers = Transfers(pipeline, footprint, shelves, settings.resize_timeout)
    cleanup.push_async_callback(transfers.close)
    if any(budgets):
        pipeline.scheduler.cache.lower = transfers
    return transfers


def _binding(model: Model, footprint: Footprint, cache_type: str) -> str:
    """Stored snapshots are found by this, so it may never change. Blocks."""
    states = sorted(
        f"{name} {state.unit_bytes(cache_type)} {state.pool.stride} {state.pool.window}"
        for name, (_, state) in zip(section_names(footprint), footprint.states, strict=True)
        if is_required(name)
    )
    return _digest(model.fingerprint, cache_type, *states)


def _origin(model: Model, weights: str, kernels: list[str]) -> Origin:
    """A format 1 file is taken to come from tuned kernels, which were the default. Blocks."""
    if kernels != ["tuned"] or not is_unchanged_since_format_1(model):
        since = math.inf
    elif is_sampled(model.file):
        since = max(part.changed_at for part in model.file.parts)
    else:  # its binding covers every byte
        since = -math.inf
    return Origin(_digest(weights, model.arithmetic(), *kernels), since)


def _digest(*lines: str) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()
