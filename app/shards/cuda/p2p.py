"""Passing hidden states and tokens between shards: peer to peer, or else through the host.

Events order the copies, so the host waits for neither GPU.
"""

from __future__ import annotations

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum
from itertools import permutations

import numpy as np
import torch
from torch import Tensor

from ...core.request import Token
from ...kernels.dequantize import Floats
from . import runtime
from .memory import Staging
from .runtime import Streams, capture_lock

log = logging.getLogger("layershift")

_PROBE_BYTES = (4 << 10, 1 << 20)  # drivers take another path for small copies


@dataclass(frozen=True)
class CudaTokens:
    """The `DeviceTokens` of a GPU. The ids are valid once the event `ready` has passed."""

    tensor: Tensor
    ready: runtime.Event
    source: Streams
    arrived: asyncio.Future[list[Token]]

    async def read(self) -> list[Token]:
        return await self.arrived


@dataclass(frozen=True)
class CudaHiddenStates:
    """Hidden states on a GPU. They are valid once the event `ready` has passed."""

    tensor: Tensor
    ready: runtime.Event
    source: Streams
    sampled: CudaTokens | None = None  # of the batch's source step, since any layer may read ids
    # After `ready`, these raise if this shard or an earlier one has failed while the step ran.
    checks: tuple[Callable[[], None], ...] = ()

    def to_host(self) -> Callable[[], Floats]:
        # The caller's thread waits for a future, not for the GPU, since a capture may be running.
        arrived: Future[Floats] = Future()
        self.source.spawn(self._download(arrived))
        return arrived.result

    async def _download(self, arrived: Future[Floats]) -> None:
        source, staging = self.source, Staging(self.source.outbound.device)
        async with capture_lock().shared():
            try:
                with runtime.translate_errors(source.gpu):
                    with source.outbound.current():
                        source.outbound.wait(self.ready)
                        rows = staging.download(self.tensor)
                    await source.drain(source.outbound)
                for check in self.checks:
                    check()
                arrived.set_result(rows.copy())
            except Exception as error:
                arrived.set_exception(error)


def receive(
    sent: CudaHiddenStates | CudaTokens | Floats,
    streams: Streams,
    links: PeerLinks,
    staging: Staging,
) -> Tensor:
    """Bring a shard's result to this backend's GPU, and make the compute stream wait for it."""
    staging.hold(sent)
    if isinstance(sent, np.ndarray):
        with streams.inbound.current():
            tensor = staging.upload(sent)
    elif sent.source.gpu == streams.gpu:
        if sent.source is not streams:
            streams.compute.wait(sent.ready)
        return sent.tensor
    else:
        tensor = _fetch(sent, streams.inbound, links, staging)
    streams.compute.wait(streams.inbound.record())
    return tensor


def _fetch(
    sent: CudaHiddenStates | CudaTokens, inbound: runtime.Stream, links: PeerLinks, staging: Staging
) -> Tensor:
    outbound = sent.source.outbound
    with inbound.current():
        tensor = torch.empty(sent.tensor.shape, dtype=sent.tensor.dtype, device=inbound.device)
    staging.hold(tensor)
    outbound.wait(sent.ready)
    if links.has_peer_access(outbound.gpu, inbound.gpu):
        _peer_copy(sent.tensor, outbound, tensor, inbound)
        return tensor
    with outbound.current():
        staged = staging.pinned(tensor.shape, tensor.dtype).copy_(sent.tensor, non_blocking=True)
    inbound.wait(outbound.record())
    with inbound.current():
        return tensor.copy_(staged, non_blocking=True)


def _peer_copy(
    tensor: Tensor, source: runtime.Stream, into: Tensor, target: runtime.Stream
) -> None:
    """Copy between GPUs. torch uses the source's current stream, and makes the target's wait."""
    with target.current(), source.current():
        into.copy_(tensor, non_blocking=True)


class PeerPath(Enum):
    PEER = "peer to peer"
    HOST = "through the host: no peer access"
    BROKEN = "through the host: a peer copy lost bytes"


class PeerLinks:
    """Which GPUs can copy directly to each other. The first backend to start probes for all."""

    def __init__(self, gpus: Iterable[int]) -> None:
        self._gpus = list(gpus)
        self._paths: dict[tuple[int, int], PeerPath] | None = None
        self._lock = threading.Lock()

    def probe(self) -> None:
        with self._lock:
            if self._paths is None:
                self._paths = probe_peers(self._gpus)

    def has_peer_access(self, source: int, target: int) -> bool:
        return (self._paths or {}).get((source, target)) is PeerPath.PEER


def probe_peers(gpus: Iterable[int]) -> dict[tuple[int, int], PeerPath]:
    """Test each ordered pair, since some GPUs claim peer access but deliver zeros. It blocks."""
    return {pair: _probe_pair(*pair) for pair in permutations(dict.fromkeys(gpus), 2)}


def _probe_pair(source: int, target: int) -> PeerPath:
    try:
        with runtime.translate_errors(source):
            if not runtime.claims_peer_access(source, target):
                return PeerPath.HOST
            streams = runtime.Stream(source), runtime.Stream(target)
            if all(_copies_intact(nbytes, *streams) for nbytes in _PROBE_BYTES):
                return PeerPath.PEER
    except (RuntimeError, MemoryError):
        return PeerPath.HOST
    log.warning(
        "Peer copies from cuda:%d to cuda:%d lose bytes, so they go through host memory instead. "
        "The usual cause is IOMMU or ACS in the BIOS.",
        source,
        target,
    )
    return PeerPath.BROKEN


def _copies_intact(nbytes: int, source: runtime.Stream, target: runtime.Stream) -> bool:
    """Test a copy with random bytes, so that the remains of an earlier copy cannot pass."""
    sent = np.frombuffer(bytearray(os.urandom(nbytes)), np.uint8)
    here, there = Staging(source.device), Staging(target.device)
    with source.current():
        tensor = here.upload(sent)
    with target.current():
        into = torch.zeros(nbytes, dtype=torch.uint8, device=target.device)
        _peer_copy(tensor, source, into, target)
        received = there.download(into)
    target.record().synchronize()
    return np.array_equal(sent, received)
