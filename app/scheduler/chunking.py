"""Chunked prefill: how many prompt tokens the next batch takes."""

from __future__ import annotations

from collections.abc import Collection

from ..core.kv_spec import Capacity
from ..core.sequence import Sequence

MIN_PREFILL_CHUNK = 32  # tokens; a shorter chunk spends its time reading weights
MAX_TOKEN_GAP = 0.25  # seconds for which a prefill chunk may delay a decoding sequence


class ChunkSizer:
    """Sizes prefill chunks, so that running streams keep their pace and a pipeline stays full."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._beside_decode = MIN_PREFILL_CHUNK

    def budget(self, prefills: Collection[Sequence], has_decodes: bool, depth: int) -> int:
        """The tokens to prefill in the next batch, of which `depth` are in flight at once."""
        budget = self._capacity.step_tokens
        if has_decodes or self._is_about_to_decode(prefills):
            budget = self._beside_decode
        return min(budget, self._pipelined(prefills, depth)) if depth > 1 else budget

    def record_time(self, tokens: int, seconds: float) -> None:
        """Learn from a step how long a chunk may be while other sequences decode.

        Part of a step's time is fixed, so scaling by the time is safe upward, and too hopeful
        downward. A slow step therefore only lowers the limit. Where steps fetch experts, the fixed
        part may be nearly all, so after a very slow step the limit grows again from the least.
        """
        if tokens < MIN_PREFILL_CHUNK:
            return
        scaled = max(MIN_PREFILL_CHUNK, int(tokens * MAX_TOKEN_GAP / seconds))
        if seconds <= MAX_TOKEN_GAP:
            self._beside_decode = scaled
        elif scaled < self._beside_decode:
            is_mostly_fixed = self._capacity.large_chunk and seconds > 2 * MAX_TOKEN_GAP
            self._beside_decode = MIN_PREFILL_CHUNK if is_mostly_fixed else scaled

    def _is_about_to_decode(self, prefills: Collection[Sequence]) -> bool:
        """Whether a large step would queue between some reply's first token and its second."""
        is_ending = (not sequence.unscheduled and sequence.max_tokens > 1 for sequence in prefills)
        return bool(self._capacity.large_chunk) and any(is_ending)

    def _pipelined(self, prefills: Collection[Sequence], depth: int) -> int:
        """Short chunks fill and drain a pipeline sooner.

        Devices that take large steps are slow on small ones, so there the chunks shrink only as far
        as gives each shard two of them. Where steps fetch experts, they stay large.
        """
        backlog = sum(sequence.unscheduled for sequence in prefills)
        whole = sum(len(sequence.tokens) - sequence.cached for sequence in prefills)
        least = min(self._capacity.step_tokens // 8, whole // (2 * depth))
        return max(MIN_PREFILL_CHUNK, least, backlog // (8 * depth), self._capacity.large_chunk)
