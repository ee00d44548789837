"""Continuous batching: admission, chunked prefill, decode, eviction and preemption."""

from __future__ import annotations

import time
from array import array
from collections import deque
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from ..core.batch import (
    DRAFT,
    ROLLBACK,
    Batch,
    BatchOutput,
    PageCopy,
    SamplingMetadata,
    ScheduledChunk,
)
from ..core.kv_spec import SLOTS, Capacity, KVPool
from ..core.request import Json, Token
from ..core.sequence import Sequence, SequenceStatus
from .kv.block_manager import CHECKPOINT_INTERVAL, BlockManager, Prefix
from .kv.prefix_cache import OffloadedPrefixes, PrefixCache, PrefixMatch, common_length
from .kv.transfer import LoadJob, SaveJob

_MIN_PREFILL_CHUNK = 32  # tokens; a shorter chunk spends its time reading weights
_MAX_TOKEN_GAP = 0.25  # seconds for which a prefill chunk may delay a decoding sequence
_MIN_SHARED_PREFIX = 32  # tokens that make it worth waiting for another sequence's prefill
_LISTED_REQUESTS = 32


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


@dataclass
class _BatchBuilder:
    masks: Masks
    drafts: Drafts
    chunks: dict[Sequence, ScheduledChunk] = field(default_factory=dict)
    copies: list[PageCopy] = field(default_factory=list)
    rollback_chunks: list[ScheduledChunk] = field(default_factory=list)
    rollback_copies: list[PageCopy] = field(default_factory=list)
    tokens: int = 0
    outputs: int = 0

    def build(self, step: int) -> Batch:
        undone, copies = tuple(self.rollback_chunks), tuple(self.rollback_copies)
        rollback = Batch(undone, copies, stage=ROLLBACK) if undone else None
        return Batch(tuple(self.chunks.values()), tuple(self.copies), step, rollback)


