"""The devices that this machine has, and lanes on them.

The CUDA modules import torch, which takes seconds, so they are imported only where a GPU is used.
"""

from __future__ import annotations

import ctypes
import logging
import os
from collections import Counter
from collections.abc import Sequence

import psutil

from ..core.devices import Device
from ..core.errors import SettingError
from ..core.settings import Settings, split_list
from ..kernels.cpu import library
from .cpu_lane import CpuLane
from .lane import Lane
from .monitor import available_memory

log = logging.getLogger("layershift")

# Kept free for each shard on a GPU: loaded kernels, graphs, cuBLAS, and the allocator's rounding.
GPU_RESERVE = 512 << 20

_CPU_BUILD = "this torch is built for the CPU only. Install a CUDA build of torch"


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


def find_devices(typed: str | Sequence[str] | None) -> list[Device]:
    """By default every GPU, then the CPU. Those of other machines are for them to check."""
    devices = [Device.parse(name) for name in split_list(typed or "")]
    check_devices([device for device in devices if not device.node])
    return devices or [*_every_gpu(), Device("cpu")]


def check_devices(devices: Sequence[Device]) -> None:
    cores = usable_cores()
    for device in devices:
        if device.kind == "cuda":
            if problem := _why_missing(device):
                raise SettingError(f"--device names {device}, but {problem}, or use --device cpu.")
        elif not cores.issuperset(device.numbers):
            have = ", ".join(map(str, sorted(cores)))
            raise SettingError(f"--device names {device}, but the usable cores are {have}.")


def free_memory(devices: Sequence[Device]) -> dict[str, int]:
    """What weights, state and a step's results may take, by `Device.memory`."""
    free = {d.memory: available_memory() for d in devices if d.kind == "cpu"}
    for device, shards in Counter(d for d in devices if d.kind == "cuda").items():
        from .cuda import driver

        try:
            free[device.memory] = max(0, driver.free_bytes(_gpu(device)) - shards * GPU_RESERVE)
        except RuntimeError as error:  # no room even for a context, or another program owns it
            log.warning("%s cannot be used: %s.", device, str(error).partition("\n")[0])
            free[device.memory] = 0
    return free


def gpu_identity(device: Device) -> tuple[str, str, str]:
    """Its UUID and PCI bus id, as NVML spells them, and its name."""
    from .cuda import driver

    return driver.identity(_gpu(device))


def peer_links(devices: Sequence[Device]) -> dict[tuple[str, str], str]:
    """Probe each ordered pair of GPUs, as a start does, and say how bytes will travel. Blocks."""
    gpus = [_gpu(device) for device in devices if device.kind == "cuda"]
    if not gpus:
        return {}
    from .cuda.links import probe

    return {(f"cuda:{a}", f"cuda:{b}"): link.value for (a, b), link in probe(gpus).items()}


def make_lanes(devices: Sequence[Device], settings: Settings) -> list[Lane]:
    on_cpu = [device for device in devices if device.kind == "cpu"]
    on_gpu = [device for device in devices if device.kind == "cuda"]
    lanes = {"cpu": iter(_cpu_lanes(on_cpu, settings)), "cuda": iter(_cuda_lanes(on_gpu, settings))}
    return [next(lanes[device.kind]) for device in devices]


def _gpu(device: Device) -> int:
    return device.numbers[0]


def _every_gpu() -> list[Device]:
    if not has_nvidia_driver():
        return []
    from .cuda import driver

    if not driver.is_built():
        log.warning("This machine has NVIDIA's driver, but %s to use a GPU.", _CPU_BUILD)
    return [Device.parse(f"cuda:{gpu}") for gpu in range(driver.count())]


def _why_missing(device: Device) -> str | None:
    if not has_nvidia_driver():
        return "this machine has no NVIDIA driver. Install one"
    from .cuda import driver

    if not driver.is_built():
        return _CPU_BUILD
    if _gpu(device) < (count := driver.count()):
        return None
    seen = "only " + ", ".join(f"cuda:{gpu}" for gpu in range(count)) if count else "no GPU"
    return f"CUDA sees {seen}. Check nvidia-smi and CUDA_VISIBLE_DEVICES"


def _cuda_lanes(devices: Sequence[Device], settings: Settings) -> list[Lane]:
    if not devices:
        return []
    from .cuda.lane import CudaLane
    from .cuda.links import Links

    links = Links([_gpu(device) for device in devices])
    threads = _threads(Device("cpu"), [Device("cpu")], settings)
    return [CudaLane(device, links, settings.kernels == "auto", threads) for device in devices]


def _cpu_lanes(devices: Sequence[Device], settings: Settings) -> list[Lane]:
    if not devices:
        return []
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
