"""Which GPUs can copy straight to each other. Some say that they can, then deliver zeros."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterable
from enum import Enum
from itertools import permutations

import numpy as np
import torch
from torch import Tensor

from . import driver, faults
from .staging import Staging

log = logging.getLogger("layershift")

_PROBE_BYTES = (4 << 10, 1 << 20)  # drivers take another path for small copies


class Link(Enum):
    PEER = "peer to peer"
    HOST = "through the host: no peer access"
    BROKEN = "through the host: a peer copy lost bytes"


class Links:
    """Probed once, by whichever of an engine's lanes starts first."""

    def __init__(self, gpus: Iterable[int]) -> None:
        self._gpus = list(gpus)
        self._found: dict[tuple[int, int], Link] | None = None
        self._lock = threading.Lock()

    def probe(self) -> None:
        with self._lock:
            if self._found is None:
                self._found = probe(self._gpus)

    def is_proven(self, source: int, target: int) -> bool:
        return (self._found or {}).get((source, target)) is Link.PEER


def probe(gpus: Iterable[int]) -> dict[tuple[int, int], Link]:
    """For each ordered pair. Blocks."""
    return {pair: _probe_pair(*pair) for pair in permutations(dict.fromkeys(gpus), 2)}


def copy_across(tensor: Tensor, source: driver.Stream, into: Tensor, target: driver.Stream) -> None:
    """torch copies on the source card's current stream, and makes the target card's wait."""
    with target.current(), source.current():
        into.copy_(tensor, non_blocking=True)


def _probe_pair(source: int, target: int) -> Link:
    try:
        with faults.translated(source):
            if not driver.claims_peer_access(source, target):
                return Link.HOST
            streams = driver.Stream(source), driver.Stream(target)
            if all(_arrives(nbytes, *streams) for nbytes in _PROBE_BYTES):
                return Link.PEER
    except (RuntimeError, MemoryError):
        return Link.HOST
    log.warning(
        "Peer copies from cuda:%d to cuda:%d lose bytes, so they go through host memory instead. "
        "The usual cause is IOMMU or ACS in the BIOS.",
        source,
        target,
    )
    return Link.BROKEN


def _arrives(nbytes: int, source: driver.Stream, target: driver.Stream) -> bool:
    """The bytes are fresh, so that nothing left in memory by an earlier copy can pass for them."""
    sent = np.frombuffer(bytearray(os.urandom(nbytes)), np.uint8)
    here, there = Staging(source.device), Staging(target.device)
    with source.current():
        tensor = here.upload(sent)
    with target.current():
        into = torch.zeros(nbytes, dtype=torch.uint8, device=target.device)
        copy_across(tensor, source, into, target)
        received = there.download(into)
    target.mark().synchronize()
    return np.array_equal(sent, received)
