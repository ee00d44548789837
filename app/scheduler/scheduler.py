"""Continuous batching: admission, chunked prefill, decode, eviction and preemption."""

from __future__ import annotations

import time
from array import array
from collections import deque
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from ..core.batch import (
    DRAFT,
    Batch,
    BatchBuilder,
    BatchOutput,
    ChunkInput,
    SamplingMetadata,
    ScheduledChunk,
)
from ..core.kv_spec import SLOTS, Capacity, KVPool, PageMoves
from ..core.request import NO_TOKEN, Json, Sampling, Token
from ..core.sequence import Sequence, SequenceLimit, SequenceStatus
from .admission import Admission
from .chunking import ChunkSizer
from .kv.block_manager import CHECKPOINT_INTERVAL, BlockManager, Prefix
from .kv.demand import Demand, measure_demand
from .kv.prefix_cache import OffloadedPrefixes, PrefixCache, PrefixMatch
from .kv.transfer import LoadJob, SaveJob
from .overlap import PendingTokens

_LISTED_REQUESTS = 32
_GREEDY = SamplingMetadata(Sampling(temperature=0))


class DraftTokens(NamedTuple):
    """Draft tokens for one sequence's next step. They are stale once its length has changed."""

    after: int  # the sequence's length
    tokens: list[int]
    masks: list[bytes]  # with a grammar: what may follow each token


# In both, a sequence that maps to None is not ready, and sits the batch out.
Masks = Mapping[Sequence, bytes | None]
Drafts = Mapping[Sequence, DraftTokens | None]


@dataclass
class SchedulerOutput:
    """What the engine loop is to do next. It reports each batch and each job back."""

    batch: Batch | None = None
    admitted: list[Sequence] = field(default_factory=list)
    saves: list[SaveJob] = field(default_factory=list)
    loads: list[LoadJob] = field(default_factory=list)


