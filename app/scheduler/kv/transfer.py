"""Save and load jobs: copying KV between the devices' pages and a snapshot's sections."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np

from ...core.config import show_size
from ...core.errors import LayershiftError, ShardLostError, SnapshotError
from ...core.kv_spec import KVPool, PagesByPool
from ...core.layout import is_required, section_names
from ...core.protocols import Snapshot
from ...core.sequence import Sequence
from ..executor import PIECE_BYTES, Executor
from .block_manager import BlockManager, Prefix, ResumePoint
from .offload import IO_THREADS, Sections, TieredStore
from .prefix_cache import PrefixMatch, SaveJob

log = logging.getLogger("layershift")

_LARGE_SNAPSHOT = 64 << 20  # bytes, above which a copy may take only a share of the free RAM
_OF_FREE_RAM = 0.75


class _PageRun(NamedTuple):
    """Consecutive pages of a block table, and their place in the sections of the pool's states."""

    pool: KVPool
    checkpoint: int
    first: int
    pages: list[int]


@dataclass(frozen=True)
class LoadJob:
    """Fill a sequence's pages from a snapshot, except those that it shares on the devices."""

    sequence: Sequence
    snapshot: Snapshot
    point: ResumePoint
    runs: list[_PageRun]

    @classmethod
    def of(cls, sequence: Sequence, match: PrefixMatch, blocks: BlockManager) -> LoadJob:
        assert match.snapshot
        point, runs = match.point, []
        for pool, table in blocks.tables(sequence).items():
            behind = pool.first_page(point.position)
            shared = pool.page_at(match.on_device) if pool.keeps_all else 0
            runs.append(_PageRun(pool, point.checkpoint, shared, table[behind + shared :]))
        return cls(sequence, match.snapshot, point, runs)

    @property
    def pages(self) -> PagesByPool:
        return {run.pool: run.pages for run in self.runs}


