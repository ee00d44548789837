"""What runs in Ray on a node: it puts messages together, and hands them to a `Host`.

Ray sends a value of up to 100 KiB with its call, and a larger one through its object store, which
takes several times as long. So a message travels in *pieces*, one for each call of Ray's, and a
piece in *parts*, one for each value.

Calls to the `Host` in one actor, for as long as that lives.

The cost of a link, from the calls that cross it anyway.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import pickle
import re
import struct
import time
from collections import defaultdict, deque
from collections.abc import Awaitable
from contextlib import suppress
from enum import IntEnum
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...core.concurrency import Tasks, run_blocking
from ...core.devices import LinkCost
from ...core.errors import EngineError, LayershiftError, ShardLostError
from .worker import NodeWorker

log = logging.getLogger("layershift")

PIECE_BYTES = 1 << 20  # other calls on the same cable wait for no more than this
_PART_BYTES = 96 << 10

# Each piece has a head, since Ray takes longer over any value that is not bytes.
QUESTION = struct.Struct("<BQHq")  # its kind, the message's key, the answer's parts, its turn
ANSWER = struct.Struct("<dQ")  # the seconds spent here, and the bytes that are left to take
NO_TURN = -1
DIED = "The node {} has died, or the process of its shards has."
_ENVIRONMENT = {"env_vars": {"RAY_worker_niceness": "0"}}  # or any other program would come first
LARGE = 256 << 10  # bytes of a call that show the link's bandwidth
_SMALL = 32 << 10  # and of one that shows its latency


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
        self._host = NodeWorker()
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


class Connection:
    def __init__(self, name: str, ray_id: str, link: LinkMeter) -> None:
        """Blocks."""
        self.problem: str | None = None  # once it has ended
        self.answers = 0  # each is a sign of life
        self._name, self._link = name, link
        self._keys, self._turns = itertools.count(), itertools.count()
        self._unanswered: set[asyncio.Future[Any]] = set()
        self._exchanges = Tasks()
        # It claims none of Ray's resources, and so sees all the node's GPUs as they are numbered.
        actor: Any = ray.remote(Actor).options(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(ray_id, soft=False),
            runtime_env=_ENVIRONMENT,
            enable_task_events=False,
        )
        self._actor = actor.remote()

    def call(
        self, name: str, *arguments: object, answer_bytes: int = 0, in_order: bool = False
    ) -> Awaitable[Any]:
        """It runs to its end even if the caller leaves. Calls `in_order` begin in the order in
        which they were made. `answer_bytes` is a guess, on which only the speed depends."""
        if self.problem:
            raise ShardLostError(self.problem)
        message = memoryview(pickle.dumps((name, arguments), 5))
        answer, turn = asyncio.Future[Any](), next(self._turns) if in_order else NO_TURN
        self._unanswered.add(answer)
        self._exchanges.spawn(self._exchange(message, turn, answer_bytes, answer))
        return answer

    def end(self, problem: str) -> Awaitable[None]:
        """Fail what is unanswered. The result tells when Ray has been told to end the actor."""

        def kill() -> None:
            with suppress(ray.exceptions.RayError):  # the cluster is gone too
                ray.kill(self._actor)

        if not self.problem:
            self.problem, self._killed = problem, run_blocking(kill)
        self._exchanges.cancel()
        while self._unanswered:
            if not (answer := self._unanswered.pop()).done():
                answer.set_exception(ShardLostError(problem))
        return self._killed

    async def _exchange(
        self, message: memoryview, turn: int, answer_bytes: int, answer: asyncio.Future[Any]
    ) -> None:
        key = next(self._keys)
        try:
            while len(message) > PIECE_BYTES:
                await self._trip(Kind.PUT, key, 0, message[:PIECE_BYTES])
                message = message[PIECE_BYTES:]
            piece, left = await self._trip(Kind.CALL, key, answer_bytes, message, turn)
            pieces = [piece]
            while left:
                piece, left = await self._trip(Kind.TAKE, key, left, memoryview(b""))
                pieces.append(piece)
            failure, result = pickle.loads(b"".join(pieces))
        except Exception as error:
            self.end(_explain(self._name, error))
            return
        self._unanswered.discard(answer)
        if failure and not answer.done():
            kind, text = failure
            answer.set_exception(kind(f"On the node {self._name}: {text}"))
        elif not answer.done():
            answer.set_result(result)

    async def _trip(
        self, kind: Kind, key: int, answer_bytes: int, sent: memoryview, turn: int = NO_TURN
    ) -> tuple[memoryview, int]:
        """One call of Ray's. Gives a piece of the answer, and the bytes that are left of that."""
        started, count = time.perf_counter(), count_parts(answer_bytes)
        method = self._actor.trip
        arguments = split(QUESTION.pack(kind, key, count, turn) + sent, count_parts(len(sent)))
        if count == 1:
            piece = await method.remote(*arguments)
        else:
            parts = method.options(num_returns=count).remote(*arguments)
            piece = b"".join(await asyncio.gather(*(part.as_future() for part in parts)))
        held, left = ANSWER.unpack_from(piece)
        self.answers += 1
        self._link.add(len(sent) + len(piece), time.perf_counter() - started - held)
        return memoryview(piece)[ANSWER.size :], left


def _explain(name: str, error: Exception) -> str:
    log.debug("Ray's account of the node %s: %s", name, error)
    if missing := re.search(r"No module named '([\w.]+)'", str(error)):
        return (
            f"The node {name} lacks the module {missing[1]}. Install the same layershift[cluster] "
            "there, and run `ray start` from that environment."
        )
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return f"The node {name} ran short of memory, and Ray ended its shards."
    if isinstance(error, ray.exceptions.RayError):
        return DIED.format(name)
    return f"A call to the node {name} failed: {error!r:.200}."


class LinkMeter:
    def __init__(self) -> None:
        self._latencies: deque[float] = deque(maxlen=16)
        self._large: deque[tuple[int, float]] = deque(maxlen=8)

    def add(self, nbytes: int, seconds: float) -> None:
        """Both ways together, and without the time that the node spent on it."""
        if nbytes <= _SMALL:
            self._latencies.append(seconds)
        elif nbytes >= LARGE:
            self._large.append((nbytes, seconds))

    def read(self) -> LinkCost:
        latency = _typical(list(self._latencies))
        return LinkCost(latency, _typical([(s - latency) / nbytes for nbytes, s in self._large]))


def _typical(samples: list[float]) -> float:
    """The lower quartile: a call that queued behind another says little about the link."""
    return max(1e-12, sorted(samples or [0])[len(samples) // 4])