class Scheduler:
    """Decides what runs next. It owns the queue and the sequences, and never waits or does I/O.

    When pages run out, it evicts cached prefixes, then checkpoints, and then preempts the youngest
    sequence. The oldest sequence therefore always advances.
    """

    def __init__(self, capacity: Capacity, offloaded: OffloadedPrefixes | None = None) -> None:
        """Without `offloaded`, an evicted prefix is discarded and not saved."""
        self.capacity = capacity
        self.blocks = BlockManager(capacity)
        self.cache = PrefixCache(self.blocks, offloaded)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # the oldest first, including those being restored
        self.sequences: dict[int, Sequence] = {}  # both, by id
        self._offloads = offloaded is not None
        self._to_load: dict[Sequence, PrefixMatch] = {}  # admitted, but still without their pages
        self._saving: set[SaveJob] = set()  # while there are any, pages are about to come free
        self._followers: dict[Sequence, tuple[Sequence, int]] = {}  # see `_finds_leader`
        self._blocked: Sequence | None = None  # it does not fit until another sequence leaves
        self._output = SchedulerOutput()  # the one that is being built
        self._prefill_beside_decode = _MIN_PREFILL_CHUNK
        self._next_step, self._ended_step = 0, -1

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.id] = sequence
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, is_valid: bool = True) -> None:
        """Remove the sequence. If its KV is valid, add it to the prefix cache."""
        del self.sequences[sequence.id]
        if sequence.status is SequenceStatus.WAITING:
            self.waiting.remove(sequence)
            self._followers.pop(sequence, None)
        else:
            if is_valid and sequence.scheduled and sequence.request.cache_prompt:
                self.cache.insert(sequence)
            self._release(sequence)
        sequence.status = SequenceStatus.FINISHED

    def schedule(self, depth: int, masks: Masks, drafts: Drafts) -> SchedulerOutput:
        """Build the next batch, sized so that `depth` batches in flight share the work."""
        self._admit()
        builder, limit = _BatchBuilder(masks, drafts), self.capacity.step_tokens
        ready = [s for s in self.running if s.status is SequenceStatus.RUNNING]
        ready.sort(key=lambda sequence: sequence.last_step)  # so that they take turns
        decodes = [sequence for sequence in ready if sequence.is_decoding]
        prefills = [sequence for sequence in ready if not sequence.is_decoding]

        # Decode comes first, so that no prefill holds it up.
        share = -(-len(decodes) // depth)
        for sequence in decodes:
            if len(builder.chunks) < share:
                # Draft tokens leave room for the sequences after this one, and for some prefill.
                reserved = share - len(builder.chunks) - 1 + min(limit // 4, 8) * bool(prefills)
                self._schedule_chunk(builder, sequence, limit, reserved)

        budget = self._prefill_beside_decode if decodes else limit
        if depth > 1:  # short chunks fill a pipeline sooner, and drain it sooner
            backlog = sum(sequence.unscheduled for sequence in prefills)
            budget = min(budget, max(_MIN_PREFILL_CHUNK, backlog // (8 * depth)))
        limit = min(limit, builder.tokens + budget)
        for sequence in prefills:
            self._schedule_chunk(builder, sequence, limit)

        self._start_loads(builder.chunks)
        for sequence in builder.chunks:
            self.blocks.free_behind_windows(sequence)
        self._evict_ahead()
        output, self._output = self._output, SchedulerOutput()
        if builder.chunks:
            output.batch = builder.build(self._next_step)
            self._next_step += 1
        return output

    def schedule_draft(
        self, sequence: Sequence, tokens: list[int], sampling: tuple[SamplingMetadata, ...]
    ) -> Batch | None:
        """Build a batch for the graph's draft stage, or return None if there is no room.

        It may overtake other batches, since it writes only the draft's own KV.
        """
        end, capacity = sequence.scheduled + len(tokens), self.capacity
        if sequence.status is not SequenceStatus.RUNNING or sequence.unscheduled != 1:
            return None
        if self.blocks.shares_tail(sequence) or len(tokens) > capacity.step_outputs:
            return None
        if end > capacity.sequence_tokens or not self._has_spare_pages(sequence, end):
            return None
        self.blocks.allocate(sequence, end)
        return Batch((self._chunk(sequence, sequence.scheduled, tokens, sampling),), stage=DRAFT)

    def update(self, batch: Batch, output: BatchOutput) -> Iterator[tuple[Sequence, Token]]:
        """Append each sampled token to its sequence, and yield the pair.

        Draft tokens follow the sequence's last token. Each position is sampled as usual, and drafts
        are accepted up to the first mismatch. The caller may remove a sequence between two tokens.
        """
        self._ended_step = batch.step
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
                sequence.accept(token.id)
                yield sequence, token

    def record_time(self, batch: Batch, seconds: float) -> None:
        """Learn how long a prefill chunk may be while other sequences are decoding."""
        if (tokens := batch.token_count) >= _MIN_PREFILL_CHUNK:
            affordable = int(tokens * _MAX_TOKEN_GAP / seconds)
            self._prefill_beside_decode = max(_MIN_PREFILL_CHUNK, affordable)

    def abandon(self, batch: Batch) -> list[Sequence]:
        """Invalidate the KV that a failed batch was to write. Returns the sequences affected."""
        self.cache.clear(since_step=batch.step)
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

    def _admit(self) -> None:
        """Admit sequences in order of arrival, each only if its whole prompt fits."""
        for sequence in list(islice(self.waiting, self.capacity.sequences - len(self.running))):
            if sequence is self._blocked:
                break
            if sequence.last_step > self._ended_step:  # it was preempted with a batch in flight
                continue
            match = PrefixMatch()
            if sequence.request.cache_prompt:
                if self._is_behind_leader(sequence):
                    continue
                match = self.cache.lookup(sequence, self.running)
                if self._finds_leader(sequence, match):
                    continue
            if not self._fits(sequence, match):
                self._blocked = sequence
                break
            self._start(sequence, match)

    def _is_behind_leader(self, sequence: Sequence) -> bool:
        leader, position = self._followers.get(sequence, (None, 0))
        return bool(leader and leader in self.running and leader.scheduled <= position)

    def _finds_leader(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Look for a running sequence that is about to prefill the same tokens, and wait for it.

        Requests that arrive together often share a prefix. This way only one computes it.
        """
        self._followers.pop(sequence, None)
        best = match.point.position + _MIN_SHARED_PREFIX - 1
        for other in self.running:
            prompt = len(other.request.prompt)
            if other.shares_kv_with(sequence.cache_key.namespace) and other.scheduled < prompt:
                common = common_length(sequence.cache_key.tokens, other.cache_key.tokens)
                common = min(common, sequence.next_logits, prompt - 1)
                if common > best and common >= other.scheduled:
                    self._followers[sequence], best = (other, common), common
        if sequence in self._followers:
            self.blocks.want_checkpoint(*self._followers[sequence])
        return sequence in self._followers

    def _fits(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Whether its tokens fit beside the running sequences', with a page to spare for each.

        Cached pages count as free. Window pools always have room for every sequence that may run.
        """
        running = self.running
        for pool, allocator in self.blocks.pools.items():
            if not (pool.keeps_all and running and pool.pages(len(sequence.tokens))):
                continue
            wanted = sum(pool.pages(len(s.tokens)) + 1 for s in (*running, sequence))
            if (excess := wanted - allocator.count) > 1:  # unless enough of those pages are shared
                pages = [page for s in running for page in self.blocks.tables(s)[pool]]
                if match.prefix:
                    pages += match.prefix.pages[pool][: pool.page_at(match.on_device)]
                if excess - (len(pages) - len(set(pages))) > 1:
                    return False
        return True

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
        self, builder: _BatchBuilder, sequence: Sequence, limit: int, reserved: int = 0
    ) -> None:
        """Add as much of a sequence as keeps the batch within `limit` tokens and its logits."""
        blocks, start = self.blocks, sequence.scheduled
        outputs = self.capacity.step_outputs - builder.outputs
        without_logits = max(0, sequence.next_logits - start)
        end = start + min(sequence.unscheduled, limit - builder.tokens, without_logits + outputs)
        mask = builder.masks.get(sequence, b"")
        proposed = builder.drafts.get(sequence, _NO_DRAFT)
        is_running = sequence.status is SequenceStatus.RUNNING  # it may just have been preempted
        if end <= start or not is_running or mask is None or proposed is None:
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
        builder.chunks[sequence] = self._chunk(sequence, start, tokens, tuple(sampling), draft)
        builder.tokens += len(tokens)
        builder.outputs += len(sampling)
        sequence.scheduled, sequence.last_step = end, self._next_step

    def _chunk(
        self,
        sequence: Sequence,
        start: int,
        tokens: list[int],
        sampling: tuple[SamplingMetadata, ...] = (),
        draft: list[int] | tuple[()] = (),
    ) -> ScheduledChunk:
        own = self.blocks.tables(sequence)
        tables = tuple(array("i", own[pool]) for pool in self.capacity.pools)
        (slot,) = own.get(SLOTS, [0])
        return ScheduledChunk(sequence.id, slot, start, tokens, tables, sampling, draft)

    def _has_spare_pages(self, sequence: Sequence, end: int) -> bool:
        """Whether it can grow to `end` now, and still leave a page for every other sequence."""
        pools, others = self.blocks.pools.items(), len(self.running) - 1
        needs = ((self.blocks.needed(sequence, pool, end), own) for pool, own in pools)
        return all(need <= 0 or need + others <= own.available for need, own in needs)

    def _make_room(self, sequence: Sequence, end: int, in_batch: Container[Sequence]) -> bool:
        """Free the pages for `end` tokens. False means that the sequence must wait for them."""
        for pool, allocator in self.blocks.pools.items():
            while self.blocks.needed(sequence, pool, end) > allocator.available:
                if self._saving or not (self._evict(pool) or self._preempt(sequence, in_batch)):
                    return False
        return True

    def _make_room_for_slots(self, sequence: Sequence, count: int) -> bool:
        """Try to free slots for `count` copies of its state. False means that one is on its way."""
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
        """Preempt the youngest sequence to make room for `needy`, if that is possible now.

        Its KV goes to the prefix cache, and from there to host memory, so it resumes where it
        stopped. With `cache_prompt` off, it is recomputed.
        """
        youngest = self.running[-1]
        is_loading = youngest.status is SequenceStatus.RESTORING and youngest not in self._to_load
        if youngest is needy or youngest in in_batch or is_loading:
            return False
        if youngest.scheduled:
            youngest.was_preempted = True
            if youngest.request.cache_prompt:
                self.cache.insert(youngest, is_preempted=True)
        self._requeue(youngest)
        return True

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.status = SequenceStatus.WAITING
        self.waiting.appendleft(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.blocks.remove(sequence)
        self.running.remove(sequence)
        self._to_load.pop(sequence, None)
        sequence.scheduled, self._blocked = 0, None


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
