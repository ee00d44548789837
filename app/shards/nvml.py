"""GPUs as NVIDIA's management library sees them. Its calls can block, so keep them off the loop."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import pynvml

from ..core.devices import Reading

Identity = tuple[str | None, str | None, str | None]  # UUID, PCI bus id, name

# The other bits say that a card is idle, or that its owner chose the clock.
_THROTTLE_BITS = {"power": 0x4, "heat": 0x20 | 0x40, "hardware": 0x8 | 0x80}


class Nvml:
    """Without the library, it still gives cards: they know nothing but their names."""

    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            self._is_open, self.status = False, f"unavailable: {error}"
        else:
            version = _ask("nvmlSystemGetDriverVersion") or "of unknown version"
            self._is_open, self.status = True, f"driver {version}"

    def card(self, identity: Identity) -> Card:
        uuid, pci_bus_id, name = identity
        handle = _find(uuid, pci_bus_id) if self._is_open else None
        return Card(handle, name or (_ask("nvmlDeviceGetName", handle) if handle else None))

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            _ask("nvmlShutdown")


class Card:
    def __init__(self, handle: Any, name: str | None) -> None:
        self._handle, self._name = handle, name

    def read(self) -> Reading:
        """Field by field, since MIG, WSL and laptops each lack others. A lost card lacks all."""
        if not self._handle:
            return Reading(self._name)
        rates, memory = self._get("UtilizationRates"), self._get("MemoryInfo")
        reasons = self._get("CurrentClocksEventReasons", "CurrentClocksThrottleReasons")
        return Reading(
            name=self._name,
            utilization=None if rates is None else min(1.0, rates.gpu / 100),
            memory_free=None if memory is None else memory.free,
            memory_total=None if memory is None else memory.total,
            temperature=self._get("TemperatureV", "Temperature", of=(pynvml.NVML_TEMPERATURE_GPU,)),
            power_watts=_watts(self._get("PowerUsage")),
            power_limit_watts=_watts(self._get("EnforcedPowerLimit")),
            throttled=None if reasons is None else _causes(reasons),
        )

    def _get(self, *fields: str, of: tuple[int, ...] = ()) -> Any:
        """The first answer. Drivers know a field by its new name, its old one, or both."""
        answers = (_ask(f"nvmlDeviceGet{field}", self._handle, *of) for field in fields)
        return next((answer for answer in answers if answer is not None), None)


def _ask(call: str, *arguments: object) -> Any:
    """None if the card, the driver or this release of `pynvml` has no answer."""
    if function := getattr(pynvml, call, None):
        with suppress(pynvml.NVMLError):
            return function(*arguments)
    return None


def _find(uuid: str | None, pci_bus_id: str | None) -> Any:
    """Never by index: NVML counts in another order than CUDA, and sees hidden cards too."""
    # CUDA gives a UUID without the prefix that NVML wants.
    bare = (uuid or "").removeprefix("GPU-").removeprefix("MIG-")
    for prefix in ("GPU-", "MIG-") if bare else ():
        if handle := _ask("nvmlDeviceGetHandleByUUID", prefix + bare):
            return handle
    return _ask("nvmlDeviceGetHandleByPciBusId", pci_bus_id) if pci_bus_id else None


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def _causes(reasons: int) -> tuple[str, ...]:
    return tuple(cause for cause, bits in _THROTTLE_BITS.items() if reasons & bits)
