"""Snapshots on their way between the devices and the shelves, while steps go on."""

from __future__ import annotations

import asyncio
import heapq
import logging
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import LayershiftError, ShardLostError, SnapshotError
from ..core.layout import Footprint
from ..core.sequence import Sequence
from ..core.snapshot import Snapshot, SnapshotStore
from ..core.state import Held, Pool, Rows
from ..core.tasks import Tasks
from .cache import Offer
from .copier import PIECE_BYTES, Copier, pieces
from .pipeline import Pipeline
from .prefixes import Prefix, Tokens
from .shelves import Sections, Shelves, in_io_thread

log = logging.getLogger("layershift")

_CLOSING_SECONDS, _CLOSING_COUNT = 30, 64


class _Run(NamedTuple):
    """Consecutive pages, and where they lie in the sections of their pool's states."""

    pool: Pool
    checkpoint: int
    first: int
    pages: list[int]


def section_names(footprint: Footprint) -> list[str]:
    """A state is known by its layer and its place there, whichever shard has it."""
    seen: Counter[str] = Counter()
    names = []
    for users, state in footprint.states:
        if isinstance(state, Rows):
            owner = state.owner or f"layer.{min(users)}"
        else:
            owner = "log" if state.is_log else f"layer.{min(users)}"
        names.append(f"{owner}.{seen[owner]}")
        seen[owner] += 1
    return names


def is_required(section: str) -> bool:
    """A draft's state is optional: without it, guesses are only worse."""
    return section.startswith("layer.")


def _file_bytes(snapshot: Snapshot) -> int:
    """With more than enough for a header and checksums."""
    return snapshot.nbytes + snapshot.nbytes // 4096 + 1024 + 64 * len(snapshot.sections)


