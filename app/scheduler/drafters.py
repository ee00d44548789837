"""The drafters that run a model: a small one of its own, or DFlash beside the target's head."""

from __future__ import annotations

import asyncio
import math
from contextlib import aclosing, suppress

from ..core.errors import EngineError, LayershiftError, ShardLostError
from ..core.request import Request, Sampling, Token
from ..core.sequence import Sequence
from ..core.state import PAGE_ROWS
from ..core.step import Pick
from ..decoding.reply import Reply
from ..text.tokenizer import Tokenizer
from .pipeline import Pipeline

_GREEDY = Sampling(temperature=0)
_MOST_BEHIND = 64  # tokens that a small model may read while a step waits for its guesses
_UNSURE = math.log(0.4)  # a guess this unlikely is its last


class SmallModel:
    """Each guess is a request to a pipeline of its own, whose prefix cache makes that cheap."""

    def __init__(
        self, pipeline: Pipeline, tokenizer: Tokenizer, vocabulary: int, most: int
    ) -> None:
        self.most = most
        self._pipeline, self._tokenizer, self._vocabulary = pipeline, tokenizer, vocabulary
        self._read: dict[Sequence, range] = {}  # the tokens that it has seen of each
        self._reading: dict[Sequence, asyncio.Task[None]] = {}

    async def guess(self, sequence: Sequence, count: int) -> list[int]:
        if sequence in self._reading:
            return []
        # Of a sequence that outgrows its context it sees the end, which moves in long jumps.
        end, jump = len(sequence.tokens), self._pipeline.scheduler.capacity.sequence_tokens // 2
        if jump <= self.most:
            return []
        wanted = range(max(0, ((end + self.most) // jump - 1) * jump), end)
        read = self._read.pop(sequence, range(0))
        # Those that do not fit side by side would push each other out at every guess.
        spans = [len(each) + self.most + PAGE_ROWS for each in (*self._read.values(), wanted)]
        if self._read and sum(spans) > 2 * jump:
            return []
        self._read[sequence] = wanted
        behind = end - (read.stop if read.start == wanted.start else wanted.start)
        if behind <= _MOST_BEHIND:
            return await self._generate(sequence, wanted, count)
        self._reading[sequence] = asyncio.create_task(self._catch_up(sequence, wanted))
        return []

    def forget(self, sequence: Sequence) -> None:
        self._read.pop(sequence, None)
        if task := self._reading.pop(sequence, None):
            task.cancel()
        if not sequence.request.cache_prompt:
            self._pipeline.scheduler.cache.forget_scope(_scope_of(sequence))

    async def _catch_up(self, sequence: Sequence, tokens: range) -> None:
        with suppress(LayershiftError):  # the next guess reports it
            await self._generate(sequence, tokens, 1)
        del self._reading[sequence]

    async def _generate(self, target: Sequence, tokens: range, count: int) -> list[int]:
        prompt = target.tokens[tokens.start : tokens.stop]
        if max(prompt) >= self._vocabulary:  # padding that only the target has
            return []
        request, guesses = Request(tuple(prompt), _GREEDY, logprobs=0), []
        banned = range(len(self._tokenizer), self._vocabulary)
        sequence = Sequence(request, count, banned, scope=_scope_of(target))
        async with aclosing(
            self._pipeline.stream(sequence, Reply(request, self._tokenizer))
        ) as reply:
            async for chunk in reply:
                guesses += [token.id for token in chunk.tokens]
                if any((token.logprob or 0) < _UNSURE for token in chunk.tokens):
                    break
        return guesses


def _scope_of(target: Sequence) -> str:
    """A private sequence's draft needs the prefix cache too, so it gets a scope of its own."""
    return target.scope if target.request.cache_prompt else f"private-{target.id}"


class Block:
    """DFlash. The target's own steps keep its context up to date, so a guess is one short step."""

    def __init__(self, pipeline: Pipeline, size: int, mask: int, most: int) -> None:
        self.most = min(most, size - 1)
        self._pipeline, self._masks = pipeline, [mask] * (size - 1)

    async def guess(self, sequence: Sequence, count: int) -> list[int]:
        block, picks = [sequence.tokens[-1], *self._masks], (Pick(_GREEDY),) * len(self._masks)
        if not (step := self._pipeline.scheduler.plan_guess(sequence, block, picks)):
            return []
        shard, layers = self._pipeline.chain()[-1]
        try:
            tokens: list[Token] = await shard.run(layers, step, None)
        except ShardLostError:  # the next step meets that too
            return []
        except Exception as error:
            raise EngineError(str(error)) from error
        return [max(0, token.id) for token in tokens[:count]]

    def forget(self, sequence: Sequence) -> None:
        pass
