"""Sampling on a GPU, with the results of `sampler.py`. Only candidates are copied to the host.

Nothing here synchronizes. Work is enqueued, and read once the caller knows that it has ended.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.batch import SamplingMetadata
from ..core.request import NO_TOKEN, Sampling, Token
from .sampler import MIN_ALLOWED, draw_from

_MAX_CANDIDATES = 1024  # with a larger top-k, or none, the GPU makes the draw too


class HostCopier(Protocol):
    """Copies small arrays to and from the GPU, asynchronously."""

    def upload(self, array: NDArray[Any]) -> Tensor: ...

    def download(self, tensor: Tensor) -> NDArray[Any]: ...


# Reduces rows of logits to the ids of their candidates: [row, candidate].
CandidateFilter = Callable[[Tensor, Sequence[SamplingMetadata], HostCopier], Tensor]


def start_sampling(
    logits: Tensor, metadata: Sequence[SamplingMetadata], copier: HostCopier
) -> Callable[[], list[Token]]:
    """Enqueue the sampling of each row of `logits`. Call the result once that has ended."""
    rows_of: dict[CandidateFilter, list[int]] = defaultdict(list)
    for row, meta in enumerate(metadata):
        rows_of[_filter_for(meta)].append(row)
    groups = []
    for select, rows in rows_of.items():
        own = logits if len(rows) == len(metadata) else logits[copier.upload(np.array(rows))]
        groups.append((rows, _Group(own, [metadata[row] for row in rows], select, copier)))

    def finish() -> list[Token]:
        tokens = {row: group.token(i) for rows, group in groups for i, row in enumerate(rows)}
        return [tokens[row] for row in range(len(metadata))]

    return finish


class _Group:
    """The rows that use the same candidate filter, and their results on the host."""

    def __init__(
        self,
        logits: Tensor,
        metadata: Sequence[SamplingMetadata],
        select: CandidateFilter,
        copier: HostCopier,
    ) -> None:
        self._metadata, download = metadata, copier.download
        best, penalized = logits.amax(1, keepdim=True), _penalize(logits, metadata, copier)
        penalized = _constrain(penalized, metadata, copier)
        ids = select(penalized, metadata, copier)
        self._best, self._ids = download(best), download(ids)
        if select is _top_k:
            self._penalized = download(penalized.gather(1, ids))
        if wanted := [meta.logprobs for meta in metadata if meta.logprobs is not None]:
            self._logits = download(logits.gather(1, ids))
            self._sums = download((logits - best).exp().sum(1, dtype=torch.float64))
            if any(wanted):
                top = _likeliest(logits, max(wanted))
                self._top_ids, self._top_logits = download(top), download(logits.gather(1, top))

    def token(self, row: int) -> Token:
        meta, best, chosen = self._metadata[row], float(self._best[row, 0]), 0
        if not math.isfinite(best):
            return Token(NO_TOKEN)
        if _filter_for(meta) is _top_k:
            chosen = draw_from(self._penalized[row], meta.params, meta.draw)
        token = int(self._ids[row, chosen])
        if meta.logprobs is None:
            return Token(token)
        total = best + math.log(self._sums[row])
        alternatives = tuple(
            (int(self._top_ids[row, rank]), float(self._top_logits[row, rank]) - total)
            for rank in range(meta.logprobs and min(meta.logprobs, self._top_ids.shape[1]))
        )
        return Token(token, float(self._logits[row, chosen]) - total, alternatives)


def _filter_for(meta: SamplingMetadata) -> CandidateFilter:
    if meta.given is not None:
        return _given
    if not meta.params.temperature:
        return _greedy
    if 0 < meta.params.top_k <= _MAX_CANDIDATES:
        return _top_k
    return _draw_ranked if meta.params.top_k > 0 or meta.params.top_p < 1 else _draw_unranked


def _penalize(logits: Tensor, metadata: Sequence[SamplingMetadata], copier: HostCopier) -> Tensor:
    if not any(meta.recent or meta.offsets for meta in metadata):
        return logits
    flat, width = logits.flatten().clone(), logits.shape[1]

    def places(ids_of: Callable[[SamplingMetadata], Sequence[int]]) -> Tensor:
        rows = [np.array(ids_of(meta), np.int64) + row * width for row, meta in enumerate(metadata)]
        return copier.upload(np.concatenate(rows))

    if any(meta.recent for meta in metadata):
        penalties = np.array([meta.params.repeat_penalty for meta in metadata], np.float32)
        penalty = copier.upload(penalties.repeat([len(meta.recent) for meta in metadata]))
        seen = places(lambda meta: meta.recent)
        before = flat.gather(0, seen)
        flat.scatter_(0, seen, torch.where(before > 0, before / penalty, before * penalty))
    if offsets := [offset for meta in metadata for offset in meta.offsets.values()]:
        biased = places(lambda meta: list(meta.offsets))
        added = flat.gather(0, biased) + copier.upload(np.array(offsets, np.float64))
        flat.scatter_(0, biased, added.float())
    return flat.view(logits.shape)


def _constrain(logits: Tensor, metadata: Sequence[SamplingMetadata], copier: HostCopier) -> Tensor:
    if not any(meta.allowed for meta in metadata):
        return logits
    width = logits.shape[1]
    masks = np.full((len(metadata), -(-width // 8)), 255, np.uint8)
    for row, meta in zip(masks, metadata, strict=True):
        if meta.allowed:
            row[:] = np.frombuffer(meta.allowed[: len(row)].ljust(len(row), b"\0"), np.uint8)
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    bits = (copier.upload(masks)[..., None] >> shifts & 1).flatten(1)[:, :width]
    return logits.clamp(min=MIN_ALLOWED).masked_fill(bits == 0, -math.inf)


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """The top ids, with the lower id first among equals, which `topk` alone does not promise."""
    bits = (logits + 0.0).view(torch.int32)  # adding zero turns -0 into 0
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
    keys = (ordered << 32) - torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(min(count, logits.shape[1])).indices


def _given(logits: Tensor, metadata: Sequence[SamplingMetadata], copier: HostCopier) -> Tensor:
    return copier.upload(np.array([[meta.given] for meta in metadata], np.int64))


def _greedy(logits: Tensor, metadata: Sequence[SamplingMetadata], copier: HostCopier) -> Tensor:
    return logits.argmax(1, keepdim=True)


def _top_k(logits: Tensor, metadata: Sequence[SamplingMetadata], copier: HostCopier) -> Tensor:
    return _likeliest(logits, max(meta.params.top_k for meta in metadata))


def _draw_ranked(
    logits: Tensor, metadata: Sequence[SamplingMetadata], copier: HostCopier
) -> Tensor:
    width = logits.shape[1]
    limits = [(s.top_k if 0 < s.top_k < width else width, s.top_p) for s in _samplings(metadata)]
    top_k, top_p = copier.upload(np.array(limits, np.float64)).split(1, 1)
    ranked, ids = (logits + 0.0).sort(dim=1, descending=True, stable=True)
    ranks = torch.arange(width, device=logits.device)
    ranked = ranked.masked_fill(ranks >= top_k, -math.inf)
    running = (ranked - ranked[:, :1]).exp().cumsum(1, dtype=torch.float64)
    last = (running < top_p * running[:, -1:]).sum(1, keepdim=True)
    nucleus = ranked.masked_fill((ranks > last) & (top_p < 1), -math.inf)
    return ids.gather(1, _draw_unranked(nucleus, metadata, copier))


def _draw_unranked(
    logits: Tensor, metadata: Sequence[SamplingMetadata], copier: HostCopier
) -> Tensor:
    settings = [
        (math.log(s.min_p) if s.min_p else -math.inf, max(s.temperature, 1e-10), meta.draw)
        for meta, s in zip(metadata, _samplings(metadata), strict=True)
    ]
    least, temperature, draw = copier.upload(np.array(settings)).split(1, 1)
    below_best = logits.double() - logits.amax(1, keepdim=True)
    weights = (below_best / temperature).exp().masked_fill(below_best < least, 0)
    running = weights.cumsum(1)
    # A parallel sum may grow by one ulp across a weight of 0, so such tokens are excluded.
    passed = (running > draw * running[:, -1:]) & (weights > 0)
    first = passed.to(torch.uint8).argmax(1, keepdim=True)
    return torch.where(passed.any(1, keepdim=True), first, weights.argmax(1, keepdim=True))


def _samplings(metadata: Sequence[SamplingMetadata]) -> list[Sampling]:
    return [meta.params for meta in metadata]
