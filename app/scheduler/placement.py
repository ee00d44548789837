"""Where layers go when the user does not say."""

from __future__ import annotations

from bisect import bisect_left

from ..core.layout import Footprint, Layout


def even_layout(footprint: Footprint, shards: int) -> Layout:
    """Each shard gets about the same bytes of weights."""
    before = [footprint.weight_bytes(range(end)) for end in range(footprint.layers + 1)]
    ends = (bisect_left(before, before[-1] * shard / shards) for shard in range(1, shards))
    return Layout((*ends, footprint.layers))
