"""N-gram lookup: draft tokens from a sequence's own context, at next to no cost."""

from __future__ import annotations

from typing import NamedTuple

from ...core.sequence import Sequence


class NgramKind(NamedTuple):
    length: int  # of the match
    earned: int  # the most draft tokens that it may give
    chance: float  # that each is right, until that has been measured


NGRAMS = NgramKind(2, 2, 0.5), NgramKind(3, 4, 0.6), NgramKind(4, 8, 0.7), NgramKind(8, 15, 0.85)


class Match(NamedTuple):
    kind: NgramKind
    tokens: list[int]  # what followed it


def look_up(sequence: Sequence) -> Match | None:
    """Find where the longest n-gram at the sequence's end last occurred before.

    A longer match ends no later than a shorter one, so the searches together are one pass.
    """
    packed, found = sequence.cache_key.tokens, None
    end = len(packed) - 4
    for kind in NGRAMS:
        tail = packed[-4 * kind.length :]
        while (at := packed.rfind(tail, 0, end)) > 0 and at % 4:
            end = at + len(tail) - 1  # the match straddles tokens, so look further back
        if at < 0:
            break
        end, found = at + len(tail), kind
        following = sequence.tokens[end // 4 : end // 4 + kind.earned]
    if not found:
        return None
    return Match(found, (following * found.earned)[: found.earned])  # a short cycle repeats
