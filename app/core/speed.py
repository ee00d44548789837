"""What it takes to predict a step's time: its load, each layer's work, and a device's speed."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .step import Step


class Load(NamedTuple):
    """The size of a step, or of all steps in flight."""

    tokens: float = 1
    sequences: float = 1
    outputs: float = 1
    context: float = 0  # the mean position of its tokens

    @classmethod
    def of(cls, steps: Iterable[Step]) -> Load:
        spans = [span for step in steps for span in step.spans]
        tokens = sum(len(span.tokens) for span in spans)
        context = sum(len(span.tokens) * (span.start + span.end) for span in spans) / (2 * tokens)
        return cls(tokens, len(spans), sum(len(span.picks) for span in spans), context)

    @classmethod
    def of_traffic(cls, steps: Collection[Step]) -> Load:
        """Without guesses, which cannot be spread over several steps as other tokens can."""
        load, guesses = cls.of(steps), sum(span.guesses for step in steps for span in step.spans)
        return load._replace(tokens=load.tokens - guesses, outputs=load.outputs - guesses)

    def shared(self, steps: float) -> Load:
        """Each of that many steps, if they divide it."""
        outputs = min(self.outputs, max(1, self.outputs / steps))
        return Load(self.tokens / steps, max(1, self.sequences / steps), outputs, self.context)


class Work(NamedTuple):
    """What one layer reads and multiplies. A product is one multiplication and its addition."""

    ops: float = 0
    step_bytes: float = 0  # of weights that every step reads
    token_products: float = 0
    output_bytes: float = 0  # of the head, which only steps with outputs read
    output_products: float = 0
    expert_bytes: float = 0
    expert_share: float = 0  # of those, for one token
    miss_seconds: float = 0  # to get all of those that are not cached
    slot_bytes: float = 0  # for each sequence
    history_bytes: float = 0  # for each sequence, and each position in sight
    history_products: float = 0  # for each token, and each position in sight
    window: float = float("inf")


@dataclass(frozen=True)
class Speed:
    bytes_per_second: float
    products_per_second: float
    op_seconds: float  # what any operation costs, however small
    hop_seconds: float  # to hand it a step and to hear back


class Link(NamedTuple):
    """What a call to a node costs, there and back, beyond the work that it asks for."""

    seconds: float
    byte_seconds: float


class Timing(NamedTuple):
    """One step on one shard."""

    load: Load
    layers: range
    seconds: float
    own_seconds: float  # less the time that other programs had the core, where that is known
