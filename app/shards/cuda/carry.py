"""Handing a step from one shard to the next. Events chain them; the host waits for neither."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...kernels.dequantize import Floats
from . import driver, faults
from .gate import gate
from .links import Links, copy_across
from .staging import Staging
from .streams import Streams


@dataclass(frozen=True)
class CudaCarry:
    tensor: Tensor
    ready: driver.Event
    source: Streams

    def to_host(self) -> Callable[[], Floats]:
        # The caller's thread waits for a future and not for the card, as a capture may be on.
        arrived: Future[Floats] = Future()
        self.source.detach(self._download(arrived))
        return arrived.result

    async def _download(self, arrived: Future[Floats]) -> None:
        source, staging = self.source, Staging(self.source.outbound.device)
        async with gate().shared():
            try:
                with faults.translated(source.gpu):
                    with source.outbound.current():
                        source.outbound.wait(self.ready)
                        rows = staging.download(self.tensor)
                    await source.drain(source.outbound)
                arrived.set_result(rows.copy())
            except Exception as error:
                arrived.set_exception(error)


def receive(carry: CudaCarry | Floats, streams: Streams, links: Links, staging: Staging) -> Tensor:
    """The carry on this lane's card, for the compute stream to read."""
    staging.hold(carry)
    if isinstance(carry, np.ndarray):
        with streams.inbound.current():
            tensor = staging.upload(carry)
    elif carry.source.gpu == streams.gpu:
        streams.compute.wait(carry.ready)
        return carry.tensor
    else:
        tensor = _fetch(carry, streams.inbound, links, staging)
    streams.compute.wait(streams.inbound.mark())
    return tensor


def _fetch(carry: CudaCarry, inbound: driver.Stream, links: Links, staging: Staging) -> Tensor:
    outbound = carry.source.outbound
    with inbound.current():
        tensor = torch.empty(carry.tensor.shape, dtype=torch.float32, device=inbound.device)
    staging.hold(tensor)
    outbound.wait(carry.ready)
    if links.is_proven(outbound.gpu, inbound.gpu):
        copy_across(carry.tensor, outbound, tensor, inbound)
        return tensor
    with outbound.current():
        staged = staging.pinned(tensor.shape, tensor.dtype).copy_(carry.tensor, non_blocking=True)
    inbound.wait(outbound.mark())
    with inbound.current():
        return tensor.copy_(staged, non_blocking=True)
