"""What a cache miss costs on the CPU and on the link, and which misses of a prefill go where."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ....kernels.cpu.pool import PoolWork

_LEARNING_RATE = 1 / 8  # how far a cost moves towards each measurement
_MAX_RATIO = 4.0  # one stall must not look like a slow device


@dataclass
class SplitCosts:
    """Seconds for a byte of expert. They start from a desktop's, and follow measurements."""

    upload: float
    first_token: float = 1 / 20e9  # on the CPU, where it is bound by memory bandwidth
    further_token: float = 1 / 200e9
    dense: float = 1e-6  # seconds for a token on the GPU, between two layers' experts

    def for_cpu(self, expected: NDArray[np.float64], nbytes: int, tokens: int) -> int:
        """How many of a layer's misses to leave to the CPU, given their `expected` tokens in
        ascending order.

        The link works all the time, but the CPU only while the GPU is at the experts. The layer
        takes as long as the slower of the two.
        """
        is_used = -np.expm1(-expected)  # its probability
        each = is_used * self.first_token + (expected - is_used) * self.further_token
        cpu = tokens * self.dense + nbytes * np.concatenate([[0], each.cumsum()])
        link = nbytes * self.upload * np.arange(len(expected), -1, -1)
        return int(np.maximum(cpu, link).argmin())

    def record_upload(self, nbytes: int, seconds: float) -> None:
        self.upload *= _correction(seconds, nbytes * self.upload)

    def record_dense(self, tokens: int, seconds: float) -> None:
        self.dense *= _correction(seconds, tokens * self.dense)

    def record_cpu(self, work: PoolWork) -> None:
        """Update both CPU costs, each in proportion to its share of the expected time."""
        first = work.first_token_bytes * self.first_token
        if expected := first + work.further_token_bytes * self.further_token:
            correction, share = _correction(work.seconds, expected), first / expected
            self.first_token *= correction**share
            self.further_token *= correction ** (1 - share)


def _correction(measured: float, expected: float) -> float:
    ratio = min(max(measured / expected, 1 / _MAX_RATIO), _MAX_RATIO) if expected else 1
    return float(ratio**_LEARNING_RATE)
