"""The device monitor: each device's load and memory, for all programs, from NVML or psutil."""

from __future__ import annotations

import asyncio
import os
import platform
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import psutil

from ..core.concurrency import ThreadPool
from ..core.devices import Device, DeviceReading
from .nvml import Identity, Nvml, NvmlGpu

_FIRST_SAMPLE_SECONDS = 0.1  # a core's load is the difference between two samples
_CLOSE_SECONDS = 2.0  # a driver that has lost a GPU may never answer

# For cgroups v2 and v1: the controller's name, and its files for the limit and for what is in use.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
}


class Monitor:
    """Polls devices into `readings`. It owns a thread for that, since NVML's calls can block."""

    def __init__(
        self,
        devices: Sequence[Device],
        interval: float = 0.5,
        identify: Callable[[Device], Identity] | None = None,  # default: ask CUDA
    ) -> None:
        self.readings = [DeviceReading()] * len(devices)  # each poll makes a new list
        self._devices, self._interval, self._identify = list(devices), interval, identify
        self._cores: dict[Device, Cores] = {}
        self._gpus: dict[Device, NvmlGpu] = {}
        self._library: Nvml | None = None
        self._worker: ThreadPool | None = None
        self._closing = threading.Event()

    async def start(self) -> None:
        """Take a first reading, and go on in the background."""
        if self._worker:
            return
        self._worker = worker = ThreadPool("monitor")
        await worker.run(self._open)
        worker.run(self._watch)

    async def close(self) -> None:
        self._closing.set()
        if worker := self._worker:
            self._worker = None
            closed = worker.run(lambda: self._library.close() if self._library else None)
            worker.shutdown()
            await asyncio.wait([closed], timeout=_CLOSE_SECONDS)

    def _open(self) -> None:
        self._library = Nvml()
        for device in dict.fromkeys(self._devices):
            if device.kind == "cpu":
                self._cores[device] = Cores(device.numbers or usable_cores())
            else:
                identify = self._identify or _gpu_identity
                self._gpus[device] = self._library.gpu(identify(device))
        if self._cores:
            self._poll()
            time.sleep(_FIRST_SAMPLE_SECONDS)
        self._poll()

    def _watch(self) -> None:
        while not self._closing.wait(self._interval):
            self._poll()

    def _poll(self) -> None:
        found = {device: gpu.read() for device, gpu in self._gpus.items()}
        for device in found:
            if device.is_integrated:  # NVML has no figures for its memory
                free, total = host_memory()
                found[device] = replace(found[device], memory_free=free, memory_total=total)
        if self._cores:
            clocks, (free, total) = _core_clocks(), host_memory()
            for device, cores in self._cores.items():
                load = cores.utilization(clocks)
                found[device] = DeviceReading(_processor_name(), load, free, total)
        self.readings = [found[device] for device in self._devices]


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def available_memory() -> int:
    """The bytes of RAM that this process can still take."""
    return host_memory()[0]


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Available and total bytes. psutil sees the whole machine, even from inside a container."""
    machine = psutil.virtual_memory()
    free, total = machine.available, machine.total
    for folder, limit_file, usage_file in _cgroups(root):
        with suppress(OSError, ValueError):  # no such group, or its limit is "max"
            if (limit := int((folder / limit_file).read_text())) < machine.total:
                used = int((folder / usage_file).read_text()) - _page_cache(folder)
                free, total = min(free, max(0, limit - used)), min(total, limit)
    return free, total


class Cores:
    """Measures the utilization of one shard's cores."""

    def __init__(self, numbers: Collection[int]) -> None:
        self._numbers = numbers
        self._before: tuple[float, float] | None = None
        self._share: float | None = None

    def utilization(self, clocks: Sequence[tuple[float, float]]) -> float | None:
        """Their mean load since the last call. Until the clocks tick, the last answer stands."""
        own = [clocks[number] for number in self._numbers if number < len(clocks)]
        idle, total = sum(idle for idle, _ in own), sum(total for _, total in own)
        if self._before and total > self._before[1]:
            idle_share = (idle - self._before[0]) / (total - self._before[1])
            self._share = min(1.0, max(0.0, 1 - idle_share))
        self._before = idle, total
        return self._share


def _gpu_identity(device: Device) -> Identity:
    from .cuda import runtime  # it imports torch

    return runtime.gpu_identity(device.numbers[0])


def _core_clocks() -> list[tuple[float, float]]:
    """Each core's idle seconds, and all its seconds. Some sandboxes show none."""
    try:
        cores = [times._asdict() for times in psutil.cpu_times(percpu=True)]
    except OSError:
        return []
    # Linux counts a guest's time as the user's too.
    return [
        (t["idle"] + t.get("iowait", 0), sum(t[key] for key in t if not key.startswith("guest")))
        for t in cores
    ]


@cache
def _processor_name() -> str | None:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1].strip()
    return platform.machine() or None


def _cgroups(root: Path) -> Iterator[tuple[Path, str, str]]:
    """This process's memory groups and all above them, since any of them may set a limit."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if files := _CGROUP_FILES.get(controller):
                own = Path(name.lstrip("/"))
                for group in (own, *own.parents):
                    yield root / "sys/fs/cgroup" / controller / group, *files


def _page_cache(folder: Path) -> int:
    """A group is charged for the files that it has read, but gives those pages up on demand."""
    try:
        stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    except OSError:
        return 0
    kinds = ("active_file", "inactive_file")
    return sum(int(stat.get(f"total_{kind}", stat.get(kind, 0))) for kind in kinds)