class Transfers:
    def __init__(
        self, pipeline: Pipeline, footprint: Footprint, shelves: Shelves, timeout: float
    ) -> None:
        self.shelves = shelves
        self._pipeline, self._footprint = pipeline, footprint
        self._copier = Copier(pipeline, footprint, timeout)
        self._ledger = pipeline.scheduler.ledger
        self._cache_type = pipeline.scheduler.capacity.cache_type
        self._names = section_names(footprint)
        self._unit_bytes = [state.unit_bytes(self._cache_type) for _, state in footprint.states]
        kept = [i for i, name in enumerate(self._names) if not name.startswith("log.")]
        self._states = {
            pool: [i for i in kept if footprint.states[i][1].pool == pool] for pool in self._ledger
        }
        self._leaving: set[Prefix] = set()  # they still hold pages
        self._arrivals: dict[Snapshot, asyncio.Task[None]] = {}
        self.tasks = Tasks()
        pipeline.on_failure = self._lose

    @property
    def is_freeing(self) -> bool:
        return bool(self._leaving)

    def page_bytes(self, pool: Pool) -> int:
        """Across all layers."""
        return sum(self._unit_bytes[state] for state in self._states[pool])

    def describe(self, prefix: Prefix, name: str | None = None) -> Snapshot:
        sections = {
            self._section(state, at): len(pages) * self._unit_bytes[state]
            for at, held in [(0, prefix.history), *prefix.checkpoints.items()]
            for pool, pages in held.items()
            for state in self._states[pool]
        }
        key, checkpoints = secrets.token_hex(8), tuple(sorted(prefix.checkpoints))
        essential = prefix.token_count if name else prefix.essential
        return Snapshot(
            key, prefix.tokens, checkpoints, essential, sections, prefix.created, name, prefix.scope
        )

    def near(self, tokens: Tokens, scope: str) -> Iterator[tuple[int, Snapshot]]:
        found = self.shelves.index.near(tokens, scope), self.shelves.pins.near(tokens, "")
        return heapq.merge(*found, key=lambda pair: -pair[0])

    def touch(self, snapshot: Snapshot) -> None:
        self.shelves.touch(snapshot)

    def spill(self, prefix: Prefix) -> None:
        async def spill() -> None:
            try:
                self.shelves.put(snapshot, await self._read(prefix, snapshot))
            except SnapshotError as error:
                log.warning("%s", error)
                self.shelves.forget(snapshot)
            finally:
                del self._arrivals[snapshot]

        self._leaving.add(prefix)
        self.shelves.expect(snapshot := self.describe(prefix))
        self._arrivals[snapshot] = self.tasks.spawn(spill())

    def save(
        self, prefix: Prefix, name: str | None = None, replaces: Snapshot | None = None
    ) -> asyncio.Task[Snapshot]:
        """As `spill`, but straight to the disk. See `Shelves.save`."""

        async def save() -> Snapshot:
            await self.shelves.save(snapshot, await self._read(prefix, snapshot), replaces)
            return snapshot

        self._leaving.add(prefix)
        snapshot = self.describe(prefix, name)
        return self.tasks.spawn(save())

    def restore(self, sequence: Sequence, offer: Offer) -> None:
        assert offer.snapshot
        snapshot, point, runs = offer.snapshot, offer.point, []
        for pool, table in sequence.tables.items():
            gone = pool.first_page(point.position)
            lent = pool.page_at(offer.shared) if pool.keeps_all else 0
            runs.append(_Run(pool, point.checkpoint, lent, table[gone + lent :]))
        # Its own hold, as the sequence may leave meanwhile.
        held = self._ledger.share({run.pool: run.pages for run in runs})
        self.tasks.spawn(self._restore(sequence, snapshot, point.position, runs, held))

    async def delete_automatic(self) -> int:
        """Remove every snapshot but the pins from every tier, and count them."""
        cache = self._pipeline.scheduler.cache
        count = len(cache.prefixes)
        cache.forget()
        if self._arrivals:
            await asyncio.wait(self._arrivals.values())
        return count + await self.shelves.delete_automatic()

    async def close(self) -> None:
        """Save the most recent conversations. No step is in flight any more."""
        try:
            if self.shelves.disk:
                await asyncio.gather(*self._arrivals.values())
                await self._save_recent(self.shelves.disk)
        finally:
            await self.tasks.close()

    async def _save_recent(self, disk: SnapshotStore) -> None:
        cache, deadline = self._pipeline.scheduler.cache, time.monotonic() + _CLOSING_SECONDS
        while covered := next(filter(cache.is_covered, list(cache.prefixes)[-256:]), None):
            cache.discard(covered)
        recent: list[Prefix | Snapshot] = [*self.shelves.memory.snapshots(), *cache.prefixes]
        if recent and not await self.shelves.wait_for_disk(_CLOSING_SECONDS):
            log.warning("No conversation is saved, since the model has not been hashed yet.")
            return
        pins = (each for each in self.shelves.kept_in(disk) if each.name)
        room, saved = disk.budget - sum(map(_file_bytes, pins)), []
        for source in recent[::-1][:_CLOSING_COUNT]:
            nbytes = _file_bytes(self.describe(source) if isinstance(source, Prefix) else source)
            if nbytes > room or time.monotonic() > deadline:  # it would push out newer ones
                continue
            room -= nbytes
            try:
                if isinstance(source, Snapshot):
                    await self.shelves.demote(source)
                    saved.append(source)
                else:
                    saved.append(await self.save(cache.take(source)))
            except SnapshotError as error:
                count = source.token_count
                log.warning("A conversation of %d tokens is not saved. %s", count, error)
        for snapshot in reversed(saved):  # the newest was written first, but is to be evicted last
            self.touch(snapshot)
        await self.shelves.refresh()

    async def _read(self, prefix: Prefix, snapshot: Snapshot) -> Sections:
        """Pages go back as they are read, so that whoever needs one waits for one piece."""
        runs = list(self._runs(prefix))
        try:
            buffers = {name: np.empty(size, np.uint8) for name, size in snapshot.sections.items()}
            await self._pipeline.settled(prefix.last_step)
            if prefix.is_lost:
                raise SnapshotError("a step failed")
            while runs:
                await self._read_run(runs[0], buffers)
                self._give_back(runs.pop(0))
                if runs:
                    self._pipeline.dispatch()
            return {name: buffer.data for name, buffer in buffers.items()}
        except Exception as error:
            cause = str(error).rstrip(".") or repr(error)
            raise SnapshotError(f"A snapshot could not be taken: {cause}.") from error
        finally:
            for run in runs:
                self._give_back(run)
            self._leaving.remove(prefix)
            self._pipeline.dispatch()

    async def _read_run(self, run: _Run, buffers: dict[str, Any]) -> None:
        def fill(parts: list[tuple[int, memoryview]]) -> None:
            for state, part in parts:
                start = run.first * self._unit_bytes[state]
                section = buffers[self._section(state, run.checkpoint)]
                section[start : start + part.nbytes] = np.frombuffer(part, np.uint8)

        states, held = self._states[run.pool], {run.pool: run.pages}
        for piece in pieces(self._footprint, self._cache_type, states, held):
            data = await self._copier.read(piece)
            await in_io_thread(fill, [(s, d) for (s, _), d in zip(piece, data, strict=True)])

    def _runs(self, prefix: Prefix) -> Iterator[_Run]:
        """Each pool in turn, and the newest pages first, as those are the least likely shared."""
        by_pool: dict[Pool, list[_Run]] = {pool: [] for pool in self._ledger}
        for at, held in [(0, prefix.history), *sorted(prefix.checkpoints.items())]:
            for pool, pages in held.items():
                count = max(1, PIECE_BYTES // self.page_bytes(pool))
                starts = range(0, len(pages), count)
                by_pool[pool] += (_Run(pool, at, i, list(pages[i : i + count])) for i in starts)
        return filter(None, chain(*zip_longest(*map(reversed, by_pool.values()))))

    async def _restore(
        self, sequence: Sequence, snapshot: Snapshot, position: int, runs: list[_Run], held: Held
    ) -> None:
        reached = None
        try:
            if arrival := self._arrivals.get(snapshot):
                await asyncio.wait([arrival])
            await self._pipeline.settled()  # steps in flight may still use these pages
            for run in runs:
                await self._write_run(run, snapshot)
            reached = position
        except ShardLostError:  # no fault of the snapshot's
            self._pipeline.is_interrupted = True
        except Exception as error:
            cause = error if isinstance(error, LayershiftError) else repr(error)
            log.warning("A snapshot is skipped, and its tokens are computed again: %s", cause)
            self.shelves.reject(snapshot)
        finally:
            self._ledger.give_back(held)
            self._pipeline.scheduler.admission.restored(sequence, reached)
            self._pipeline.dispatch()

    async def _write_run(self, run: _Run, snapshot: Snapshot) -> None:
        sections = {state: self._section(state, run.checkpoint) for state in self._states[run.pool]}
        states = [
            s for s, name in sections.items() if is_required(name) or name in snapshot.sections
        ]
        held = {run.pool: run.pages}
        done = dict.fromkeys(states, run.first)
        for piece in pieces(self._footprint, self._cache_type, states, held):
            wanted = []
            for state, pages in piece:
                size, first = self._unit_bytes[state], done[state]
                done[state] += len(pages)
                wanted.append(
                    (self._section(state, run.checkpoint), first * size, done[state] * size)
                )
            await self._copier.write(piece, await self.shelves.read(snapshot, wanted))

    def _section(self, state: int, checkpoint: int) -> str:
        keeps_all = self._footprint.states[state][1].pool.keeps_all
        return self._names[state] if keeps_all else f"{self._names[state]}@{checkpoint}"

    def _give_back(self, run: _Run) -> None:
        self._ledger[run.pool].give_back(run.pages)

    def _lose(self, since_step: int) -> None:
        for prefix in self._leaving:
            prefix.is_lost |= prefix.last_step >= since_step
