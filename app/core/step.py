"""One pass through the model, as plain data that any shard can run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .request import Sampling
from .state import Pool


@dataclass(frozen=True, slots=True)
class Pick:
    """What to do with one row of logits."""

    sampling: Sampling
    draw: float = 0.0  # the random number, from [0, 1)
    logprobs: int | None = None
    given: int | None = None  # score this token of the prompt; sample nothing
    recent: Sequence[int] = ()  # for `repeat_penalty`
    offsets: Mapping[int, float] = field(default_factory=dict)  # added to those tokens' logits
    allowed: bytes | None = None  # a grammar's, as `Matcher.allowed` gives it


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence: a chunk of its prompt, or its newest token."""

    sequence: int
    slot: int
    start: int
    tokens: Sequence[int]
    tables: tuple[Sequence[int], ...]  # a page table for each pool
    picks: tuple[Pick, ...] = ()  # for the last tokens
    guesses: int = 0  # how many of the last tokens are only guessed

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Copy(NamedTuple):
    """One page or slot onto another, in every state of a pool."""

    pool: Pool
    source: int
    target: int


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    spans: tuple[Span, ...]
    copies: tuple[Copy, ...] = ()  # made first, in order
    number: int = 0
    rewind: Step | None = None  # before all else: repeats in slots alone what was rightly guessed
    stage: Literal["model", "rewind", "guess"] = "model"
    is_probe: bool = False  # it measures a device, and is no part of serving

    @property
    def token_count(self) -> int:
        return sum(len(span.tokens) for span in self.spans)

    @property
    def picks(self) -> list[Pick]:
        return [pick for span in self.spans for pick in span.picks]
