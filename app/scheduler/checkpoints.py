"""Where to keep state that cannot rewind, and which of it to give up first."""

from __future__ import annotations

from itertools import pairwise

from ..core.sequence import Sequence

INTERVAL = 1024
MOST = 8  # of one sequence
_WORTH = 16  # tokens that a checkpoint must save, as it may cost a step
_LONGEST_HEADER = 64


def essential(sequence: Sequence) -> int:
    """What the conversation's next request is sure to repeat: up to the end of the last message.
    Templates rewrite what follows, by dropping its reasoning for one."""
    last, ends = len(sequence.request.prompt) - 1, sequence.message_ends
    return ends[-1] if ends and last - ends[-1] <= _LONGEST_HEADER else last


def marks(sequence: Sequence, start: int, fork: int) -> set[int]:
    """For a sequence that resumes at `start`, and parts from all that is kept at `fork`."""
    ends = sequence.message_ends
    # The last token is computed for its logits, so regenerating resumes just before it.
    wanted = {essential(sequence), len(sequence.request.prompt) - 1}
    for position in sorted({*ends[:1], *ends[-2:], fork}):  # the system prompt; an edited message
        if position - max([start, *(mark for mark in wanted if mark < position)]) >= _WORTH:
            wanted.add(position)
    return wanted - {0}


def due(sequence: Sequence, start: int, end: int) -> list[int]:
    """The checkpoints to take from `start` up to, but not at, `end`."""
    if not sequence.request.cache_prompt:
        return []
    intervals = range(max(INTERVAL, -(-start // INTERVAL) * INTERVAL), end, INTERVAL)
    wanted = {*intervals, *(mark for mark in sequence.marks if start <= mark < end)}
    return sorted(wanted - sequence.checkpoints.keys())


def least_useful(sequence: Sequence) -> int:
    """Of those before the last message's end, the one that is closest to the one before it."""
    keep = essential(sequence)
    gaps = pairwise([0, *sorted(sequence.checkpoints)])
    return min((at == keep, at > keep, at - before, at) for before, at in gaps)[-1]
