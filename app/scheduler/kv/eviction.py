"""Eviction: freeing pages by offloading or dropping cached prefixes, and then checkpoints."""

from __future__ import annotations

from collections.abc import Collection

from ...core.kv_spec import SLOTS, KVPool
from ...core.sequence import Sequence
from .block_manager import BlockManager, Prefix
from .prefix_cache import PrefixCache
from .transfer import SaveJob


class Evictor:
    """Frees pages that no running sequence needs. It owns the save jobs until they have ended."""

    def __init__(
        self,
        blocks: BlockManager,
        cache: PrefixCache,
        running: Collection[Sequence],
        offloads: bool,
    ) -> None:
        """Unless it `offloads`, an evicted prefix is discarded and not saved."""
        self._blocks, self._cache, self._running, self._offloads = blocks, cache, running, offloads
        self._saving: set[SaveJob] = set()
        self._unstarted: list[SaveJob] = []

    @property
    def is_saving(self) -> bool:
        """Whether pages are about to come free, so that nothing more should be evicted."""
        return bool(self._saving)

    def take_saves(self) -> list[SaveJob]:
        """The jobs that evictions have made since the last call, for the engine loop to start."""
        saves, self._unstarted = self._unstarted, []
        return saves

    def start_save(self, prefix: Prefix) -> SaveJob:
        """Make a job that takes over the references to a prefix's pages."""
        self._saving.add(job := SaveJob(prefix))
        return job

    def finish_save(self, job: SaveJob) -> None:
        self._saving.remove(job)

    def invalidate_saves(self, since_step: int) -> None:
        """Mark the jobs whose KV depends on a step that has failed."""
        for job in self._saving:
            job.is_invalid |= job.prefix.last_step >= since_step

    def make_room_for_slots(self, sequence: Sequence, count: int) -> bool:
        """Try to free slots for `count` copies of the sequence's recurrent state.

        Returns False if the sequence should wait, because a save job is about to free a slot.
        """
        blocks, slots = self._blocks, self._blocks.pools[SLOTS]
        spare = blocks.has_rollback(sequence)  # that slot is about to be freed
        while count and blocks.needed(sequence, SLOTS, 1) + count > slots.available + spare:
            if self._saving:
                return False
            if not self.evict(SLOTS, leave=1):  # a copy is not worth anyone's last checkpoint
                break
        return True

    def evict_ahead(self) -> None:
        """Start to evict before a running sequence has to wait for a page."""
        wanted = 2 * len(self._running)
        while not self._saving and any(
            pool is not SLOTS and allocator.available < min(wanted, allocator.count // 8)
            for pool, allocator in self._blocks.pools.items()
        ):
            if not self.evict_prefix():
                return

    def evict(self, pool: KVPool, leave: int = 0) -> bool:
        """Evict a prefix, or else a checkpoint of a sequence that has more than `leave`."""
        return self.evict_prefix() or (not pool.keeps_all and self._blocks.evict_checkpoint(leave))

    def evict_prefix(self) -> bool:
        """Offload or discard the least recently used prefix, if there is one."""
        if not (prefix := next(iter(self._cache.prefixes), None)):
            return False
        if self._offloads and not self._cache.is_covered(prefix, self._running):
            self._unstarted.append(self.start_save(self._cache.take(prefix)))
        else:
            self._cache.discard(prefix)
        return True
