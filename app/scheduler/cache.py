"""The device tier: what finished sequences left in the pools, until the pages are needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

from ..core.sequence import Sequence
from ..core.snapshot import Snapshot
from .holdings import view
from .pages import Ledger
from .prefixes import Index, Point, Prefix, Tokens, common_length, covers, resume

_WORTH_RESTORING = 16  # tokens


class Lower(Protocol):
    """The tiers below. Their work goes on in the background."""

    @property
    def is_freeing(self) -> bool:
        """Whether pages will come free soon."""

    def near(self, tokens: Tokens, scope: str) -> Iterator[tuple[int, Snapshot]]:
        """As `Index.near`, but pins are in every scope."""

    def touch(self, snapshot: Snapshot) -> None: ...

    def spill(self, prefix: Prefix) -> None:
        """Take over its pages, and give each back once it is read."""

    def restore(self, sequence: Sequence, offer: Offer) -> None:
        """Fill the pages that were not lent to it, then call `Admission.restored`."""


@dataclass
class Offer:
    """The most that a sequence can reuse."""

    point: Point = Point()  # noqa: RUF009
    prefix: Prefix | None = None
    snapshot: Snapshot | None = None  # if so, `prefix` lends only history
    shared: int = 0  # the tokens that `prefix` lends
    fork: int = 0  # the most tokens in common with anything, resumable or not


class PrefixCache:
    def __init__(self, ledger: Ledger) -> None:
        self.lower: Lower | None = None
        self.prefixes: dict[Prefix, None] = {}  # the least recently used first
        self.claims: dict[Sequence, Callable[[Prefix], None]] = {}  # each gets a hold of its own
        self._ledger = ledger
        self._index: Index[Prefix] = Index()

    def offer(self, sequence: Sequence, running: Iterable[Sequence]) -> Offer:
        pools, limit, offer = self._ledger, sequence.answered, Offer()
        longest, scope = None, sequence.scope
        for common, prefix in self._near(sequence.packed[: 4 * limit], scope, running):
            if common > offer.fork:
                offer.fork, longest = common, prefix
            if (point := resume(pools, prefix.checkpoints, common)).position > offer.shared:
                offer.point, offer.prefix, offer.shared = point, prefix, point.position
        on_device, history = offer.shared, offer.fork
        for common, snapshot in self.lower.near(sequence.packed, scope) if self.lower else ():
            if (common := min(common, limit)) <= offer.point.position:
                break
            offer.fork, point = max(offer.fork, common), resume(pools, snapshot.checkpoints, common)
            enough = min(on_device + _WORTH_RESTORING, snapshot.essential - 1)
            if point.position > offer.point.position and point.position >= enough:
                offer.point, offer.snapshot = point, snapshot
                offer.prefix, offer.shared = longest, min(history, point.position)
        return offer

    def touch(self, offer: Offer) -> None:
        """It is taken up, so making room for it must not evict it."""
        if offer.prefix in self.prefixes:
            self.prefixes[offer.prefix] = self.prefixes.pop(offer.prefix)
        if self.lower and offer.snapshot:
            self.lower.touch(offer.snapshot)

    def keep(self, sequence: Sequence, all_essential: bool = False) -> None:
        """What a sequence that is about to leave has computed."""
        prefix = self._hold(view(sequence, has_left=True))
        if all_essential:
            prefix.essential = max(prefix.checkpoints)
        for common, old in list(self._index.near(prefix.tokens, prefix.scope)):
            if common == old.token_count and covers(self._ledger, prefix, old):
                self.discard(old)
        self.prefixes[prefix] = None
        self._index.add(prefix)
        if sequence.is_complete and (claim := self.claims.pop(sequence, None)):
            claim(self._hold(prefix))

    def evict(self, running: Iterable[Sequence]) -> bool:
        """The least recently used, if there is one. Its pages may take a moment to come free."""
        if not (prefix := next(iter(self.prefixes), None)):
            return False
        if self.lower and not self.is_covered(prefix, running):
            self.lower.spill(self.take(prefix))
        else:
            self.discard(prefix)
        return True

    def is_covered(self, prefix: Prefix, running: Iterable[Sequence] = ()) -> bool:
        near = self._near(prefix.tokens, prefix.scope, running)
        others = (other for _, other in near if other is not prefix)
        return any(covers(self._ledger, other, prefix) for other in others)

    def take(self, prefix: Prefix) -> Prefix:
        """The caller now holds its pages."""
        del self.prefixes[prefix]
        self._index.remove(prefix)
        return prefix

    def forget(self, since_step: int = -1) -> None:
        for prefix in [prefix for prefix in self.prefixes if prefix.last_step >= since_step]:
            self.discard(prefix)

    def forget_scope(self, scope: str) -> None:
        for prefix in [prefix for prefix in self.prefixes if prefix.scope == scope]:
            self.discard(prefix)

    def _near(
        self, tokens: Tokens, scope: str, running: Iterable[Sequence]
    ) -> Iterator[tuple[int, Prefix]]:
        yield from self._index.near(tokens, scope)
        for other in running:
            if other.planned and other.lends_to(scope):
                yield min(other.planned, common_length(tokens, other.packed)), view(other)

    def _hold(self, prefix: Prefix) -> Prefix:
        share = self._ledger.share
        checkpoints = {at: share(held) for at, held in prefix.checkpoints.items()}
        return replace(prefix, history=share(prefix.history), checkpoints=dict(checkpoints))

    def discard(self, prefix: Prefix) -> None:
        self._ledger.give_back(self.take(prefix).history, *prefix.checkpoints.values())
