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
from enum import IntEnum

from ..core.errors import EngineError, LayershiftError
from .host import Host

log = logging.getLogger("layershift")

PIECE_BYTES = 1 << 20  # other calls on the same cable wait for no more than this
_PART_BYTES = 96 << 10

# Each piece has a head, since Ray takes longer over any value that is not bytes.
QUESTION = struct.Struct("<BQHq")  # its kind, the message's key, the answer's parts, its turn
ANSWER = struct.Struct("<dQ")  # the seconds spent here, and the bytes that are left to take
NO_TURN = -1


class Kind(IntEnum):
    PUT = 0  # a piece of a message that is not its last
    CALL = 1
    TAKE = 2  # for the next piece of an answer


def count_parts(nbytes: int) -> int:
    return min(nbytes, PIECE_BYTES) // _PART_BYTES + 1


def split(piece: bytes, count: int) -> list[bytes]:
    size = -(-len(piece) // count)
    return [piece[index * size : (index + 1) * size] for index in range(count)]


class Actor:
    def __init__(self) -> None:
        self._host = Host()
        self._arriving: defaultdict[int, list[memoryview]] = defaultdict(list)
        self._leaving: dict[int, memoryview] = {}
        self._next_turn = 0
        self._turns: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)

    async def trip(self, *parts: bytes) -> bytes | list[bytes]:
        arrived, piece = time.perf_counter(), memoryview(b"".join(parts))
        kind, key, count, turn = QUESTION.unpack_from(piece)
        if kind == Kind.TAKE:
            data = self._leaving.pop(key)
        else:
            self._arriving[key].append(piece[QUESTION.size :])
            data = memoryview(await self._call(key, turn) if kind == Kind.CALL else b"")
        if rest := data[PIECE_BYTES:]:
            self._leaving[key] = rest
        answer = ANSWER.pack(time.perf_counter() - arrived, len(rest)) + data[:PIECE_BYTES]
        return answer if count == 1 else split(answer, count)

    async def _call(self, key: int, turn: int) -> bytes:
        """Those with a turn begin in its order. Ray keeps none among an async actor's calls."""
        result, failure = None, None
        if turn != NO_TURN:
            await self._wait_for(turn)
        try:
            name, arguments = pickle.loads(b"".join(self._arriving.pop(key)))
            result = await getattr(self._host, name)(*arguments)
        except (LayershiftError, MemoryError) as error:
            failure = MemoryError if isinstance(error, MemoryError) else type(error), str(error)
        except Exception as error:
            log.exception("A call failed.")
            failure = EngineError, repr(error)
        return pickle.dumps((failure, result), 5)

    async def _wait_for(self, turn: int) -> None:
        if turn != self._next_turn:
            await self._turns[turn].wait()
        self._next_turn += 1
        if following := self._turns.pop(self._next_turn, None):
            following.set()
