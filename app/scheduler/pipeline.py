"""The decode loop: plan a step, pass it through the shards, commit it. Several are in flight."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from ..core.errors import EngineError, LayershiftError, ShardLostError, UnavailableError
from ..core.layout import Layout
from ..core.request import NO_TOKEN, Chunk, Token
from ..core.sequence import Sequence
from ..core.shard import Shard
from ..core.speed import Load
from ..core.state import SLOTS, Pool
from ..core.step import Step
from ..decoding.reply import Reply
from .masks import Masks
from .scheduler import Scheduler
from .speculation import Speculation

log = logging.getLogger("layershift")

_NOT_NUMBERS = "The model's logits are not numbers. Its file may be damaged: get another copy."


class Pipeline:
    def __init__(self, scheduler: Scheduler, shards: list[Shard], layout: Layout) -> None:
        self.scheduler, self.shards, self.layout = scheduler, shards, layout
        self.problem: str | None = None  # why the latest step failed, if it did
        self.is_interrupted = False  # a shard is lost: no step leaves until `resume`
        self.outage: str | None = None  # why there is no use in waiting for that
        self.watchers: list[Callable[[Step], None]] = []  # told of each step that has ended
        self.speculation: Speculation | None = None
        self.on_failure: Callable[[int], None] = lambda step_number: None
        self.written: dict[Pool, set[int]] = {}  # during a move: the pages that it has yet to copy
        self.copying = asyncio.Lock()  # held while state is read or written outside a step
        self._replies: dict[int, Reply] = {}
        self._in_flight: dict[Step, asyncio.Task[None]] = {}
        self._masks = Masks(self.dispatch, self._refuse)
        self._paused = self._is_closed = False
        scheduler.on_admitted = lambda sequence: self._replies[sequence.id].start()

    async def stream(self, sequence: Sequence, reply: Reply) -> AsyncGenerator[Chunk, None]:
        """It runs from the first read until it is closed."""
        self.submit(sequence, reply)
        try:
            while not (chunk := await reply.read()).finish_reason:
                yield chunk
            yield chunk
        finally:
            self.cancel(sequence)

    def submit(self, sequence: Sequence, reply: Reply) -> None:
        if self._is_closed:
            raise UnavailableError("The engine is closed.")
        if self.outage:
            raise ShardLostError(self.outage)
        if sequence.is_complete:
            return reply.finish("length")
        self._replies[sequence.id] = reply
        self.scheduler.add(sequence)
        if sequence.matcher:
            self._masks.update(sequence)
        # Soon, not now: requests that arrive together then share a step.
        asyncio.get_running_loop().call_soon(self.dispatch)
        return None

    def cancel(self, sequence: Sequence) -> None:
        if sequence.id in self._replies:
            self._drop(sequence)
            self.dispatch()

    def load(self) -> Load | None:
        """Of the steps in flight, if there are any."""
        return Load.of_traffic(self._in_flight) if self._in_flight else None

    def note_written(self, pool: Pool, pages: Iterable[int]) -> None:
        """Called after the write, so a copy that raced with it is always made again."""
        if self.written:
            self.written[pool].update(pages)

    async def settled(self, up_to_step: float = math.inf) -> None:
        """Wait for the steps that are in flight now."""
        if flights := [task for s, task in self._in_flight.items() if s.number <= up_to_step]:
            await asyncio.wait(flights)

    @asynccontextmanager
    async def drained(self, timeout: float) -> AsyncIterator[None]:
        """No step is in flight inside this."""
        self._paused = True
        try:
            flights = self._in_flight.values()
            if flights and (await asyncio.wait(flights, timeout=timeout))[1]:
                raise TimeoutError
            yield
        finally:
            self._paused = False
            self.dispatch()

    def give_up(self, outage: str) -> None:
        """End all replies, and refuse new ones until `resume`."""
        self.outage = outage
        for sequence in list(self.scheduler.sequences.values()):
            self._refuse(sequence, ShardLostError(outage))

    def resume(self, layout: Layout) -> None:
        self.layout, self.is_interrupted, self.outage = layout, False, None
        self.dispatch()

    async def close(self, patience: float = 0) -> None:
        """Steps in flight get `patience` seconds to end, and so leave their state fit to save."""
        self._is_closed = True
        for sequence in list(self.scheduler.sequences.values()):
            self._refuse(
                sequence, UnavailableError("The engine was closed before this reply ended.")
            )
        if patience and self._in_flight:
            await asyncio.wait(self._in_flight.values(), timeout=patience)
        for step, task in self._in_flight.items():
            task.cancel()
            self.scheduler.abandon(step)
            self.on_failure(step.number)
        await asyncio.gather(*self._in_flight.values(), return_exceptions=True)

    def chain(self) -> list[tuple[Shard, range]]:
        return [pair for pair in zip(self.shards, self.layout.ranges, strict=True) if pair[1]]

    def dispatch(self) -> None:
        if self._paused or self._is_closed or self.is_interrupted:
            return
        chain = self.chain()
        while len(self._in_flight) < len(chain):
            if not (step := self.scheduler.plan(depth=len(chain))):
                return
            self._in_flight[step] = asyncio.create_task(self._fly(step, chain))

    async def _fly(self, step: Step, chain: list[tuple[Shard, range]]) -> None:
        """Tasks start in order and each shard answers in order, so no step overtakes another."""
        answered: dict[Sequence, Reply] = {}
        started = time.perf_counter()
        try:
            result: Any = None
            for shard, layers in chain:
                result = await shard.run(layers, step, result)
            self.problem = None
            answered = self._commit(step, result, time.perf_counter() - started)
        except ShardLostError:  # its sequences wait, to be computed again
            self.is_interrupted = True
            self.scheduler.abandon(step)
            self.on_failure(step.number)
        except Exception as error:
            self._abandon(step, error)
        if self.written:
            self._note_writes(step)
        for watcher in self.watchers:
            watcher(step)
        try:
            if self.speculation:  # as part of the flight, so that no move commits meanwhile
                await self._guess(self.speculation, answered)
        finally:
            del self._in_flight[step]
            self.dispatch()
            for reply in answered.values():
                reply.wake_reader()

    def _commit(self, step: Step, tokens: list[Token], seconds: float) -> dict[Sequence, Reply]:
        self.scheduler.timed(step, seconds)
        guessed = {span.sequence: span.guesses for span in step.spans}
        answered: dict[Sequence, Reply] = {}
        right: Counter[Sequence] = Counter()
        for sequence, token in self.scheduler.commit(step, tokens):
            reply = self._replies[sequence.id]
            if sequence not in answered:
                reply.guessed += guessed[sequence.id]
            elif guessed[sequence.id]:
                reply.accepted += 1
                right[sequence] += 1
            answered[sequence] = reply
            self._deliver(sequence, reply, token)
        for sequence in answered:
            if self.speculation and guessed[sequence.id]:
                self.speculation.checked(sequence, right[sequence], guessed[sequence.id])
            if sequence.matcher and sequence.generated and sequence.id in self._replies:
                self._masks.update(sequence)
        if self.speculation:
            self.speculation.timed(step, seconds)
        return answered

    async def _guess(self, speculation: Speculation, answered: Mapping[Sequence, Reply]) -> None:
        sequences = [s for s in answered if s.id in self.scheduler.running and s.is_decoding]
        for sequence, reply in answered.items():
            sequence.is_guessing = sequence in sequences
            reply.wake_reader()
        try:
            await speculation.guess(sequences)
        finally:
            for sequence in sequences:
                sequence.is_guessing = False

    def _note_writes(self, step: Step) -> None:
        for pool, _, target in step.copies:
            self.note_written(pool, [target])
        for span in step.spans:
            if SLOTS in self.written:
                self.note_written(SLOTS, [span.slot])
            for pool, table in zip(self.scheduler.capacity.pools, span.tables, strict=True):
                self.note_written(pool, table[pool.page_at(span.start) : pool.pages(span.end)])

    def _deliver(self, sequence: Sequence, reply: Reply, token: Token) -> None:
        reply.cached_tokens = sequence.cached
        if token.id == NO_TOKEN:
            self._fail(sequence, _NOT_NUMBERS, is_sound=False)
        elif not sequence.generated:
            reply.score(token)
            if sequence.is_complete:
                reply.finish("length")
                self._drop(sequence)
        elif reply.add(token, sequence.is_complete):
            self._drop(sequence)

    def _abandon(self, step: Step, error: Exception) -> None:
        """The step's sequences have lost their state. The others have not."""
        if isinstance(error, MemoryError):
            self.problem = f"A step ran out of memory: {error}. Lower -c or --step-tokens."
        else:
            self.problem = f"A step failed: {error}"
        log.error(self.problem, exc_info=not isinstance(error, MemoryError | LayershiftError))
        for sequence in self.scheduler.abandon(step):
            self._fail(sequence, self.problem, is_sound=False)
        self.on_failure(step.number)

    def _fail(self, sequence: Sequence, message: str, is_sound: bool = True) -> None:
        self._refuse(sequence, EngineError(message), is_sound)

    def _refuse(self, sequence: Sequence, error: Exception, is_sound: bool = True) -> None:
        reply = self._drop(sequence, is_sound)
        reply.fail(error if isinstance(error, LayershiftError) else EngineError(repr(error)))
        reply.wake_reader()

    def _drop(self, sequence: Sequence, is_sound: bool = True) -> Reply:
        self.scheduler.remove(sequence, is_sound and not self.is_interrupted)
        self._masks.forget(sequence)
        if self.speculation:
            self.speculation.forget(sequence)
        return self._replies.pop(sequence.id)
