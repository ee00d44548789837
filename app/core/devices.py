"""Devices, as `--device` names them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from .errors import SettingError

_NAME = re.compile(r"(?:([\w.:-]{1,253})/)?(cpu|cuda|gpu)(?::?([0-9]{1,5})(?:-([0-9]{1,5}))?)?")


@dataclass(frozen=True)
class Device:
    kind: str  # "cpu" or "cuda"
    numbers: range = range(0)  # the cores that it is pinned to, if any; or the GPU
    node: str | None = None  # None for the server's own machine

    @classmethod
    def parse(cls, typed: str, flag: str = "--device") -> Device:
        if match := _NAME.fullmatch(typed.lower()):
            node, kind, first, last = match.groups()
            if kind != "cpu" and not last:
                return cls("cuda", range(int(first or 0), int(first or 0) + 1), node)
            if kind == "cpu" and not first:
                return cls("cpu", node=node)
            if kind == "cpu" and (cores := range(int(first), int(last or first) + 1)):
                return cls("cpu", cores, node)
        raise SettingError(
            f"{flag} names {typed!r:.40}, which is no device. "
            "Use cuda:0, cpu, cpu:1, cpu:0-3 or NODE/cuda:0."
        )

    @property
    def memory(self) -> str:
        """Shards with the same memory share one budget."""
        return str(Device("cpu", node=self.node) if self.kind == "cpu" else self)

    def __str__(self) -> str:
        kind = f"{self.node}/{self.kind}" if self.node else self.kind
        if len(self.numbers) > 1:
            return f"{kind}:{self.numbers[0]}-{self.numbers[-1]}"
        return f"{kind}:{self.numbers[0]}" if self.numbers else kind


@dataclass(frozen=True)
class DeviceReading:
    """A device's state at one moment, whoever is using it. What is unknown is None."""

    name: str | None = None
    utilization: float | None = None  # from 0 to 1
    memory_free: int | None = None  # bytes
    memory_total: int | None = None
    temperature: float | None = None  # °C
    power_watts: float | None = None
    power_limit_watts: float | None = None
    throttled: tuple[str, ...] | None = None  # what holds its clock down: "power", "heat", ...


@dataclass(frozen=True)
class DeviceSpeed:
    bytes_per_second: float
    products_per_second: float
    op_seconds: float  # what any operation costs, however small
    hop_seconds: float  # to hand it a step and to hear back


class LinkCost(NamedTuple):
    """What a call to a node costs, there and back, beyond the work that it asks for."""

    seconds: float
    byte_seconds: float
