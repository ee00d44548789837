"""A request in progress."""

from __future__ import annotations

import itertools
import secrets
import struct
import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from .request import Request
from .state import Held, Pool
from .step import Pick

_MASK = (1 << 64) - 1
_numbers = itertools.count()


class Undo(NamedTuple):
    """A way back, while a slot may have taken in wrong guesses."""

    start: int
    held: Held  # a checkpoint there
    end: int  # where the slot is


class Sequence:
    """Only the scheduler changes one."""

    def __init__(
        self,
        request: Request,
        max_tokens: int,
        banned: Iterable[int] = (),
        message_ends: Iterable[int] = (),
        scope: str = "",
    ) -> None:
        self.scope = scope  # it shares KV only with sequences of the same scope, and with pins
        self.id = next(_numbers)
        self.arrived = time.monotonic()
        self.request, self.max_tokens = request, max_tokens
        self.tokens = list(request.prompt)
        self.packed = bytearray(struct.pack(f"<{len(self.tokens)}I", *self.tokens))
        self.message_ends = [end for end in message_ends if end < len(self.tokens)]
        scored = request.echo and request.logprobs is not None
        self.answered = 0 if scored else len(self.tokens) - 1  # the next position to want logits
        self.planned = 0  # tokens that are computed, or in a step in flight
        self.last_step = -1  # the latest that its state comes from
        self.cached = 0  # tokens of the prompt that were found, not computed
        self.was_preempted = False
        self.tables: dict[Pool, list[int]] = {}  # while it runs
        self.borrowed_at = -1  # the latest step that it has reused the work of
        self.is_borrowing = False  # the pages that it writes next may still be someone else's
        self.checkpoints: dict[int, Held] = {}  # by position
        self.marks: set[int] = set()  # where it wants more
        self.matcher = request.grammar.start() if request.grammar else None
        self.allowed: bytes | None = None  # what the matcher lets come next, once that is known
        self.has_quick_grammar = False
        self.is_guessing = False  # its next step waits for a drafter
        self.guesses: list[int] = []  # for that step
        self.guess_masks: list[bytes | None] = []  # what the matcher lets follow each
        self.undo: Undo | None = None
        seed = request.sampling.seed
        self._seed = secrets.randbits(64) if seed is None or seed == -1 else seed + request.choice
        self._bias = {**request.sampling.logit_bias, **dict.fromkeys(banned, float("-inf"))}
        self._counts: Counter[int] = Counter()

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def unplanned(self) -> int:
        """Nothing follows the last token of a reply, so that one is never computed."""
        return len(self.tokens) - (self.generated == self.max_tokens) - self.planned

    @property
    def is_decoding(self) -> bool:
        return self.generated > 0 and self.unplanned <= 1

    @property
    def is_complete(self) -> bool:
        return self.answered == len(self.request.prompt) + self.max_tokens - 1

    @property
    def is_held_up(self) -> bool:
        return self.is_guessing or (self.matcher is not None and self.allowed is None)

    def lends_to(self, scope: str) -> bool:
        """Whether a sequence of that scope may reuse its KV."""
        return self.request.cache_prompt and self.scope == scope

    def accept(self, token: int) -> None:
        """Take the answer for the next position."""
        self.answered += 1
        if self.answered == len(self.tokens):
            self.tokens.append(token)
            self.packed += token.to_bytes(4, "little")
            self._counts[token] += 1
            self.allowed = None

    def pick(self, position: int) -> Pick:
        """Past its last token, the pick is the one that it would get if its guesses were right."""
        sampling, logprobs = self.request.sampling, self.request.logprobs
        if position + 1 < len(self.tokens):
            return Pick(sampling, logprobs=logprobs, given=self.tokens[position + 1])
        ahead = self.guesses[: position + 1 - len(self.tokens)]
        offsets, recent = self._bias, []
        if sampling.presence_penalty or sampling.frequency_penalty:
            offsets = offsets | {
                token: offsets.get(token, 0)
                - sampling.presence_penalty
                - n * sampling.frequency_penalty
                for token, n in (self._counts + Counter(ahead) if ahead else self._counts).items()
            }
        if sampling.repeat_penalty != 1 and sampling.repeat_last_n:
            last = -max(0, sampling.repeat_last_n)
            recent = (self.tokens[last:] + ahead)[last:]
        draw = _draw(self._seed, self.generated + len(ahead))
        allowed = self.guess_masks[len(ahead) - 1] if ahead and self.matcher else self.allowed
        return Pick(sampling, draw, logprobs, None, recent, offsets, allowed)


def _draw(seed: int, index: int) -> float:
    """SplitMix64. With no generator's state to keep, a token can be drawn again, anywhere."""
    x = (seed + (index + 1) * 0x9E3779B97F4A7C15) & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return ((x ^ x >> 31) >> 11) / (1 << 53)
