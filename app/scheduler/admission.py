"""Admission: which waiting sequences may start, and on which cached prefix."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from ..core.sequence import Sequence
from .kv.block_manager import BlockManager
from .kv.prefix_cache import PrefixCache, PrefixMatch, common_length

_MIN_SHARED_PREFIX = 32  # tokens that make it worth waiting for another sequence's prefill


class Admission:
    """Admits sequences in order of arrival, each only if its whole prompt fits.

    It remembers why a sequence waits, so that no step repeats the lookup.
    """

    def __init__(
        self, blocks: BlockManager, cache: PrefixCache, running: Collection[Sequence]
    ) -> None:
        """`running` is the scheduler's own list, which this class only reads."""
        self._blocks, self._cache, self._running = blocks, cache, running
        self._followers: dict[Sequence, tuple[Sequence, int]] = {}  # see `_finds_leader`
        self.blocked: Sequence | None = None  # it does not fit until pages come free

    def select(
        self, waiting: Iterable[Sequence], ended_step: int, longest: int
    ) -> Iterator[tuple[Sequence, PrefixMatch]]:
        """Yield the sequences that may start. The caller starts each before it takes the next.

        One with more than `longest` tokens waits for the pool to grow, and holds up no other.
        """
        for sequence in waiting:
            if sequence is self.blocked:
                break
            if len(sequence.tokens) > longest:
                continue
            if sequence.last_step > ended_step:  # it was preempted with a batch in flight
                continue
            match = PrefixMatch()
            if sequence.request.cache_prompt:
                if self._is_behind_leader(sequence):
                    continue
                match = self._cache.lookup(sequence, self._running)
                if self._finds_leader(sequence, match):
                    continue
            if not self._fits(sequence, match):
                self.blocked = sequence
                break
            yield sequence, match

    def forget(self, sequence: Sequence) -> None:
        """Forget a sequence that has left the queue without running."""
        self._followers.pop(sequence, None)
        if sequence is self.blocked:
            self.unblock()

    def unblock(self) -> None:
        """Note that pages have come free, so the first in the queue may fit now."""
        self.blocked = None

    def _is_behind_leader(self, sequence: Sequence) -> bool:
        leader, position = self._followers.get(sequence, (None, 0))
        return bool(leader and leader in self._running and leader.scheduled <= position)

    def _finds_leader(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Look for a running sequence that is about to prefill the same tokens, and wait for it.

        Requests that arrive together often share a prefix. This way only one computes it.
        """
        self._followers.pop(sequence, None)
        best = match.point.position + _MIN_SHARED_PREFIX - 1
        for other in self._running:
            prompt = len(other.request.prompt)
            if other.shares_kv_with(sequence.cache_key.namespace) and other.scheduled < prompt:
                common = common_length(sequence.cache_key.tokens, other.cache_key.tokens)
                common = min(common, sequence.next_logits, prompt - 1)
                if common > best and common >= other.scheduled:
                    self._followers[sequence], best = (other, common), common
        if sequence in self._followers:
            self._blocks.want_checkpoint(*self._followers[sequence])
        return sequence in self._followers

    def _fits(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Whether its tokens fit beside the running sequences', with a page to spare for each.

        Cached pages count as free. Window pools always have room for every sequence that may run.
        """
        running = self._running
        for pool, allocator in self._blocks.pools.items():
            if not (pool.keeps_all and running and pool.pages(len(sequence.tokens))):
                continue
            wanted = sum(pool.pages(len(s.tokens)) + 1 for s in (*running, sequence))
            if (excess := wanted - allocator.count) > 1:  # unless enough of those pages are shared
                pages = [page for s in running for page in self._blocks.tables(s)[pool]]
                if match.prefix:
                    pages += match.prefix.pages[pool][: pool.page_at(match.on_device)]
                if excess - (len(pages) - len(set(pages))) > 1:
                    return False
        return True
