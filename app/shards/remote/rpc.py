"""RPC over Ray, between the server's `Connection` and the `Actor` that hosts a `NodeWorker`.

Ray sends a value of up to 100 KiB with its call, and a larger one through its object store, which
takes several times as long. So a message travels in *pieces*, one for each Ray call, and a piece in
*parts*, one for each value.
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

PIECE_BYTES = 1 << 20  # the most that other calls on the same link must wait for
_PART_BYTES = 96 << 10

# Each piece starts with a packed header, since Ray is slower with any value that is not bytes.
_REQUEST = struct.Struct("<BQHq")  # kind, message key, parts of the answer, serial number
_RESPONSE = struct.Struct("<dQ")  # seconds spent on the node, bytes left to take
_UNORDERED = -1
DIED = "The node {} has died, or the process of its shards has."
_ENVIRONMENT = {"env_vars": {"RAY_worker_niceness": "0"}}  # Ray's default is low priority
LARGE = 256 << 10  # a call of at least this many bytes measures the bandwidth
_SMALL = 32 << 10  # and one of at most this many, the latency


class _Kind(IntEnum):
    PUT = 0  # a piece of a message that is not its last
    CALL = 1
    TAKE = 2  # for the next piece of an answer


class Connection:
    """The server's calls to one actor. It owns that actor, and ends with it."""

    def __init__(self, name: str, ray_id: str, link: LinkMeter) -> None:
        """Create the actor on the node, which blocks."""
        self.problem: str | None = None  # once it has ended
        self.answers = 0  # each is a sign of life
        self._name, self._link = name, link
        self._keys, self._serials = itertools.count(), itertools.count()
        self._pending: set[asyncio.Future[Any]] = set()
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
        """Call the worker. The call runs to its end even if the caller leaves. Calls `in_order`
        begin in the order made. `answer_bytes` is an estimate, which affects only the speed."""
        if self.problem:
            raise ShardLostError(self.problem)
        message = memoryview(pickle.dumps((name, arguments), 5))
        answer, serial = asyncio.Future[Any](), next(self._serials) if in_order else _UNORDERED
        self._pending.add(answer)
        self._exchanges.spawn(self._exchange(message, serial, answer_bytes, answer))
        return answer

    def end(self, problem: str) -> Awaitable[None]:
        """Fail all pending calls. The result is ready once Ray has been told to kill the actor."""

        def kill() -> None:
            with suppress(ray.exceptions.RayError):  # the cluster is gone too
                ray.kill(self._actor)

        if not self.problem:
            self.problem, self._killed = problem, run_blocking(kill)
        self._exchanges.cancel()
        while self._pending:
            if not (answer := self._pending.pop()).done():
                answer.set_exception(ShardLostError(problem))
        return self._killed

    async def _exchange(
        self, message: memoryview, serial: int, answer_bytes: int, answer: asyncio.Future[Any]
    ) -> None:
        key = next(self._keys)
        try:
            while len(message) > PIECE_BYTES:
                await self._round_trip(_Kind.PUT, key, 0, message[:PIECE_BYTES])
                message = message[PIECE_BYTES:]
            piece, left = await self._round_trip(_Kind.CALL, key, answer_bytes, message, serial)
            pieces = [piece]
            while left:
                piece, left = await self._round_trip(_Kind.TAKE, key, left, memoryview(b""))
                pieces.append(piece)
            failure, result = pickle.loads(b"".join(pieces))
        except Exception as error:
            self.end(_explain(self._name, error))
            return
        self._pending.discard(answer)
        if failure and not answer.done():
            kind, text = failure
            answer.set_exception(kind(f"On the node {self._name}: {text}"))
        elif not answer.done():
            answer.set_result(result)

    async def _round_trip(
        self, kind: _Kind, key: int, answer_bytes: int, sent: memoryview, serial: int = _UNORDERED
    ) -> tuple[memoryview, int]:
        """Make one Ray call. Returns a piece of the answer, and how many of its bytes are left."""
        started, count = time.perf_counter(), _count_parts(answer_bytes)
        method = self._actor.trip
        arguments = _split(_REQUEST.pack(kind, key, count, serial) + sent, _count_parts(len(sent)))
        if count == 1:
            piece = await method.remote(*arguments)
        else:
            parts = method.options(num_returns=count).remote(*arguments)
            piece = b"".join(await asyncio.gather(*(part.as_future() for part in parts)))
        on_node, left = _RESPONSE.unpack_from(piece)
        self.answers += 1
        self._link.add(len(sent) + len(piece), time.perf_counter() - started - on_node)
        return memoryview(piece)[_RESPONSE.size :], left


