"""Who runs: the queue, what a newcomer reuses, and who gives way when pages run out.

Every shard runs steps in the order in which they were planned. So a page can be shared, or handed
out again, while a step in flight still uses it: the new holder's steps come later.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Container
from itertools import islice

from ..core.sequence import Sequence
from ..core.state import NO_PAGE, SLOTS, Capacity, Pool
from . import checkpoints, holdings
from .cache import Offer, PrefixCache
from .pages import Ledger
from .prefixes import common_length

_WORTH_WAITING = 32  # tokens that another sequence is about to compute


class Admission:
    def __init__(self, capacity: Capacity) -> None:
        self.ledger = Ledger(capacity)
        self.cache = PrefixCache(self.ledger)
        self.running: dict[int, Sequence] = {}  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.restoring: dict[Sequence, Offer | None] = {}  # None once it has its pages
        self._places = capacity.sequences
        self._twins: dict[Sequence, tuple[Sequence, int]] = {}  # whom it waits for, to pass what
        self._refused: Sequence | None = None  # asking again is no use until someone leaves

    def admit(self, ended_step: int) -> list[Sequence]:
        """In order of arrival, and only with pages for the whole prompt and some to spare."""
        admitted = []
        for sequence in list(islice(self.waiting, self._places - len(self.running))):
            if sequence is self._refused:
                break
            if sequence.last_step > ended_step:  # it was preempted, and has a token on its way
                continue
            reuses = sequence.request.cache_prompt
            if reuses and self._is_behind_twin(sequence):
                continue
            offer = self.cache.offer(sequence, self.running.values()) if reuses else Offer()
            if reuses and self._finds_twin(sequence, offer):
                continue
            if not self._fits(sequence, offer):
                self._refused = sequence
                break
            self._start(sequence, offer)
            admitted.append(sequence)
        return admitted

    def remove(self, sequence: Sequence, is_sound: bool = True) -> None:
        if sequence.id in self.running:
            if is_sound and sequence.planned and sequence.request.cache_prompt:
                self.cache.keep(sequence)
            self._stop(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
            self._twins.pop(sequence, None)

    def restart(self) -> None:
        """The devices have lost their state. Those that ran resume first, from what is left."""
        for sequence in reversed(list(self.running.values())):
            sequence.was_preempted = True
            self._requeue(sequence)
        self.cache.forget()

    def make_room(self, sequence: Sequence, end: int, in_step: Container[int]) -> bool:
        """See that the pages for `end` tokens are free. If not, they will be: the oldest
        sequence takes them from younger ones, and so always gets on."""
        for pool, pages in self.ledger.items():
            while holdings.lacking(self.ledger, sequence, pool, end) > pages.free:
                if self._is_freeing:
                    return False
                if not (self._free_some(pool) or self._preempt(sequence, in_step)):
                    return False
        return True

    def has_room(self, sequence: Sequence, end: int) -> bool:
        """Without waiting, and without pages that other sequences are about to need."""
        lacks = (
            (holdings.lacking(self.ledger, sequence, p, end), n) for p, n in self.ledger.items()
        )
        return all(lack <= 0 or lack + len(self.running) - 1 <= n.free for lack, n in lacks)

    def make_room_to_checkpoint(self, sequence: Sequence, count: int) -> bool:
        """False if a slot is on its way. A checkpoint is not worth anyone's last one."""
        slots = self.ledger[SLOTS]
        while count and holdings.lacking(
            self.ledger, sequence, SLOTS, 1
        ) + count > slots.free + bool(sequence.undo):
            if self._is_freeing:
                return False
            if not self._free_some(SLOTS, leave=1):
                break
        return True

    def look_ahead(self) -> None:
        """Start to evict before a running sequence has to wait for it."""
        wanted = 2 * len(self.running)
        while not self._is_freeing and any(
            pool is not SLOTS and pages.free < min(wanted, pages.count // 8)
            for pool, pages in self.ledger.items()
        ):
            if not self.cache.evict(self.running.values()):
                return

    def start_restores(self, in_step: Container[int]) -> None:
        for sequence, offer in list(self.restoring.items()):
            if offer and sequence in self.restoring:
                assert self.cache.lower
                if self.make_room(sequence, offer.point.position, in_step):
                    holdings.grow(self.ledger, sequence, offer.point.position)
                    self.restoring[sequence] = None
                    self.cache.lower.restore(sequence, offer)

    def restored(self, sequence: Sequence, position: int | None) -> None:
        """None if it failed. Then the sequence looks for something else."""
        if sequence not in self.restoring:
            return
        if position is None:
            self._requeue(sequence)
        else:
            del self.restoring[sequence]
            sequence.planned = position

    @property
    def _is_freeing(self) -> bool:
        return bool(self.cache.lower and self.cache.lower.is_freeing)

    def _is_behind_twin(self, sequence: Sequence) -> bool:
        twin, position = self._twins.get(sequence, (None, 0))
        return bool(twin and twin.id in self.running and twin.planned <= position)

    def _finds_twin(self, sequence: Sequence, offer: Offer) -> bool:
        """Requests that arrive together often start alike. One computes that for all."""
        self._twins.pop(sequence, None)
        best = offer.point.position + _WORTH_WAITING - 1
        for other in self.running.values():
            if other.lends_to(sequence.scope) and other.planned < len(other.request.prompt):
                common = common_length(sequence.packed, other.packed)
                common = min(common, sequence.answered, len(other.request.prompt) - 1)
                if common > best and common >= other.planned:
                    self._twins[sequence], best = (other, common), common
        if sequence in self._twins:
            self._twins[sequence][0].marks.add(best)
        return sequence in self._twins

    def _fits(self, sequence: Sequence, offer: Offer) -> bool:
        """Cached pages count as free. Windows have room for every sequence that may run."""
        running = self.running.values()
        for pool, pages in self.ledger.items():
            if not (pool.keeps_all and running and pool.pages(len(sequence.tokens))):
                continue
            excess = sum(pool.pages(len(s.tokens)) + 1 for s in (*running, sequence)) - pages.count
            if excess > 1:  # unless enough of those are one and the same
                lent = (
                    offer.prefix.history[pool][: pool.page_at(offer.shared)] if offer.prefix else []
                )
                tables = [page for s in running for page in s.tables[pool]] + lent
                if excess - (len(tables) - len(set(tables))) > 1:
                    return False
        return True

    def _start(self, sequence: Sequence, offer: Offer) -> None:
        self.waiting.remove(sequence)
        self.running[sequence.id] = sequence
        position = offer.point.position
        sequence.tables = {pool: [NO_PAGE] * pool.first_page(position) for pool in self.ledger}
        sequence.marks = checkpoints.marks(sequence, position, offer.fork)
        if not sequence.was_preempted:
            sequence.cached = position
        self.cache.touch(offer)
        if offer.snapshot:
            self.restoring[sequence] = offer
        if offer.prefix:
            if offer.snapshot:
                holdings.borrow_history(self.ledger, sequence, offer.prefix, offer.shared)
            else:
                holdings.borrow(self.ledger, sequence, offer.prefix, offer.point)

    def _stop(self, sequence: Sequence) -> None:
        holdings.release(self.ledger, sequence)
        del self.running[sequence.id]
        self.restoring.pop(sequence, None)
        self._refused = None

    def _requeue(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.waiting.appendleft(sequence)

    def _free_some(self, pool: Pool, leave: int = 0) -> bool:
        if self.cache.evict(self.running.values()):
            return True
        richest = max(self.running.values(), key=lambda sequence: len(sequence.checkpoints))
        if pool.keeps_all or len(richest.checkpoints) <= leave:
            return False
        holdings.drop_checkpoint(self.ledger, richest)
        return True

    def _preempt(self, needy: Sequence, in_step: Container[int]) -> bool:
        """The youngest leaves a snapshot, and resumes from it when there is room again. Without
        `cache_prompt` it leaves nothing, and is computed again."""
        youngest = next(reversed(self.running.values()))
        is_being_restored = youngest in self.restoring and not self.restoring[youngest]
        if youngest is needy or youngest.id in in_step or is_being_restored:
            return False
        if youngest.planned:
            youngest.was_preempted = True
            if youngest.request.cache_prompt:
                self.cache.keep(youngest, all_essential=True)
        self._requeue(youngest)
        return True
