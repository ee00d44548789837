"""Prefix caching: finding the longest computed prefix of a prompt in any tier, and evicting."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Generic, Protocol, TypeVar

import numpy as np

from ...core.kv_spec import SLOTS, KVPool
from ...core.protocols import Snapshot
from ...core.sequence import CacheKey, Sequence
from .block_manager import BlockManager, Prefix, ResumePoint

Tokens = bytes | bytearray  # little-endian uint32
Entry = TypeVar("Entry", Prefix, Snapshot)

_MAX_CANDIDATES = 64  # that one lookup considers
_QUICK_TOKENS = 64  # that are compared without NumPy
_MIN_RESTORE_GAIN = 16  # tokens that a snapshot must add to what is on the devices


class OffloadedPrefixes(Protocol):
    """What a lookup needs of the tiers in host memory and on disk."""

    def near(self, key: CacheKey) -> Iterator[tuple[int, Snapshot]]:
        """Like `PrefixIndex.near`, except that pins belong to every namespace."""

    def touch(self, snapshot: Snapshot) -> None:
        """Count a snapshot as recently used."""


@dataclass
class PrefixMatch:
    """The most that a sequence can reuse, and where it comes from."""

    point: ResumePoint = ResumePoint()  # noqa: RUF009
    prefix: Prefix | None = None  # on the devices
    snapshot: Snapshot | None = None  # if set, it is loaded, and `prefix` gives only full pages
    on_device: int = 0  # the tokens that come from `prefix`
    fork: int = 0  # the most tokens in common with any entry, whether or not it can resume there


class PrefixCache:
    """The device tier: KV that finished sequences left in the pools, until its pages are needed.

    It holds a reference to the pages of each of its prefixes. A lookup also considers running
    sequences and the `offloaded` tiers.
    """

    def __init__(self, blocks: BlockManager, offloaded: OffloadedPrefixes | None) -> None:
        self.prefixes: dict[Prefix, None] = {}  # the least recently used first
        self._blocks, self._offloaded = blocks, offloaded
        self._index: PrefixIndex[Prefix] = PrefixIndex()

    def lookup(self, sequence: Sequence, running: Iterable[Sequence]) -> PrefixMatch:
        """Find the latest position at which the sequence can resume."""
        pools, limit, match = self._blocks.pools, sequence.next_logits, PrefixMatch()
        longest, reusable = (
            None,
            CacheKey(sequence.cache_key.namespace, sequence.cache_key.tokens[: 4 * limit]),
        )
        for common, prefix in self._near(reusable, running):
            if common > match.fork:
                match.fork, longest = common, prefix
            point = resume_point(pools, prefix.checkpoints, common)
            if point.position > match.on_device:
                match.point, match.prefix, match.on_device = point, prefix, point.position
        resumable, in_common = match.on_device, match.fork
        for common, snapshot in self._offloaded.near(sequence.cache_key) if self._offloaded else ():
            if (common := min(common, limit)) <= match.point.position:
                break
            match.fork = max(match.fork, common)
            point = resume_point(pools, snapshot.checkpoints, common)
            enough = min(resumable + _MIN_RESTORE_GAIN, snapshot.essential - 1)
            if point.position > match.point.position and point.position >= enough:
                match.point, match.snapshot = point, snapshot
                match.prefix, match.on_device = longest, min(in_common, point.position)
        return match

    def touch(self, match: PrefixMatch) -> None:
        """Count a match as recently used, so that making room for its sequence spares it."""
        if match.prefix in self.prefixes:
            self.prefixes[match.prefix] = self.prefixes.pop(match.prefix)
        if self._offloaded and match.snapshot:
            self._offloaded.touch(match.snapshot)

    def insert(self, sequence: Sequence, is_preempted: bool = False) -> None:
        """Add the KV of a sequence that is leaving, and drop the prefixes that this one covers."""
        prefix = self._blocks.hold(sequence)
        if not prefix.checkpoints:  # it left while ahead, so its recurrent state is of no use
            self._blocks.free(prefix.pages)
            return
        if is_preempted:  # it will come back for all of it
            prefix.essential = max(prefix.checkpoints)
        for common, old in list(self._index.near(prefix.cache_key)):
            if common == old.token_count and covers(self._blocks.pools, prefix, old):
                self.discard(old)
        self.prefixes[prefix] = None
        self._index.add(prefix)

    def is_covered(self, prefix: Prefix, running: Iterable[Sequence] = ()) -> bool:
        """Whether another prefix or a running sequence makes this one redundant."""
        others = (
            other for _, other in self._near(prefix.cache_key, running) if other is not prefix
        )
        return any(covers(self._blocks.pools, other, prefix) for other in others)

    def take(self, prefix: Prefix) -> Prefix:
        """Remove a prefix. The references to its pages pass to the caller."""
        del self.prefixes[prefix]
        self._index.remove(prefix)
        return prefix

    def discard(self, prefix: Prefix) -> None:
        self._blocks.free(self.take(prefix).pages, *prefix.checkpoints.values())

    def clear(self, since_step: int = -1) -> None:
        """Discard every prefix, or those that depend on this step or a later one."""
        for prefix in [prefix for prefix in self.prefixes if prefix.last_step >= since_step]:
            self.discard(prefix)

    def clear_namespace(self, namespace: str) -> None:
        for prefix in [
            prefix for prefix in self.prefixes if prefix.cache_key.namespace == namespace
        ]:
            self.discard(prefix)

    def _near(self, key: CacheKey, running: Iterable[Sequence]) -> Iterator[tuple[int, Prefix]]:
        yield from self._index.near(key)
        for other in running:
            if other.scheduled and other.shares_kv_with(key.namespace):
                common = common_length(key.tokens, other.cache_key.tokens)
                yield min(other.scheduled, common), self._blocks.view(other)


class PrefixIndex(Generic[Entry]):
    """Entries sorted by their tokens, in one list for each namespace.

    The entries that share most with a prompt lie next to its place in that order, so a bisection
    finds them without a radix tree.
    """

    def __init__(self) -> None:
        self._namespaces: dict[str, list[Entry]] = {}

    def add(self, entry: Entry) -> None:
        bisect.insort(
            self._namespaces.setdefault(entry.cache_key.namespace, []), entry, key=_tokens_of
        )

    def remove(self, entry: Entry) -> None:
        own = self._namespaces[entry.cache_key.namespace]
        del own[own.index(entry, bisect.bisect_left(own, _tokens_of(entry), key=_tokens_of))]
        if not own:
            del self._namespaces[entry.cache_key.namespace]

    def near(self, key: CacheKey) -> Iterator[tuple[int, Entry]]:
        """Yield (tokens in common, entry) within the key's namespace, the most in common first."""
        own = self._namespaces.get(key.namespace, [])
        middle = bisect.bisect(own, key.tokens, key=_tokens_of)
        before = own[max(0, middle - _MAX_CANDIDATES) : middle]
        sides = (
            ((common_length(key.tokens, entry.cache_key.tokens), entry) for entry in side)
            for side in (reversed(before), own[middle : middle + _MAX_CANDIDATES])
        )
        return islice(heapq.merge(*sides, key=lambda pair: -pair[0]), _MAX_CANDIDATES)


