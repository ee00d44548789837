"""The batch that the scheduler is building, and the masks and drafts that go into it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..core.batch import ROLLBACK, Batch, PageCopy, ScheduledChunk
from ..core.sequence import Sequence


class DraftTokens(NamedTuple):
    """Draft tokens for one sequence's next step. They are stale once its length has changed."""

    after: int  # the sequence's length
    tokens: list[int]
    masks: list[bytes]  # with a grammar: what may follow each token


# In both, a sequence that maps to None is not ready, and sits the batch out.
Masks = Mapping[Sequence, bytes | None]
Drafts = Mapping[Sequence, DraftTokens | None]


@dataclass
class BatchBuilder:
    """Collects one batch's chunks and copies, and counts its tokens and rows of logits."""

    masks: Masks
    drafts: Drafts
    chunks: dict[Sequence, ScheduledChunk] = field(default_factory=dict)
    copies: list[PageCopy] = field(default_factory=list)
    rollback_chunks: list[ScheduledChunk] = field(default_factory=list)
    rollback_copies: list[PageCopy] = field(default_factory=list)
    tokens: int = 0
    outputs: int = 0
    source_step: int | None = None  # as in `Batch`

    def add(self, sequence: Sequence, chunk: ScheduledChunk) -> None:
        self.chunks[sequence] = chunk
        self.tokens += len(chunk.input)
        self.outputs += len(chunk.sampling)

    def build(self, step: int, stop_ids: tuple[int, ...]) -> Batch:
        undone, restores = tuple(self.rollback_chunks), tuple(self.rollback_copies)
        rollback = Batch(undone, restores, stage=ROLLBACK) if undone else None
        chunks, copies = tuple(self.chunks.values()), tuple(self.copies)
        return Batch(
            chunks, copies, step, rollback, source_step=self.source_step, stop_ids=stop_ids
        )
