"""The visits to experts that are all on a card. Kernels count them there; no step waits for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...kernels.cuda.operands import DeviceStack
from ...kernels.parameters import Parameter
from ..experts.supply import Supply
from ..experts.usage import Counts
from . import driver, faults
from .gate import gate
from .staging import Staging
from .streams import Streams


class Heat:
    """One recording's. The card's counts only grow, so reading them races with no kernel."""

    def __init__(
        self, supply: Supply, weights: Mapping[Parameter, Any], stream: driver.Stream
    ) -> None:
        self._usage, self._stacks = supply.usage, resident_stacks(supply, weights)
        shape = len(self._stacks), supply.usage.heat.shape[1]
        self.counts = torch.zeros(shape, dtype=torch.int64, device=stream.device)
        self._added: Counts = np.zeros(shape, np.int64)

    def attach(self, weights: Mapping[Parameter, Any]) -> Mapping[Parameter, Any]:
        rows = zip(self._stacks.values(), self.counts.unbind(), strict=True)
        return {**weights, **{stack: replace(weights[stack], heat=row) for stack, row in rows}}

    def add(self, counts: Counts) -> None:
        counts = np.maximum(counts, self._added)  # two readings may end out of turn
        self._usage.heat[list(self._stacks)] += counts - self._added
        self._added = counts


def resident_stacks(supply: Supply, weights: Mapping[Parameter, Any]) -> dict[int, Parameter]:
    stacks = supply.stacks.items()
    return {layer: s for layer, s in stacks if isinstance(weights.get(s), DeviceStack)}


async def collect(heats: Sequence[Heat], streams: Streams) -> None:
    """Add what is new to the usage. It is no chore, as one of those would put off a capture."""
    staging = Staging(streams.outbound.device)
    async with gate().shared():
        with faults.translated(streams.gpu):
            try:
                with streams.outbound.current():
                    readings = [staging.download(heat.counts) for heat in heats]
            finally:
                await streams.drain(streams.outbound)
        for heat in heats:
            heat.add(readings.pop(0))
        staging.clear()