def _tokens_of(entry: Prefix | Snapshot) -> Tokens:
    return entry.cache_key.tokens


def common_length(a: Tokens, b: Tokens) -> int:
    """How many leading tokens are equal."""
    count = min(len(a), len(b)) // 4
    # A request makes hundreds of these calls, and most pairs differ before NumPy would have begun.
    head = 4 * min(count, _QUICK_TOKENS)
    if bits := int.from_bytes(a[:head], "little") ^ int.from_bytes(b[:head], "little"):
        return ((bits & -bits).bit_length() - 1) // 32
    if count <= _QUICK_TOKENS:
        return count
    differing = np.frombuffer(a, np.uint32, count) != np.frombuffer(b, np.uint32, count)
    return first if differing[first := int(differing.argmax())] else count


def resume_point(pools: Collection[KVPool], checkpoints: Iterable[int], limit: int) -> ResumePoint:
    """The latest position up to `limit` at which these checkpoints let a sequence resume.

    Without recurrent state, a checkpoint also serves the earlier positions whose windows start on
    the same page. With full attention alone, the last checkpoint therefore serves every position.
    """
    best = ResumePoint()
    for at in checkpoints:
        if at <= limit:
            best = max(best, ResumePoint(at, at))
        elif SLOTS not in pools and all(p.first_page(at) == p.first_page(limit) for p in pools):
            return ResumePoint(limit, at)
    return best


def covers(pools: Collection[KVPool], new: Prefix | Snapshot, old: Prefix | Snapshot) -> bool:
    """Whether `new` makes `old` redundant.

    It does if it can resume at `old.essential`, the end of the tokens that the conversation's next
    request is sure to repeat. What `old` has beyond that is a reply, and if `new` lacks it, the
    client has dropped or rewritten it.
    """
    common = common_length(new.cache_key.tokens, old.cache_key.tokens)

    def reaches(at: int) -> bool:
        return at <= common and resume_point(pools, new.checkpoints, at).position == at

    return reaches(old.essential) or (new.essential >= old.token_count and reaches(old.token_count))


@dataclass(eq=False)
class SaveJob:
    """Copy a prefix off the devices, and free its pages."""

    prefix: Prefix
    is_invalid: bool = False  # a batch that was to write it has failed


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