class Actor:
    """The Ray actor on a node. It reassembles messages, and calls its `NodeWorker`."""

    def __init__(self) -> None:
        self._worker = NodeWorker()
        self._arriving: defaultdict[int, list[memoryview]] = defaultdict(list)
        self._leaving: dict[int, memoryview] = {}
        self._next_serial = 0
        self._waiting: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)

    async def trip(self, *parts: bytes) -> bytes | list[bytes]:
        arrived, piece = time.perf_counter(), memoryview(b"".join(parts))
        kind, key, count, serial = _REQUEST.unpack_from(piece)
        if kind == _Kind.TAKE:
            data = self._leaving.pop(key)
        else:
            self._arriving[key].append(piece[_REQUEST.size :])
            data = memoryview(await self._call(key, serial) if kind == _Kind.CALL else b"")
        if rest := data[PIECE_BYTES:]:
            self._leaving[key] = rest
        answer = _RESPONSE.pack(time.perf_counter() - arrived, len(rest)) + data[:PIECE_BYTES]
        return answer if count == 1 else _split(answer, count)

    async def _call(self, key: int, serial: int) -> bytes:
        """Run a call. Numbered ones begin in order, which Ray does not ensure for async actors."""
        result, failure = None, None
        if serial != _UNORDERED:
            await self._wait_for(serial)
        try:
            name, arguments = pickle.loads(b"".join(self._arriving.pop(key)))
            result = await getattr(self._worker, name)(*arguments)
        except (LayershiftError, MemoryError) as error:
            failure = MemoryError if isinstance(error, MemoryError) else type(error), str(error)
        except Exception as error:
            log.exception("A call failed.")
            failure = EngineError, repr(error)
        return pickle.dumps((failure, result), 5)

    async def _wait_for(self, serial: int) -> None:
        if serial != self._next_serial:
            await self._waiting[serial].wait()
        self._next_serial += 1
        if following := self._waiting.pop(self._next_serial, None):
            following.set()


class LinkMeter:
    """Estimates a link's latency and bandwidth from the calls that cross it anyway."""

    def __init__(self) -> None:
        self._latencies: deque[float] = deque(maxlen=16)
        self._large: deque[tuple[int, float]] = deque(maxlen=8)

    def add(self, nbytes: int, seconds: float) -> None:
        """Record a round trip: the bytes both ways, and the time without the node's own work."""
        if nbytes <= _SMALL:
            self._latencies.append(seconds)
        elif nbytes >= LARGE:
            self._large.append((nbytes, seconds))

    def read(self) -> LinkCost:
        latency = _lower_quartile(list(self._latencies))
        return LinkCost(
            latency, _lower_quartile([(s - latency) / nbytes for nbytes, s in self._large])
        )


def _count_parts(nbytes: int) -> int:
    return min(nbytes, PIECE_BYTES) // _PART_BYTES + 1


def _split(piece: bytes, count: int) -> list[bytes]:
    size = -(-len(piece) // count)
    return [piece[index * size : (index + 1) * size] for index in range(count)]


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


def _lower_quartile(samples: list[float]) -> float:
    """Prefer the fast samples: a call that queued behind another says little about the link."""
    return max(1e-12, sorted(samples or [0])[len(samples) // 4])
