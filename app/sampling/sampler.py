"""Sampling on the CPU, and the default sampling parameters."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.batch import SamplingMetadata
from ..core.errors import RequestError
from ..core.request import NO_TOKEN, Sampling, Token

Logits = NDArray[np.float32]
Ids = NDArray[np.intp]

_GROUP = 64
MIN_ALLOWED = -1e30  # a grammar outranks a ban, since otherwise no token might be left

log = logging.getLogger("layershift")

_PREFIX = "general.sampling."
_FIELDS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
_UNSUPPORTED = ("sequence", "xtc_probability", "mirostat")  # unless they are empty or 0


def sample(logits: Logits, meta: SamplingMetadata) -> Token:
    """Sample or score one token from a row of logits, with the logprobs that were asked for."""
    best = int(logits.argmax())  # finds a NaN too
    if not math.isfinite(logits[best]):
        return Token(NO_TOKEN)
    if meta.given is not None:
        token = meta.given
    elif _is_penalized(meta) or meta.params.temperature:
        token = _draw_from(_penalize(logits, meta), meta.params, meta.draw)
    else:
        token = best
    if meta.logprobs is None:
        return Token(token)
    total = float(logits[best]) + math.log(np.exp(logits - logits[best]).sum(dtype=np.float64))
    top = _likeliest(logits, meta.logprobs) if meta.logprobs else ()
    alternatives = tuple((int(other), float(logits[other]) - total) for other in top)
    return Token(token, float(logits[token]) - total, alternatives)


def _is_penalized(meta: SamplingMetadata) -> bool:
    return bool(meta.recent or meta.offsets or meta.counted or meta.allowed)


def _penalize(logits: Logits, meta: SamplingMetadata) -> Logits:
    """Apply the penalties, the biases and the grammar's mask, on a copy."""
    if not _is_penalized(meta):
        return logits
    logits = logits.copy()
    if meta.recent:
        seen, penalty = np.array(meta.recent), meta.params.repeat_penalty
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    ids, offsets = _offsets(meta)
    logits[ids] += offsets
    if meta.allowed:
        bits = np.unpackbits(
            np.frombuffer(meta.allowed, np.uint8), count=len(logits), bitorder="little"
        )
        logits = np.where(bits.view(bool), np.maximum(logits, MIN_ALLOWED), -np.inf)
    return logits


def _offsets(meta: SamplingMetadata) -> tuple[Ids, NDArray[np.float64]]:
    """Some ids, and what the biases and the presence and frequency penalties add to each."""
    biased, biases = np.array(list(meta.offsets), np.intp), np.array(list(meta.offsets.values()))
    if not meta.counted:
        return biased, biases
    seen, counts = np.unique(meta.counted, return_counts=True)
    ids = np.union1d(biased, seen)
    offsets, at = np.zeros(len(ids)), ids.searchsorted(seen)
    offsets[ids.searchsorted(biased)] = biases
    offsets[at] -= meta.params.presence_penalty
    offsets[at] -= counts * meta.params.frequency_penalty
    return ids, offsets


def _likeliest(logits: Logits, count: int) -> Ids:
    """The ids of the largest logits, best first, and the lower id first among equals."""
    groups = len(logits) // _GROUP
    if count < groups:  # the `count`-th largest group maximum is a bound that few others reach
        peaks = logits[: groups * _GROUP].reshape(_GROUP, groups).max(axis=0)
        ids = np.flatnonzero(logits >= np.partition(peaks, -count)[-count])
    else:
        ids = np.arange(len(logits))
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


def _draw_from(logits: Logits, sampling: Sampling, draw: float) -> int:
    """Apply top-k, top-p, min-p and then the temperature, and draw a token."""
    if not sampling.temperature:
        return int(logits.argmax())
    ids = _candidates(logits, sampling)
    below_best = logits[ids].astype(np.float64) - logits[ids].max()
    if sampling.min_p:
        kept = below_best >= math.log(sampling.min_p)
        ids, below_best = ids[kept], below_best[kept]
    running = np.exp(below_best / max(sampling.temperature, 1e-10)).cumsum()
    last = running.searchsorted(running[-1])  # the last with a probability above 0
    return int(ids[min(last, running.searchsorted(draw * running[-1], "right"))])


def _candidates(logits: Logits, sampling: Sampling) -> Ids:
    if sampling.top_k > 0:
        ids = _likeliest(logits, sampling.top_k)
        running = np.exp(logits[ids] - logits[ids[0]]).cumsum(dtype=np.float64)
        wanted = sampling.top_p * running[-1]
    elif sampling.top_p < 1:
        weights = np.exp(logits - logits.max())
        wanted = sampling.top_p * weights.sum(dtype=np.float64)
        for count in (64, 512, len(logits)):  # the nucleus is nearly always small
            ids = _likeliest(logits, count)
            running = weights[ids].cumsum(dtype=np.float64)
            if running[-1] >= wanted:
                break
    else:
        return np.arange(len(logits))
    return ids[: running.searchsorted(wanted) + 1] if sampling.top_p < 1 else ids


def default_sampling(metadata: Mapping[str, Any], flags: Mapping[str, Any]) -> Sampling:
    """Take each parameter from the flags, the file's `general.sampling.*` keys, or llama.cpp."""
    sampling = Sampling(**flags)
    for key, name in _FIELDS.items():
        if name in flags or (value := metadata.get(_PREFIX + key)) is None:
            continue
        # A float32's 0.95 reads as 0.949999988.
        change: dict[str, Any] = {name: round(value, 6) if isinstance(value, float) else value}
        try:
            sampling = replace(sampling, **change)
        except RequestError as error:
            log.warning("The model's %s%s is ignored: %s", _PREFIX, key, error)
    if unsupported := [_PREFIX + key for key in _UNSUPPORTED if metadata.get(_PREFIX + key)]:
        log.warning("The model's %s is ignored: there is no such sampler.", ", ".join(unsupported))
    return sampling