class Scheduler:
    """Decides what runs next. It owns the queue and the sequences, and never waits or does I/O.

    When pages run out, it evicts cached prefixes, then checkpoints, and then preempts the youngest
    sequence. The oldest sequence therefore always advances.
    """

    def __init__(
        self,
        capacity: Capacity,
        offloaded: OffloadedPrefixes | None = None,
        stop_ids: Collection[int] = (),
        limit: SequenceLimit | None = None,
    ) -> None:
        """Without `offloaded`, an evicted prefix is discarded and not saved."""
        self.capacity, self.limit = capacity, limit or SequenceLimit(capacity.sequence_tokens)
        self.blocks = BlockManager(capacity)
        self.cache = PrefixCache(self.blocks, offloaded)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # the oldest first, including those being restored
        self.sequences: dict[int, Sequence] = {}  # both, by id
        self._offloads = offloaded is not None
        self._to_load: dict[Sequence, PrefixMatch] = {}  # admitted, but still without their pages
        self._saving: set[SaveJob] = set()  # while there are any, pages are about to come free
        self._admission = Admission(self.blocks, self.cache, self.running)
        self._pending = PendingTokens(self.blocks.has_slots, stop_ids)
        self._output = SchedulerOutput()  # the one that is being built
        self._chunks = ChunkSizer(capacity)
        self._next_step, self._ended_step = 0, -1

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.id] = sequence
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, is_valid: bool = True) -> None:
        """Remove the sequence. If its KV is valid, add it to the prefix cache."""
        del self.sequences[sequence.id]
        if sequence.status is SequenceStatus.WAITING:
            self.waiting.remove(sequence)
            self._admission.forget(sequence)
        else:
            if is_valid and sequence.scheduled and sequence.request.cache_prompt:
                self.cache.insert(sequence)
            self._release(sequence)
        sequence.status = SequenceStatus.FINISHED

    def schedule(self, depth: int, masks: Masks, drafts: Drafts) -> SchedulerOutput:
        """Build the next batch, sized so that `depth` batches in flight share the work."""
        if self.waiting:
            first = list(islice(self.waiting, self.capacity.sequences - len(self.running)))
            longest = self.capacity.sequence_tokens
            for sequence, match in self._admission.select(first, self._ended_step, longest):
                self._start(sequence, match)
        builder, limit = BatchBuilder[Sequence](), self.capacity.step_tokens
        add_chunk = partial(self._schedule_chunk, builder, masks, drafts)
        ready = [s for s in self.running if s.status is SequenceStatus.RUNNING]
        ready.sort(key=lambda sequence: sequence.last_step)  # so that they take turns
        decodes: list[Sequence] = []
        prefills: list[Sequence] = []
        for sequence in ready:
            is_decode = sequence.is_decoding or sequence in self._pending
            (decodes if is_decode else prefills).append(sequence)

        # Decode comes first, so that no prefill holds it up.
        share = -(-len(decodes) // depth)
        for sequence in decodes:
            if len(builder.chunks) < share and sequence.unscheduled:
                # Draft tokens leave room for the sequences after this one, and for some prefill.
                reserved = share - len(builder.chunks) - 1 + min(limit // 4, 8) * bool(prefills)
                add_chunk(sequence, limit, reserved)
        # A token from a step that is still in the pipeline would hold up the whole batch.
        self._schedule_pending(builder, share, up_to_step=self._next_step - depth)

        budget = self._chunks.budget(prefills, bool(decodes), depth)
        limit = min(limit, builder.tokens + budget)
        for sequence in prefills:
            add_chunk(sequence, limit)
        if not builder.chunks:
            self._schedule_pending(builder, share, up_to_step=self._next_step)

        self._start_loads(builder.chunks)
        for sequence in builder.chunks:
            self.blocks.free_behind_windows(sequence)
        self._evict_ahead()
        output, self._output = self._output, SchedulerOutput()
        if builder.chunks:
            output.batch = builder.build(self._next_step, self._pending.stop_ids)
            self._next_step += 1
        return output

    def schedule_drafts(
        self, inputs: Mapping[Sequence, list[int]], outputs: int, passes: int, advance: int
    ) -> list[Batch]:
        """Build as few batches for the graph's draft stage as hold these inputs, each of which
        starts at its sequence's last token. A sequence that has no room is left out.

        They may overtake other batches, since they write only the draft's own KV.
        """
        capacity, chunks = self.capacity, []
        for sequence, tokens in inputs.items():
            start = sequence.scheduled
            end = start + len(tokens) + (passes - 1) * advance
            if sequence.status is not SequenceStatus.RUNNING or sequence.unscheduled != 1:
                continue
            if self.blocks.shares_tail(sequence):
                continue
            if len(tokens) <= capacity.step_outputs and self._has_spare_pages(sequence, end):
                self.blocks.allocate(sequence, end)
                chunks.append(self._chunk(sequence, start, tokens, (_GREEDY,) * outputs))
        size = capacity.step_outputs // max((len(chunk.input) for chunk in chunks), default=1)
        parts = (tuple(chunks[at : at + size]) for at in range(0, len(chunks), size))
        return [Batch(part, stage=DRAFT, passes=passes, advance=advance) for part in parts]

    def offer_tokens(self, batch: Batch) -> None:
        """Let later batches take the tokens that this one samples, before `update` gets them."""
        self._pending.add(batch, self.sequences)

    @property
    def gains_from_overlap(self) -> bool:
        """Whether one more batch should be in flight than there are shards to work on it."""
        return self._pending.pays(self.running)

    def update(self, batch: Batch, output: BatchOutput) -> Iterator[tuple[Sequence, Token]]:
        """Append each sampled token to its sequence, and yield the pair.

        Draft tokens follow the sequence's last token. Each position is sampled as usual, and drafts
        are accepted up to the first mismatch. The caller may remove a sequence between two tokens.
        """
        self._ended_step = batch.step
        self._pending.end_step(batch.step)
        for chunk, tokens in zip(batch.chunks, output.tokens, strict=True):
            first_draft = chunk.end - len(chunk.draft)
            for position, token in enumerate(tokens, chunk.end - len(tokens)):
                sequence = self.sequences.get(chunk.sequence)
                if not sequence or position != sequence.next_logits:
                    break
                if position >= first_draft:
                    is_accepted = sequence.tokens[position] == chunk.draft[position - first_draft]
                    # A sequence that was preempted meanwhile has lost its drafts' KV.
                    if not (is_accepted and sequence.scheduled == position):
                        break
                    sequence.scheduled += 1
                if token.id != NO_TOKEN:
                    sequence.accept(token.id)
                if was_pending := sequence.is_ahead and position + 1 == sequence.scheduled:
                    # If the reply ends here, its KV counts as it would without overlap, unless
                    # recurrent state has gone further.
                    sequence.is_ahead = False
                    sequence.scheduled += self._pending.changes_state(token.id)
                yield sequence, token
                if was_pending and sequence.status is SequenceStatus.RUNNING:
                    sequence.scheduled = position + 2

    def record_time(self, batch: Batch, seconds: float) -> None:
        """Learn how long a prefill chunk may be while other sequences are decoding."""
        self._chunks.record_time(batch.token_count, seconds)

    def abandon(self, batch: Batch) -> list[Sequence]:
        """Invalidate the KV that a failed batch was to write. Returns the sequences affected."""
        self.cache.clear(since_step=batch.step)
        self._pending.end_step(batch.step)
        for job in self._saving:
            job.is_invalid |= job.prefix.last_step >= batch.step
        own = {chunk.sequence for chunk in batch.chunks}
        return [s for s in self.sequences.values() if s.id in own or s.reused_step >= batch.step]

    def preempt_all(self) -> None:
        """Start over after the devices have lost their KV. No batch or job may be in flight."""
        for sequence in self.running[::-1]:
            sequence.was_preempted = True
            self._requeue(sequence)
        self.cache.clear()
        self._ended_step = self._next_step - 1

    def set_limit(self, tokens: int) -> list[Sequence]:
        """Change the longest sequence. Returns those that are too long already, which must end."""
        self.limit.tokens = tokens
        return [sequence for sequence in self.sequences.values() if not sequence.limit_to(tokens)]

    def demand(self) -> Demand:
        """What the sequences ask of the pool."""
        return measure_demand(self.blocks, self.running, self.waiting, self._admission.blocked)

    def shed(self, capacity: Capacity, may_preempt: bool) -> list[SaveJob] | None:
        """Take one step toward using no more pages than `capacity` has, and return its save jobs.

        None means that it is done. Cached prefixes go first. Only with `may_preempt`, for which no
        batch or job may be in flight, do checkpoints and then the youngest sequences follow.
        """
        if not (pool := self.blocks.overfull_pool(capacity)):
            return None
        if not may_preempt:
            if not self._evict_prefix():
                return None
        elif not self._evict(pool):
            # One that is too long for the pool would have to wait in any case.
            too_long = (s for s in self.running if len(s.tokens) > capacity.sequence_tokens)
            self._preempt_now(next(too_long, self.running[-1]))
        saves, self._output.saves = self._output.saves, []
        return saves

    def resize(self, capacity: Capacity, moves: PageMoves) -> None:
        """Take on a capacity that every shard has room for. No batch or job may be in flight.

        `moves` are from `BlockManager.plan_moves`, and the shards have made them.
        """
        self.blocks.resize(capacity, moves, self.cache.prefixes)
        self.capacity = capacity
        for sequence in self.running[::-1]:  # those that fit by their pages, but not by length
            if len(sequence.tokens) > capacity.sequence_tokens:
                self._preempt_now(sequence)
        self._admission.unblock()

    def start_save(self, prefix: Prefix) -> SaveJob:
        """Make a job that takes over the references to a prefix's pages."""
        self._saving.add(job := SaveJob(prefix))
        return job

    def finish_save(self, job: SaveJob) -> None:
        self._saving.remove(job)

    def finish_load(self, job: LoadJob, is_loaded: bool) -> None:
        """Let the job's sequence run or, if the load failed, look for another prefix."""
        self.blocks.free(job.pages)
        if (sequence := job.sequence).status is not SequenceStatus.RESTORING:
            return
        if is_loaded:
            sequence.status, sequence.scheduled = SequenceStatus.RUNNING, job.point.position
        else:
            self._requeue(sequence)

    def status(self) -> Json:
        """Count the sequences, and describe those that run or are near the queue's head."""
        listed = islice(chain(self.running, self.waiting), _LISTED_REQUESTS)
        return {
            "sequences": {"running": len(self.running), "waiting": len(self.waiting)},
            "requests": list(map(_describe, listed)),
        }

    def _start(self, sequence: Sequence, match: PrefixMatch) -> None:
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._output.admitted.append(sequence)
        self.blocks.add(sequence, match.point.position, match.fork)
        self.cache.touch(match)
        if not sequence.was_preempted:
            sequence.cached = match.point.position
        sequence.status = SequenceStatus.RESTORING if match.snapshot else SequenceStatus.RUNNING
        if match.snapshot:
            self._to_load[sequence] = match
        if prefix := match.prefix:
            sequence.reused_step = prefix.last_step
            sequence.last_step = max(sequence.last_step, prefix.last_step)
            if match.snapshot:
                self.blocks.reuse_full_pages(sequence, prefix, match.on_device)
            else:
                self.blocks.reuse(sequence, prefix, match.point)
                sequence.scheduled = match.point.position

    def _start_loads(self, in_batch: Container[Sequence]) -> None:
        for sequence, match in list(self._to_load.items()):
            position = match.point.position
            if sequence in self._to_load and self._make_room(sequence, position, in_batch):
                del self._to_load[sequence]
                self.blocks.allocate(sequence, position)
                self._output.loads.append(job := LoadJob.of(sequence, match, self.blocks))
                self.blocks.share(job.pages)  # the sequence may leave while the job runs

    def _schedule_chunk(
        self,
        builder: BatchBuilder[Sequence],
        masks: Masks,
        drafts: Drafts,
        sequence: Sequence,
        limit: int,
        reserved: int = 0,
    ) -> None:
        """Add as much of a sequence as keeps the batch within `limit` tokens and its logits."""
        blocks, start = self.blocks, sequence.scheduled
        outputs = self.capacity.step_outputs - builder.outputs
        without_logits = max(0, sequence.next_logits - start)
        end = start + min(sequence.unscheduled, limit - builder.tokens, without_logits + outputs)
        mask = masks.get(sequence, b"")
        proposed = drafts.get(sequence, _NO_DRAFT)
        is_running = sequence.status is SequenceStatus.RUNNING  # it may just have been preempted
        if end <= start or not is_running or mask is None or proposed is None:
            return
        if end > self.capacity.sequence_tokens:  # it waits for the pool to grow
            return
        draft: list[int] = []
        if sequence.is_decoding and proposed.after == len(sequence.tokens):
            room = min(limit - builder.tokens, outputs) - reserved - 1
            # Draft tokens must not carry the sequence past a position that needs a checkpoint.
            draft = proposed.tokens[: max(0, min(room, -end % CHECKPOINT_INTERVAL))]
        due = blocks.checkpoints_due(sequence, start, end)
        if blocks.has_slots:  # recurrent state can be copied only between two batches
            end = min([end, *(position for position in due if position > start)])
            due = [start] if start in due else []
            if not self._make_room_for_slots(sequence, len(due) + bool(draft)):
                return
        if not self._make_room(sequence, end, builder.chunks):
            return
        if not self._has_spare_pages(sequence, end + len(draft)):
            draft = []

        if rollback := blocks.take_rollback(sequence):
            copy, back = rollback
            builder.rollback_copies.append(copy)
            builder.rollback_chunks.append(self._chunk(sequence, back, sequence.tokens[back:start]))
        builder.copies += blocks.allocate(sequence, end + len(draft))
        for position in due:
            builder.copies += blocks.checkpoint(sequence, position)
        blocks.defer_checkpoints(sequence, start, end)
        if draft and blocks.has_slots:
            if blocks.pools[SLOTS].available:
                builder.copies += blocks.prepare_rollback(sequence, end + len(draft))
            else:
                draft = []

        sampling = []
        for position in range(max(start, sequence.next_logits), end + len(draft)):
            drafted = draft[: max(0, position + 1 - end)]
            allowed = proposed.masks[len(drafted) - 1] if drafted and mask else mask or None
            sampling.append(sequence.sampling_metadata(position, drafted, allowed))
        tokens = sequence.tokens[start:end] + draft
        builder.add(sequence, self._chunk(sequence, start, tokens, tuple(sampling), draft))
        sequence.scheduled, sequence.last_step = end, self._next_step

    def _schedule_pending(
        self, builder: BatchBuilder[Sequence], share: int, up_to_step: int
    ) -> None:
        """Add decode steps on pending tokens, until the batch has `share` sequences.

        Such a step may turn out to be in vain, so it evicts nothing and takes no checkpoint. A
        sequence that needs either waits for its token.
        """
        if not self._pending:
            return
        capacity, blocks = self.capacity, self.blocks
        room = min(capacity.step_tokens - builder.tokens, capacity.step_outputs - builder.outputs)
        share = min(share, len(builder.chunks) + room)
        for sequence, token in self._pending.oldest(up_to_step):
            start, end = sequence.scheduled, sequence.scheduled + 1
            if len(builder.chunks) >= share or blocks.checkpoints_due(sequence, start, end):
                continue
            if self._has_spare_pages(sequence, end):
                self._pending.remove(sequence)
                sequence.is_ahead, sequence.last_step = True, self._next_step
                builder.copies += blocks.allocate(sequence, end)
                sampling = (sequence.sampling_metadata(start, [], None),)
                builder.add(sequence, self._chunk(sequence, start, token, sampling))
                builder.source_step = token.step

    def _chunk(
        self,
        sequence: Sequence,
        start: int,
        tokens: ChunkInput,
        sampling: tuple[SamplingMetadata, ...] = (),
        draft: list[int] | tuple[()] = (),
    ) -> ScheduledChunk:
        own = self.blocks.tables(sequence)
        tables = tuple(array("i", own[pool]) for pool in self.capacity.pools)
        (slot,) = own.get(SLOTS, [0])
        return ScheduledChunk(sequence.id, slot, start, tokens, tables, sampling, draft)

    def _has_spare_pages(self, sequence: Sequence, end: int) -> bool:
        """Whether it can grow to `end` now, and still leave a page for every other sequence."""
        if end > self.capacity.sequence_tokens:
            return False
        pools, others = self.blocks.pools.items(), len(self.running) - 1
        for pool, own in pools:
            if (
                need := self.blocks.needed(sequence, pool, end)
            ) > 0 and need + others > own.available:
                return False
        return True

    def _make_room(self, sequence: Sequence, end: int, in_batch: Container[Sequence]) -> bool:
        """Free the pages for `end` tokens. False means that the sequence must wait for them."""
        for pool, allocator in self.blocks.pools.items():
            while self.blocks.needed(sequence, pool, end) > allocator.available:
                if self._saving or not (self._evict(pool) or self._preempt(sequence, in_batch)):
                    return False
        return True

    def _make_room_for_slots(self, sequence: Sequence, count: int) -> bool:
        """Try to free slots for `count` copies of the sequence's recurrent state.

        Returns False if the sequence should wait, because a save job is about to free a slot.
        """
        blocks, slots = self.blocks, self.blocks.pools[SLOTS]
        spare = blocks.has_rollback(sequence)  # that slot is about to be freed
        while count and blocks.needed(sequence, SLOTS, 1) + count > slots.available + spare:
            if self._saving:
                return False
            if not self._evict(SLOTS, leave=1):  # a copy is not worth anyone's last checkpoint
                break
        return True

    def _evict_ahead(self) -> None:
        """Start to evict before a running sequence has to wait for a page."""
        wanted = 2 * len(self.running)
        while not self._saving and any(
            pool is not SLOTS and allocator.available < min(wanted, allocator.count // 8)
            for pool, allocator in self.blocks.pools.items()
        ):
            if not self._evict_prefix():
                return

    def _evict(self, pool: KVPool, leave: int = 0) -> bool:
        return self._evict_prefix() or (not pool.keeps_all and self.blocks.evict_checkpoint(leave))

    def _evict_prefix(self) -> bool:
        """Offload or discard the least recently used prefix, if there is one."""
        if not (prefix := next(iter(self.cache.prefixes), None)):
            return False
        if self._offloads and not self.cache.is_covered(prefix, self.running):
            self._output.saves.append(self.start_save(self.cache.take(prefix)))
        else:
            self.cache.discard(prefix)
        return True

    def _preempt(self, needy: Sequence, in_batch: Container[Sequence]) -> bool:
        """Preempt the youngest sequence to make room for `needy`, if that is possible now."""
        youngest = self.running[-1]
        is_loading = youngest.status is SequenceStatus.RESTORING and youngest not in self._to_load
        if youngest is needy or youngest in in_batch or is_loading or youngest.is_ahead:
            return False
        self._preempt_now(youngest)
        return True

    def _preempt_now(self, sequence: Sequence) -> None:
        """Put a sequence back in the queue.

        Its KV goes to the prefix cache, and from there to host memory, so it resumes where it
        stopped. With `cache_prompt` off, it is recomputed.
        """
        if sequence.scheduled:
            sequence.was_preempted = True
            if sequence.request.cache_prompt:
                self.cache.insert(sequence, is_preempted=True)
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.status = SequenceStatus.WAITING
        self.waiting.appendleft(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.blocks.remove(sequence)
        self.running.remove(sequence)
        self._to_load.pop(sequence, None)
        self._pending.remove(sequence)
        self._admission.unblock()
        sequence.scheduled, sequence.is_ahead = 0, False


_NO_DRAFT = DraftTokens(0, [], [])


def _describe(sequence: Sequence) -> Json:
    prompt, state = len(sequence.request.prompt), sequence.status.value
    if sequence.status is SequenceStatus.RUNNING:
        state = "decode" if sequence.is_decoding else "prefill"
    return {
        "id": sequence.id,
        "state": state,
        "prompt_tokens": prompt,
        "cached_tokens": sequence.cached,
        "computed_tokens": max(0, min(sequence.scheduled, prompt) - sequence.cached),
        "generated_tokens": sequence.generated,
        "seconds": round(time.monotonic() - sequence.arrived, 1),
    }
