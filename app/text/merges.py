"""The merges of a SentencePiece vocabulary, which lists only scores.

SentencePiece joins whichever two neighbours spell the token with the best score. So every way to
cut a token into two others is a merge. A large vocabulary has millions of cuts to try, and they are
compared here as hashes, all at once: a loop over strings takes three times as long.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from .vocabulary import NORMAL, Vocabulary

Hashes = NDArray[np.uint64]
Indexes = NDArray[np.intp]

# A text's hash is the sum of character * _BASE**position, modulo 2**64.
_BASE = 0x9E3779B97F4A7C15
_INVERSE = pow(_BASE, -1, 2**64)


def scored_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    tokens = vocabulary.tokens
    lengths = np.fromiter(map(len, tokens), np.intp, len(tokens))
    ends = np.cumsum(lengths)
    starts = ends - lengths
    characters = np.frombuffer("".join(tokens).encode("utf-32-le"), np.uint32) + np.uint64(1)

    # One running sum over all the tokens, end to end, gives the hash of any stretch.
    sums = np.zeros(len(characters) + 1, np.uint64)
    np.cumsum(characters * _powers(_BASE, len(characters)), out=sums[1:])
    rewind = _powers(_INVERSE, len(sums))

    def hashes(start: Indexes, end: Indexes) -> Hashes:
        return (sums[end] - sums[start]) * rewind[start]

    table = _Table(hashes(starts, ends))
    owners = np.repeat(np.arange(len(tokens)), lengths)
    cuts = np.arange(len(characters))
    is_normal = np.array([kind == NORMAL for kind in vocabulary.types])
    cuts = cuts[is_normal[owners] & (cuts > starts[owners])]
    found, rights = table.find(hashes(cuts, ends[owners[cuts]]))
    cuts = cuts[found]
    found, lefts = table.find(hashes(starts[owners[cuts]], cuts))
    rights, wholes = rights[found], owners[cuts[found]]

    scores = np.array(vocabulary.read_column("scores", float, 0.0), np.float64)
    # Runs of spaces share one score and grow from the left, which "longest first" reproduces.
    order = np.lexsort((-lengths[wholes], -scores[wholes]))
    texts = np.array(tokens, object)
    return list(zip(texts[lefts[order]].tolist(), texts[rights[order]].tolist(), strict=True))


class _Table:
    def __init__(self, hashes: Hashes) -> None:
        self._ids = np.argsort(hashes)
        self._sorted = hashes[self._ids]

    def find(self, hashes: Hashes) -> tuple[Indexes, Indexes]:
        """Which of `hashes` are tokens, and the ids of those."""
        order = np.argsort(hashes)  # searching in order spares the processor's cache
        places = np.empty_like(order)
        places[order] = np.searchsorted(self._sorted[:-1], hashes[order])
        found = np.flatnonzero(self._sorted[places] == hashes)
        return found, self._ids[places[found]]


def _powers(base: int, count: int) -> Hashes:
    factors = np.full(count, base, np.uint64)
    factors[:1] = 1
    return np.cumprod(factors)
