"""Which experts are used, and so which are worth keeping."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]

HALF_LIFE = 32.0  # tokens after which a use counts half
_LONGEST_STEP = 8  # a chunk of a prompt counts as this many tokens, or it would flush the cache


class Usage:
    """Every array is [layer, ...], and a layer's row is written by the shard that runs it."""

    def __init__(self, layers: int, experts: int) -> None:
        self.heat: Counts = np.zeros((layers, experts), np.int64)  # tokens routed to each
        self.hits: Counts = np.zeros(layers, np.int64)  # experts that a step found in a cache
        self.misses: Counts = np.zeros(layers, np.int64)
        # log2 of the decayed uses, plus the time in half-lives: so idle ones need no update.
        self.worth = np.full((layers, experts), -np.inf)
        self._clock = np.zeros(layers)

    def remember(self, heat: Counts) -> None:
        """Start from an earlier run's counts, as if they were spread over one half-life."""
        self.heat[:] = heat
        with np.errstate(divide="ignore"):
            self.worth[:] = np.log2(heat * HALF_LIFE / np.maximum(1, heat.max(1, keepdims=True)))

    def note(self, layer: int, experts: Counts, visits: Counts, tokens: int) -> None:
        counted = min(tokens, _LONGEST_STEP)
        now = self._clock[layer] = self._clock[layer] + counted / HALF_LIFE
        worth = self.worth[layer]
        worth[experts] = np.logaddexp2(worth[experts], np.log2(visits * (counted / tokens)) + now)

    def counts(self) -> Counts:
        """A copy of each layer's hits, misses and heat, side by side."""
        return np.column_stack([self.hits, self.misses, self.heat])

    def add(self, layer: int, counts: Counts) -> None:
        """What another machine has counted."""
        self.hits[layer] += counts[0]
        self.misses[layer] += counts[1]
        self.heat[layer] += counts[2:]

    def hottest(self, layer: int, count: int) -> list[int]:
        """Of those that have been used."""
        worth = self.worth[layer]
        return [int(e) for e in np.argsort(-worth, kind="stable")[:count] if worth[e] > -np.inf]
