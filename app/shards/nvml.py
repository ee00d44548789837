"""NVIDIA's management library: the driver's version, and each GPU's readings."""

from __future__ import annotations

from contextlib import closing, suppress
from typing import Any

import pynvml

from ..core.devices import DeviceReading

# The other bits say that a GPU is idle, or that its owner chose the clock.
_THROTTLE_BITS = {"power": 0x4, "heat": 0x20 | 0x40, "hardware": 0x8 | 0x80}

Identity = tuple[str | None, str | None, str | None]  # UUID, PCI bus id, name


class Nvml:
    """NVIDIA's management library. If it is missing, its GPUs report only their names."""

    def __init__(self) -> None:
        self.driver_version: str | None = None
        self.cuda_version: tuple[int, int] | None = None  # the latest that the driver knows
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            self._is_open, self.status = False, f"unavailable: {error}"
        else:
            self.driver_version = _call("nvmlSystemGetDriverVersion")
            if cuda := _call("nvmlSystemGetCudaDriverVersion_v2"):
                self.cuda_version = cuda // 1000, cuda % 1000 // 10
            version = self.driver_version or "of unknown version"
            self._is_open, self.status = True, f"driver {version}"

    def gpu(self, identity: Identity) -> NvmlGpu:
        uuid, pci_bus_id, name = identity
        handle = _find_handle(uuid, pci_bus_id) if self._is_open else None
        return NvmlGpu(handle, name or (_call("nvmlDeviceGetName", handle) if handle else None))

    def listed(self) -> list[NvmlGpu]:
        """The GPUs that nvidia-smi lists, even those that CUDA cannot open."""
        count = _call("nvmlDeviceGetCount") if self._is_open else 0
        handles = (_call("nvmlDeviceGetHandleByIndex", index) for index in range(count or 0))
        return [NvmlGpu(handle, _call("nvmlDeviceGetName", handle)) for handle in handles if handle]

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            _call("nvmlShutdown")


class NvmlGpu:
    def __init__(self, handle: Any, name: str | None) -> None:
        self._handle, self.name = handle, name

    @property
    def index(self) -> int | None:
        """Its number in nvidia-smi, which sorts by PCI address. CUDA puts the fastest first."""
        return self._get("Index") if self._handle else None

    @property
    def capability(self) -> tuple[int, int] | None:
        return self._get("CudaComputeCapability") if self._handle else None

    def read(self) -> DeviceReading:
        """Read each field alone: MIG, WSL and laptops each lack some, and a lost GPU lacks all."""
        if not self._handle:
            return DeviceReading(self.name)
        rates, memory = self._get("UtilizationRates"), self._get("MemoryInfo")
        reasons = self._get("CurrentClocksEventReasons", "CurrentClocksThrottleReasons")
        return DeviceReading(
            name=self.name,
            utilization=None if rates is None else min(1.0, rates.gpu / 100),
            memory_free=None if memory is None else memory.free,
            memory_total=None if memory is None else memory.total,
            temperature=self._get("TemperatureV", "Temperature", of=(pynvml.NVML_TEMPERATURE_GPU,)),
            power_watts=_watts(self._get("PowerUsage")),
            power_limit_watts=_watts(self._get("EnforcedPowerLimit")),
            throttled=None if reasons is None else _throttle_causes(reasons),
        )

    def _get(self, *fields: str, of: tuple[int, ...] = ()) -> Any:
        """Read the first field that answers. A driver may know the new name, the old, or both."""
        answers = (_call(f"nvmlDeviceGet{field}", self._handle, *of) for field in fields)
        return next((answer for answer in answers if answer is not None), None)


def driver_version() -> str | None:
    """The version of NVIDIA's driver, such as "580.65". It blocks."""
    with closing(Nvml()) as library:
        return library.driver_version


def _call(call: str, *arguments: object) -> Any:
    """Call NVML. Returns None if the GPU, the driver or this release of `pynvml` has no answer."""
    if function := getattr(pynvml, call, None):
        with suppress(pynvml.NVMLError):
            return function(*arguments)
    return None


def _find_handle(uuid: str | None, pci_bus_id: str | None) -> Any:
    """Find a GPU's handle. Indices would not do: NVML has its own order, and sees hidden GPUs."""
    # CUDA gives a UUID without the prefix that NVML wants.
    bare = (uuid or "").removeprefix("GPU-").removeprefix("MIG-")
    for prefix in ("GPU-", "MIG-") if bare else ():
        if handle := _call("nvmlDeviceGetHandleByUUID", prefix + bare):
            return handle
    return _call("nvmlDeviceGetHandleByPciBusId", pci_bus_id) if pci_bus_id else None


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def _throttle_causes(reasons: int) -> tuple[str, ...]:
    return tuple(cause for cause, bits in _THROTTLE_BITS.items() if reasons & bits)
