"""Calls to the `Host` in one actor, for as long as that lives."""

from __future__ import annotations

import asyncio
import itertools
import logging
import pickle
import re
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..core.errors import ShardLostError
from ..core.tasks import Tasks
from ..shards.worker import in_thread
from .actor import ANSWER, NO_TURN, PIECE_BYTES, QUESTION, Actor, Kind, count_parts, split
from .link import LinkMeter

log = logging.getLogger("layershift")

DIED = "The node {} has died, or the process of its shards has."
_ENVIRONMENT = {"env_vars": {"RAY_worker_niceness": "0"}}  # or any other program would come first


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
            self.problem, self._killed = problem, in_thread(kill)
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
