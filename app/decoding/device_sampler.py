"""Choosing tokens from logits on a GPU, as `sampler.py` would. Only candidates leave the card.

Nothing here waits: work is enqueued, and what it gives is read once the caller knows it has ended.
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

from ..core.request import NO_TOKEN, Sampling, Token
from ..core.step import Pick
from .sampler import LEAST_ALLOWED, draw_from

_MOST_CANDIDATES = 1024  # with a larger top-k, or none, the draw itself is made on the card


class Transfers(Protocol):
    def upload(self, array: NDArray[Any]) -> Tensor: ...

    def download(self, tensor: Tensor) -> NDArray[Any]: ...


# Each narrows rows of logits down to the ids of their candidates: [row, candidate].
Narrow = Callable[[Tensor, Sequence[Pick], Transfers], Tensor]


def start_choosing(
    logits: Tensor, picks: Sequence[Pick], transfers: Transfers
) -> Callable[[], list[Token]]:
    """`logits` has a row for each pick. Call the result when the work has ended."""
    rows_of: dict[Narrow, list[int]] = defaultdict(list)
    for row, pick in enumerate(picks):
        rows_of[_narrowing(pick)].append(row)
    groups = []
    for narrow, rows in rows_of.items():
        own = logits if len(rows) == len(picks) else logits[transfers.upload(np.array(rows))]
        groups.append((rows, _Group(own, [picks[row] for row in rows], narrow, transfers)))

    def finish() -> list[Token]:
        tokens = {row: group.token(i) for rows, group in groups for i, row in enumerate(rows)}
        return [tokens[row] for row in range(len(picks))]

    return finish


class _Group:
    """Picks that are narrowed alike, and what comes back for them."""

    def __init__(
        self, logits: Tensor, picks: Sequence[Pick], narrow: Narrow, transfers: Transfers
    ) -> None:
        self._picks, download = picks, transfers.download
        best, penalized = logits.amax(1, keepdim=True), _penalize(logits, picks, transfers)
        penalized = _constrain(penalized, picks, transfers)
        ids = narrow(penalized, picks, transfers)
        self._best, self._ids = download(best), download(ids)
        if narrow is _top_k:
            self._penalized = download(penalized.gather(1, ids))
        if wanted := [pick.logprobs for pick in picks if pick.logprobs is not None]:
            self._logits = download(logits.gather(1, ids))
            self._sums = download((logits - best).exp().sum(1, dtype=torch.float64))
            if any(wanted):
                top = _likeliest(logits, max(wanted))
                self._top_ids, self._top_logits = download(top), download(logits.gather(1, top))

    def token(self, row: int) -> Token:
        pick, best, chosen = self._picks[row], float(self._best[row, 0]), 0
        if not math.isfinite(best):
            return Token(NO_TOKEN)
        if _narrowing(pick) is _top_k:
            chosen = draw_from(self._penalized[row], pick.sampling, pick.draw)
        token = int(self._ids[row, chosen])
        if pick.logprobs is None:
            return Token(token)
        total = best + math.log(self._sums[row])
        alternatives = tuple(
            (int(self._top_ids[row, rank]), float(self._top_logits[row, rank]) - total)
            for rank in range(pick.logprobs and min(pick.logprobs, self._top_ids.shape[1]))
        )
        return Token(token, float(self._logits[row, chosen]) - total, alternatives)


def _narrowing(pick: Pick) -> Narrow:
    if pick.given is not None:
        return _given
    if not pick.sampling.temperature:
        return _greedy
    if 0 < pick.sampling.top_k <= _MOST_CANDIDATES:
        return _top_k
    return _draw_ranked if pick.sampling.top_k > 0 or pick.sampling.top_p < 1 else _draw_unranked


def _penalize(logits: Tensor, picks: Sequence[Pick], transfers: Transfers) -> Tensor:
    if not any(pick.recent or pick.offsets for pick in picks):
        return logits
    flat, width = logits.flatten().clone(), logits.shape[1]

    def places(ids_of: Callable[[Pick], Sequence[int]]) -> Tensor:
        rows = [np.array(ids_of(pick), np.int64) + row * width for row, pick in enumerate(picks)]
        return transfers.upload(np.concatenate(rows))

    if any(pick.recent for pick in picks):
        penalties = np.array([pick.sampling.repeat_penalty for pick in picks], np.float32)
        penalty = transfers.upload(penalties.repeat([len(pick.recent) for pick in picks]))
        seen = places(lambda pick: pick.recent)
        before = flat.gather(0, seen)
        flat.scatter_(0, seen, torch.where(before > 0, before / penalty, before * penalty))
    if offsets := [offset for pick in picks for offset in pick.offsets.values()]:
        biased = places(lambda pick: list(pick.offsets))
        added = flat.gather(0, biased) + transfers.upload(np.array(offsets, np.float64))
        flat.scatter_(0, biased, added.float())
    return flat.view(logits.shape)


def _constrain(logits: Tensor, picks: Sequence[Pick], transfers: Transfers) -> Tensor:
    if not any(pick.allowed for pick in picks):
        return logits
    width = logits.shape[1]
    masks = np.full((len(picks), -(-width // 8)), 255, np.uint8)
    for row, pick in zip(masks, picks, strict=True):
        if pick.allowed:
            row[:] = np.frombuffer(pick.allowed[: len(row)].ljust(len(row), b"\0"), np.uint8)
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    bits = (transfers.upload(masks)[..., None] >> shifts & 1).flatten(1)[:, :width]
    return logits.clamp(min=LEAST_ALLOWED).masked_fill(bits == 0, -math.inf)


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """Best first, and the lower id first among equals, which `topk` alone does not promise."""
    bits = (logits + 0.0).view(torch.int32)  # adding zero turns -0 into 0
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
    keys = (ordered << 32) - torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(min(count, logits.shape[1])).indices


def _given(logits: Tensor, picks: Sequence[Pick], transfers: Transfers) -> Tensor:
    return transfers.upload(np.array([[pick.given] for pick in picks], np.int64))


def _greedy(logits: Tensor, picks: Sequence[Pick], transfers: Transfers) -> Tensor:
    return logits.argmax(1, keepdim=True)


def _top_k(logits: Tensor, picks: Sequence[Pick], transfers: Transfers) -> Tensor:
    return _likeliest(logits, max(pick.sampling.top_k for pick in picks))


def _draw_ranked(logits: Tensor, picks: Sequence[Pick], transfers: Transfers) -> Tensor:
    width = logits.shape[1]
    limits = [(s.top_k if 0 < s.top_k < width else width, s.top_p) for s in _samplings(picks)]
    top_k, top_p = transfers.upload(np.array(limits, np.float64)).split(1, 1)
    ranked, ids = (logits + 0.0).sort(dim=1, descending=True, stable=True)
    ranks = torch.arange(width, device=logits.device)
    ranked = ranked.masked_fill(ranks >= top_k, -math.inf)
    running = (ranked - ranked[:, :1]).exp().cumsum(1, dtype=torch.float64)
    last = (running < top_p * running[:, -1:]).sum(1, keepdim=True)
    nucleus = ranked.masked_fill((ranks > last) & (top_p < 1), -math.inf)
    return ids.gather(1, _draw_unranked(nucleus, picks, transfers))


def _draw_unranked(logits: Tensor, picks: Sequence[Pick], transfers: Transfers) -> Tensor:
    settings = [
        (math.log(s.min_p) if s.min_p else -math.inf, max(s.temperature, 1e-10), pick.draw)
        for pick, s in zip(picks, _samplings(picks), strict=True)
    ]
    least, temperature, draw = transfers.upload(np.array(settings)).split(1, 1)
    below_best = logits.double() - logits.amax(1, keepdim=True)
    weights = (below_best / temperature).exp().masked_fill(below_best < least, 0)
    running = weights.cumsum(1)
    # A parallel sum can wobble by a bit where nothing is added, so a weight must be there too.
    passed = (running > draw * running[:, -1:]) & (weights > 0)
    first = passed.to(torch.uint8).argmax(1, keepdim=True)
    return torch.where(passed.any(1, keepdim=True), first, weights.argmax(1, keepdim=True))


def _samplings(picks: Sequence[Pick]) -> list[Sampling]:
    return [pick.sampling for pick in picks]
