"""The devices that this machine has, and lanes on them."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence

import psutil

from ..core.devices import Device
from ..core.errors import SettingError
from ..core.settings import Settings, split_list
from ..kernels.cpu import library
from .cpu_lane import CpuLane
from .lane import Lane

log = logging.getLogger("layershift")


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def find_devices(typed: str | Sequence[str] | None) -> list[Device]:
    devices = [Device.parse(name) for name in split_list(typed or "")] or [Device("cpu")]
    cores = usable_cores()
    for device in devices:
        if device.kind != "cpu":
            raise SettingError(f"--device names {device}, but this build runs on the CPU only.")
        if not cores.issuperset(device.numbers):
            have = ", ".join(map(str, sorted(cores)))
            raise SettingError(f"--device names {device}, but the usable cores are {have}.")
    return devices


def free_memory(devices: Sequence[Device]) -> dict[str, int]:
    return {device.memory: psutil.virtual_memory().available for device in devices}


def make_lanes(devices: Sequence[Device], settings: Settings) -> list[Lane]:
    tuned = library.load() if settings.kernels == "auto" else None
    if settings.kernels == "auto" and not tuned:
        log.warning(library.MISSING)
    elif tuned and tuned.instructions == "portable":
        log.warning(
            "This processor has no tuned kernels. The portable C ones run, which are slower."
        )
    return [CpuLane(device, _threads(device, devices, settings), tuned) for device in devices]


def _threads(device: Device, devices: Sequence[Device], settings: Settings) -> int:
    """A pinned shard has a thread per core. The others share `-t`, or the physical cores."""
    if device.numbers:
        return min(len(device.numbers), settings.threads or len(device.numbers))
    physical = min(len(usable_cores()), psutil.cpu_count(logical=False) or len(usable_cores()))
    return max(1, (settings.threads or physical) // devices.count(device))
