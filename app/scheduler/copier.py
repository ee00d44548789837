"""Copying state off shards and onto them, in bounded pieces. Moves and snapshots share it."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator, Sequence

from ..core.layout import Footprint
from ..core.shard import Shard, Units
from ..core.state import Held
from .pipeline import Pipeline

PIECE_BYTES = 8 << 20  # of state on its way at a time


def pieces(
    footprint: Footprint, cache_type: str, states: Iterable[int], held: Held
) -> Iterator[list[Units]]:
    """The `held` pages of some states, in order."""
    piece: list[Units] = []
    size = 0
    for index in states:
        _, state = footprint.states[index]
        units, unit_bytes = held.get(state.pool, ()), state.unit_bytes(cache_type)
        at_once = max(1, PIECE_BYTES // unit_bytes)
        for start in range(0, len(units), at_once):
            piece.append((index, units[start : start + at_once]))
            size += len(piece[-1][1]) * unit_bytes
            if size >= PIECE_BYTES:
                yield piece
                piece, size = [], 0
    if piece:
        yield piece


class Copier:
    """Reaches a state wherever the layout has it now. A move cannot commit during a call."""

    def __init__(self, pipeline: Pipeline, footprint: Footprint, timeout: float) -> None:
        self._pipeline, self._footprint, self._timeout = pipeline, footprint, timeout

    async def read(self, piece: Sequence[Units]) -> list[memoryview]:
        found: dict[int, memoryview] = {}
        async with self._pipeline.copying, asyncio.timeout(self._timeout):
            for shard, places in self._holders(piece):
                if places := [at for at in places if at not in found]:  # a mirror is the same
                    data = await shard.read_state([piece[at] for at in places])
                    found |= zip(places, data, strict=True)
        return [found[at] for at in range(len(piece))]

    async def write(self, piece: Sequence[Units], data: Sequence[memoryview]) -> None:
        async with self._pipeline.copying, asyncio.timeout(self._timeout):
            for shard, places in self._holders(piece):
                await shard.write_state([piece[at] for at in places], [data[at] for at in places])
            for state, units in piece:
                self._pipeline.note_written(self._footprint.states[state][1].pool, units)

    def _holders(self, piece: Sequence[Units]) -> Iterator[tuple[Shard, list[int]]]:
        users = [self._footprint.states[state][0] for state, _ in piece]
        for shard, layers in zip(self._pipeline.shards, self._pipeline.layout.ranges, strict=True):
            if places := [at for at, own in enumerate(users) if not own.isdisjoint(layers)]:
                yield shard, places
