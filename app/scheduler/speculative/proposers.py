"""The proposers of draft tokens: a small draft model, DFlash and MTP heads."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Mapping
from contextlib import aclosing, suppress

from ...core.concurrency import Tasks
from ...core.errors import LayershiftError
from ...core.kv_layout import PAGE_ROWS
from ...core.request import Request, Sampling
from ...core.sequence import Sequence, SequenceStatus
from ..loop import EngineLoop
from .controller import DraftStage

_GREEDY = Sampling(temperature=0)
_MAX_CATCH_UP = 64  # tokens that a draft model may prefill while the target waits for it
_UNSURE = math.log(0.4)  # a draft ends with a token this unlikely


class DraftModelProposer:
    """Proposes with a small model, which has an engine loop of its own.

    Each draft is an ordinary request to that loop, whose prefix cache keeps the context.
    """

    def __init__(self, loop: EngineLoop, tokens: int, logits: int, max_tokens: int) -> None:
        """The tokenizer has so many `tokens`. The draft model may pad them to more `logits`."""
        self.max_tokens = max_tokens
        self._loop, self._padding = loop, range(tokens, logits)
        self._seen: dict[Sequence, range] = {}  # the positions of each that it has KV for
        self._catching_up: dict[Sequence, asyncio.Task[None]] = {}
        self._tasks = Tasks()

    async def propose(
        self, wanted: Mapping[Sequence, int], run_stage: DraftStage
    ) -> Mapping[Sequence, list[int]]:
        drafts = await asyncio.gather(*(self._draft(s, count) for s, count in wanted.items()))
        return dict(zip(wanted, drafts, strict=True))

    async def _draft(self, sequence: Sequence, count: int) -> list[int]:
        if sequence in self._catching_up or sequence.status is SequenceStatus.FINISHED:
            return []
        # Of a sequence that outgrows its context it sees a suffix, which advances in long jumps.
        end, jump = len(sequence.tokens), self._loop.scheduler.capacity.sequence_tokens // 2
        if jump <= self.max_tokens:
            return []
        wanted = range(max(0, ((end + self.max_tokens) // jump - 1) * jump), end)
        seen = self._seen.pop(sequence, range(0))
        # Sequences that do not fit side by side would evict each other at every draft.
        sizes = [len(each) + self.max_tokens + PAGE_ROWS for each in (*self._seen.values(), wanted)]
        if self._seen and sum(sizes) > 2 * jump:
            return []
        self._seen[sequence] = wanted
        behind = end - (seen.stop if seen.start == wanted.start else wanted.start)
        if behind <= _MAX_CATCH_UP:
            return await self._generate(sequence, wanted, count)
        self._catching_up[sequence] = self._tasks.spawn(self._catch_up(sequence, wanted))
        return []

    def remove(self, sequence: Sequence) -> None:
        self._seen.pop(sequence, None)
        if task := self._catching_up.pop(sequence, None):
            task.cancel()
        if not sequence.request.cache_prompt:
            self._loop.scheduler.cache.clear_namespace(_namespace_for(sequence))

    async def _catch_up(self, sequence: Sequence, positions: range) -> None:
        with suppress(LayershiftError):  # the next draft reports it
            await self._generate(sequence, positions, 1)
        del self._catching_up[sequence]

    async def _generate(self, target: Sequence, positions: range, count: int) -> list[int]:
        prompt = target.tokens[positions.start : positions.stop]
        if max(prompt) >= self._padding.stop:  # a token that only the target has
            return []
        request, draft = Request(tuple(prompt), _GREEDY, logprobs=0), []
        sequence = Sequence(request, count, self._padding, namespace=_namespace_for(target))
        async with aclosing(self._loop.generate(sequence)) as reply:
            async for chunk in reply:
                draft += [token.id for token in chunk.tokens]
                if any((token.logprob or 0) < _UNSURE for token in chunk.tokens):
                    break
        return draft


def _namespace_for(target: Sequence) -> str:
    """A draft needs the prefix cache, so with `cache_prompt` off it gets a private namespace."""
    return target.cache_key.namespace if target.request.cache_prompt else f"private-{target.id}"


class DFlashProposer:
    """Proposes a whole block with one pass of the graph's draft stage.

    The target's own batches keep the draft's KV up to date, from their hidden states.
    """

    def __init__(self, block_size: int, mask_token: int, max_tokens: int) -> None:
        self.max_tokens = min(max_tokens, block_size - 1)
        self._masks = [mask_token] * (block_size - 1)

    async def propose(
        self, wanted: Mapping[Sequence, int], run_stage: DraftStage
    ) -> Mapping[Sequence, list[int]]:
        blocks = {sequence: [sequence.tokens[-1], *self._masks] for sequence in wanted}
        return await run_stage(blocks, outputs=len(self._masks))

    def remove(self, sequence: Sequence) -> None:
        pass


class MTPProposer:
    """Proposes with the model's MTP head: a pass of the graph's draft stage for each token.

    The graph itself hands the hidden states from the model to the head, and from pass to pass.
    """

    def __init__(self, advance: int, max_tokens: int) -> None:
        self.max_tokens, self._advance = max_tokens, advance

    async def propose(
        self, wanted: Mapping[Sequence, int], run_stage: DraftStage
    ) -> Mapping[Sequence, list[int]]:
        last = {sequence: sequence.tokens[-1:] for sequence in wanted}
        return await run_stage(last, passes=max(wanted.values()), advance=self._advance)

    def remove(self, sequence: Sequence) -> None:
        pass
