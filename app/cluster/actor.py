"""What runs in Ray on a node: it puts messages together, and hands them to a `Host`.

Ray sends a value of up to 100 KiB with its call, and a larger one through its object store, which
takes several times as long. So a message travels in *pieces*, one for each call of Ray's, and a
piece in *parts*, one for each value.
"""

from __future__ import annotations

import asyncio
import logging
import pickle
import struct
import time
from collections import defaultdict

from ..core.errors import EngineError, LayershiftError
from .host import Host

log = logging.getLogger("layershift")

PIECE_BYTES = 1 << 20  # other calls on the same cable wait for no more than this
_PART_BYTES = 96 << 10
HEAD = struct.Struct("<dQ")  # of each answer: seconds spent here, and bytes that are left to take


def count_parts(nbytes: int) -> int:
    return min(nbytes, PIECE_BYTES) // _PART_BYTES + 1


def split(piece: bytes | memoryview, count: int) -> list[bytes]:
    size = -(-len(piece) // count)
    return [bytes(piece[index * size : (index + 1) * size]) for index in range(count)]


class Actor:
    """Each method takes a message's `key`, and answers in `count` parts."""

    def __init__(self) -> None:
        self._host = Host()
        self._arriving: defaultdict[int, list[bytes]] = defaultdict(list)
        self._leaving: dict[int, memoryview] = {}
        self._next_turn = 0
        self._turns: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)

    async def put(self, key: int, count: int, *parts: bytes) -> bytes | list[bytes]:
        """A piece of a message that is not its last."""
        self._arriving[key] += parts
        return self._answer(key, count, 0, memoryview(b""))

    async def call(
        self, key: int, count: int, turn: int | None, *parts: bytes
    ) -> bytes | list[bytes]:
        """Those with a turn begin in its order. Ray keeps none among an async actor's calls."""
        arrived, result, failure = time.perf_counter(), None, None
        if turn is not None:
            await self._wait_for(turn)
        try:
            name, arguments = pickle.loads(b"".join([*self._arriving.pop(key, ()), *parts]))
            result = await getattr(self._host, name)(*arguments)
        except (LayershiftError, MemoryError) as error:
            failure = MemoryError if isinstance(error, MemoryError) else type(error), str(error)
        except Exception as error:
            log.exception("A call failed.")
            failure = EngineError, repr(error)
        answer = memoryview(pickle.dumps((failure, result), 5))
        return self._answer(key, count, time.perf_counter() - arrived, answer)

    async def take(self, key: int, count: int) -> bytes | list[bytes]:
        """The next piece of an answer."""
        return self._answer(key, count, 0, self._leaving.pop(key))

    async def _wait_for(self, turn: int) -> None:
        if turn != self._next_turn:
            await self._turns[turn].wait()
        self._next_turn += 1
        if following := self._turns.pop(self._next_turn, None):
            following.set()

    def _answer(self, key: int, count: int, held: float, data: memoryview) -> bytes | list[bytes]:
        if rest := data[PIECE_BYTES:]:
            self._leaving[key] = rest
        piece = HEAD.pack(held, len(rest)) + data[:PIECE_BYTES]
        return piece if count == 1 else split(piece, count)
