"""The slots of a shard's expert cache, and the expert that each holds.

Each layer brings some slots with it, and takes them along when it moves. In between, any expert of
the same form may use any of them, so the cache follows use across layers.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import compress
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from .expert_source import Counts, ExpertSource

S = TypeVar("S")
ABSENT = -1
_UNUSED = -1e9  # the score of an expert that was never used, which still beats an empty slot


class SlotTable(Generic[S]):
    """Maps experts to slots and back. It knows no device: slots are opaque.

    A *place* is an index into `slots`. Places change when slots are dropped.
    """

    def __init__(self, source: ExpertSource) -> None:
        self._stacks, self._scores = source.stacks, source.usage.scores
        self.slots: list[S] = []
        self.places: Counts = np.full(self._scores.shape, ABSENT)  # [layer, expert]
        self._owners: Counts = np.empty(0, np.int64)  # the layer that brought each slot
        self._held: Counts = np.empty(0, np.int64)  # each one's expert: a flat index of `places`
        self._by_form: dict[str, Counts] = {}

    def add(self, layer: int, slots: Sequence[S]) -> Counts:
        """Add empty slots that a layer brings, and return their places."""
        first = len(self.slots)
        self.slots += slots
        self._owners = np.append(self._owners, np.full(len(slots), layer))
        self._held = np.append(self._held, np.full(len(slots), ABSENT))
        self._group_by_form()
        return np.arange(first, len(self.slots))

    def brought_by(self, layer: int) -> Counts:
        """The places of the slots that a layer has brought, in the order in which it did."""
        return np.flatnonzero(self._owners == layer)

    def drop_slots(self, layers: Collection[int]) -> list[S]:
        """Remove the slots that these layers brought, and return them."""
        is_dropped = np.isin(self._owners, list(layers))
        dropped = list(compress(self.slots, is_dropped))
        self.slots = list(compress(self.slots, ~is_dropped))
        self._owners, self._held = self._owners[~is_dropped], self._held[~is_dropped]
        (used,) = (self._held != ABSENT).nonzero()
        self.places.fill(ABSENT)
        self.places.flat[self._held[used]] = used
        self._group_by_form()
        return dropped

    def drop_experts(self, layers: Collection[int]) -> None:
        places = self.places[list(layers)]
        self.evict(places[places != ABSENT])

    def usable(self, layer: int) -> Counts:
        """The places that can hold an expert of this layer."""
        return self._by_form.get(self._stacks[layer].form, self._held[:0])

    def scores(self, places: Counts) -> NDArray[np.float64]:
        """The score of the expert in each slot, or minus infinity for an empty one."""
        held = self._held[places]
        return np.where(held == ABSENT, -np.inf, np.maximum(self._scores.take(held), _UNUSED))

    def coldest(self, layer: int, count: int, keep: Collection[int] = ()) -> Counts:
        """The `count` usable places with the lowest scores, in order. It spares the layer's experts
        in `keep`, for as long as there are others."""
        usable = self.usable(layer)
        scores = self.scores(usable)
        scores[usable.searchsorted(self.places[layer, list(keep)])] = np.inf
        chosen = scores.argpartition(count - 1)[:count] if count < len(usable) else slice(None)
        return usable[chosen][scores[chosen].argsort(kind="stable")]

    def evict(self, places: Counts) -> None:
        held = self._held[places]
        self.places.flat[held[held != ABSENT]] = ABSENT
        self._held[places] = ABSENT

    def put(self, places: Counts, layers: Counts | int, experts: Counts | Sequence[int]) -> None:
        """Record that these empty slots now hold these experts, which no other slot holds."""
        self._held[places] = layers * self.places.shape[1] + np.asarray(experts, np.int64)
        self.places.flat[self._held[places]] = places

    def _group_by_form(self) -> None:
        owners: dict[str, list[int]] = {}
        for layer in np.unique(self._owners).tolist():
            owners.setdefault(self._stacks[layer].form, []).append(layer)
        self._by_form = {f: np.flatnonzero(np.isin(self._owners, o)) for f, o in owners.items()}
