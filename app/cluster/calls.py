"""Calls to a `Host` in a Ray actor. They begin there in the order in which they were made."""

from __future__ import annotations

import asyncio
import itertools
import logging
import pickle
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..core.errors import EngineError, LayershiftError, ShardLostError
from ..shards.worker import in_thread
from .host import Host
from .link import LinkMeter

log = logging.getLogger("layershift")

# Ray sends values of up to 100 KiB with the call. Larger ones go through its object store, which
# takes several times as long, so messages travel in parts.
_PART_BYTES = 96 << 10
_ENVIRONMENT = {"env_vars": {"RAY_worker_niceness": "0"}}  # or any other program would come first


class _Actor:
    def __init__(self) -> None:
        self._host = Host()
        self._next = 0
        self._turns: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)

    async def call(self, number: int, count: int, *parts: bytes) -> bytes | list[bytes]:
        """Answers in `count` parts. Ray keeps no order among the calls of an async actor."""
        arrived = time.perf_counter()
        if number != self._next:
            await self._turns[number].wait()
        self._next += 1
        if following := self._turns.pop(self._next, None):
            following.set()
        result, failure = None, None
        try:
            name, arguments = pickle.loads(b"".join(parts))
            result = await getattr(self._host, name)(*arguments)
        except (LayershiftError, MemoryError) as error:
            failure = MemoryError if isinstance(error, MemoryError) else type(error), str(error)
        except Exception as error:
            log.exception("A call failed.")
            failure = EngineError, repr(error)
        answer = pickle.dumps((time.perf_counter() - arrived, failure, result), 5)
        return answer if count == 1 else _split(answer, count)


class Connection:
    """To one actor, for as long as that lives."""

    def __init__(self, name: str, ray_id: str, link: LinkMeter) -> None:
        self.problem: str | None = None  # once it has ended
        self._name, self._link = name, link
        self._numbers = itertools.count()
        self._unanswered: set[asyncio.Future[Any]] = set()
        # It claims none of Ray's resources, and so sees all the node's GPUs as they are numbered.
        actor: Any = ray.remote(_Actor).options(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(ray_id, soft=False),
            runtime_env=_ENVIRONMENT,
            enable_task_events=False,
        )
        self._actor = actor.remote()

    def call(self, name: str, *arguments: object, answer_bytes: int = 0) -> asyncio.Future[Any]:
        """Sent at once. `answer_bytes` is a guess, on which only the speed depends."""
        if self.problem:
            raise ShardLostError(self.problem)
        started, message = time.perf_counter(), pickle.dumps((name, arguments), 5)
        parts, count = _split(message, _parts(len(message))), _parts(answer_bytes)
        method = self._actor.call.options(num_returns=count) if count > 1 else self._actor.call
        sent = method.remote(next(self._numbers), count, *parts)
        answer = asyncio.get_running_loop().create_future()
        self._unanswered.add(answer)
        arrival = asyncio.gather(*(ref.as_future() for ref in (sent if count > 1 else [sent])))
        arrival.add_done_callback(partial(self._receive, answer, started, len(message)))
        return answer

    def end(self, problem: str) -> asyncio.Future[None]:
        """Fail what is unanswered. The result tells when Ray has been told to end the actor."""

        def kill() -> None:
            with suppress(ray.exceptions.RayError):  # the cluster is gone too
                ray.kill(self._actor)

        if not self.problem:
            self.problem, self._killed = problem, in_thread(kill)
        while self._unanswered:
            if not (answer := self._unanswered.pop()).done():
                answer.set_exception(ShardLostError(problem))
        return self._killed

    def _receive(
        self,
        answer: asyncio.Future[Any],
        started: float,
        sent_bytes: int,
        arrival: asyncio.Future[Sequence[bytes]],
    ) -> None:
        if error := arrival.exception():
            self.end(_explain(self._name, error))
            return None
        self._unanswered.discard(answer)
        if answer.done():
            return None
        held, failure, result = pickle.loads(message := b"".join(arrival.result()))
        self._link.add(sent_bytes + len(message), time.perf_counter() - started - held)
        if failure:
            kind, text = failure
            return answer.set_exception(kind(f"On the node {self._name}: {text}"))
        return answer.set_result(result)


def _parts(nbytes: int) -> int:
    return nbytes // _PART_BYTES + 1


def _split(message: bytes, count: int) -> list[bytes]:
    size = -(-len(message) // count)
    return [message[index * size : (index + 1) * size] for index in range(count)]


def _explain(name: str, error: BaseException) -> str:
    log.debug("Ray's account of the node %s: %s", name, error)
    if missing := re.search(r"No module named '([\w.]+)'", str(error)):
        return (
            f"The node {name} lacks the module {missing[1]}. Install the same layershift[cluster] "
            "there, and run `ray start` from that environment."
        )
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return f"The node {name} ran short of memory, and Ray ended its shards."
    return f"The node {name} has died, or the process of its shards has."
