"""Sending a node the weights that it lacks, a layer at a time."""

from __future__ import annotations

import asyncio
from collections.abc import Container
from dataclasses import replace

from ..core.weights import Weight
from ..kernels.parameters import weights_of
from ..models.model import Model
from .actor import PIECE_BYTES
from .connection import Connection

_AT_ONCE = PIECE_BYTES - 1024  # so that a call is one piece


class Courier:
    def __init__(self, model: Model, connection: Connection, wanted_parts: Container[int]) -> None:
        self._model, self._connection, self._wanted_parts = model, connection, wanted_parts
        self._sent: set[Weight] = set()  # the node keeps them, so a layer returns to it for free
        self._sending = asyncio.Lock()

    async def send(self, layer: int) -> None:
        bundles = (bundle for users, bundle in self._model.graph.bundles.items() if layer in users)
        async with self._sending:
            for weight in (w for bundle in bundles for p in bundle for w in weights_of(p)):
                if weight.part in self._wanted_parts and weight not in self._sent:
                    await self._send(weight)
                    self._sent.add(weight)

    async def _send(self, weight: Weight) -> None:
        for start in range(0, weight.nbytes, _AT_ONCE):
            data = bytearray(min(_AT_ONCE, weight.nbytes - start))
            piece = replace(weight, offset=weight.offset + start, nbytes=len(data))
            await asyncio.to_thread(self._model.read_into, piece, memoryview(data))
            await self._connection.call("receive", piece.part, piece.offset, data)