class KVTransfer:
    """Copies KV between the shards and the tiered store, in pieces, while batches go on.

    A snapshot has a section for each state of each layer, so it does not depend on the layout.
    """

    def __init__(
        self, executor: Executor, store: TieredStore, timeout: float, free_ram: Callable[[], int]
    ) -> None:
        """`timeout` is the seconds for which a shard may be silent. `free_ram` may block."""
        self.store, self._executor, self._timeout = store, executor, timeout
        self._free_ram = free_ram
        self._specs = [state for _, state in executor.footprint.states]
        self._names = section_names(executor.footprint)
        self._unit_bytes = [state.unit_bytes(executor.capacity.cache_type) for state in self._specs]
        saved = [i for i, name in enumerate(self._names) if not name.startswith("log.")]
        self._states = {
            pool: [i for i in saved if self._specs[i].pool == pool]
            for pool in executor.capacity.all_pools
        }

    def page_bytes(self, pool: KVPool) -> int:
        """The size of one page, summed over all layers."""
        return sum(self._unit_bytes[state] for state in self._states[pool])

    def describe(self, prefix: Prefix, name: str | None = None) -> Snapshot:
        """The snapshot that a prefix becomes. With a name, it is a pin."""
        sections = {
            self._section(state, at): len(pages) * self._unit_bytes[state]
            for at, held in [(0, prefix.pages), *prefix.checkpoints.items()]
            for pool, pages in held.items()
            for state in self._states[pool]
        }
        key, checkpoints = secrets.token_hex(8), tuple(sorted(prefix.checkpoints))
        essential = prefix.token_count if name else prefix.essential
        scope, tokens = prefix.cache_key
        return Snapshot(
            key, bytes(tokens), checkpoints, essential, sections, prefix.created, name, scope
        )

    async def read(
        self, job: SaveJob, snapshot: Snapshot, free: Callable[[PagesByPool], None]
    ) -> Sections:
        """Run a save job. Every page goes to `free`, even on failure.

        Pages are freed as they are read, so a sequence that needs one waits for only one piece.
        """
        runs = list(self._runs(job.prefix))
        try:
            if job.is_invalid:
                raise SnapshotError("a step failed")
            await self._require_ram(snapshot.nbytes)
            buffers = {name: np.empty(size, np.uint8) for name, size in snapshot.sections.items()}
            while runs:
                await self._read_run(runs[0], buffers)
                done = runs.pop(0)
                free({done.pool: done.pages})
            return {name: buffer.data for name, buffer in buffers.items()}
        except Exception as error:
            cause = str(error).rstrip(".") or repr(error)
            raise SnapshotError(f"A snapshot could not be taken: {cause}.") from error
        finally:
            for run in runs:
                free({run.pool: run.pages})

    async def write(self, job: LoadJob) -> bool:
        """Run a load job. Returns False, and sets the snapshot aside, if it cannot be restored."""
        try:
            for run in job.runs:
                await self._write_run(run, job.snapshot)
        except ShardLostError:  # the snapshot is not at fault
            raise
        except Exception as error:
            cause = error if isinstance(error, LayershiftError) else repr(error)
            log.warning("A snapshot is skipped, and its tokens are computed again: %s", cause)
            self.store.reject(job.snapshot)
            return False
        return True

    async def _require_ram(self, nbytes: int) -> None:
        """A snapshot is whole in host memory on its way to any tier, and may be as large as the
        pool. The system would grant that memory, and kill the process once it was written."""
        if nbytes <= _LARGE_SNAPSHOT:
            return
        if nbytes > _OF_FREE_RAM * (free := await IO_THREADS.run(self._free_ram)):
            raise SnapshotError(f"it has {show_size(nbytes)}, and {show_size(free)} of RAM is free")

    def _runs(self, prefix: Prefix) -> Iterator[_PageRun]:
        """The pools take turns. The newest pages go first, since they are least likely shared."""
        by_pool: dict[KVPool, list[_PageRun]] = {pool: [] for pool in self._states}
        for at, held in [(0, prefix.pages), *sorted(prefix.checkpoints.items())]:
            for pool, pages in held.items():
                count = max(1, PIECE_BYTES // self.page_bytes(pool))
                starts = range(0, len(pages), count)
                by_pool[pool] += (_PageRun(pool, at, i, list(pages[i : i + count])) for i in starts)
        return filter(None, chain(*zip_longest(*map(reversed, by_pool.values()))))

    async def _read_run(self, run: _PageRun, buffers: dict[str, Any]) -> None:
        def fill(parts: list[tuple[int, memoryview]]) -> None:
            for state, part in parts:
                start = run.first * self._unit_bytes[state]
                section = buffers[self._section(state, run.checkpoint)]
                section[start : start + part.nbytes] = np.frombuffer(part, np.uint8)

        for piece in self._executor.pieces(self._states[run.pool], {run.pool: run.pages}):
            data = await self._executor.read_kv(piece, self._timeout)
            await IO_THREADS.run(fill, [(s, d) for (s, _), d in zip(piece, data, strict=True)])

    async def _write_run(self, run: _PageRun, snapshot: Snapshot) -> None:
        names = {state: self._section(state, run.checkpoint) for state in self._states[run.pool]}
        states = [s for s, name in names.items() if is_required(name) or name in snapshot.sections]
        done = dict.fromkeys(states, run.first)
        for piece in self._executor.pieces(states, {run.pool: run.pages}):
            wanted = []
            for state, pages in piece:
                size, first = self._unit_bytes[state], done[state]
                done[state] += len(pages)
                wanted.append((names[state], first * size, done[state] * size))
            data = await self.store.read(snapshot, wanted)
            await self._executor.write_kv(piece, data, self._timeout)
        # A draft whose KV the snapshot lacks must not attend to what other sequences left there.
        absent = [state for state in names if state not in done]
        for piece in self._executor.pieces(absent, {run.pool: run.pages}):
            zeros = [
                np.zeros(len(pages) * self._unit_bytes[s], np.uint8).data for s, pages in piece
            ]
            await self._executor.write_kv(piece, zeros, self._timeout)

    def _section(self, state: int, checkpoint: int) -> str:
        name = self._names[state]
        return name if self._specs[state].pool.keeps_all else f"{name}@{checkpoint}"
