"""Whether this torch, the driver and a GPU work together, and what to install if they do not."""

from __future__ import annotations

import platform
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from ...core.devices import CheckedDevice, Device, DeviceProblem
from ..nvml import Nvml
from . import runtime

Version = tuple[int, int]  # of CUDA, or a compute capability

_FIRST_DRIVER = {12: 525, 13: 580}  # that runs each major version of CUDA
_JETSONS = {(5, 3), (6, 2), (7, 2), (8, 7)}  # they do not run the cubins of their major version


class _Wheel(NamedTuple):
    """One of PyTorch's package indexes, and its cubins for each kind of processor."""

    cuda: Version
    x86: tuple[int, ...]
    arm: tuple[int, ...]

    def covers(self, capability: Version) -> bool:
        cubins = self.arm if platform.machine() == "aarch64" else self.x86
        return capability not in _JETSONS and has_kernels([f"sm_{n}" for n in cubins], capability)

    @property
    def command(self) -> str:
        index = "https://download.pytorch.org/whl/cu{}{}".format(*self.cuda)
        return f"pip install --force-reinstall torch --index-url {index}"


# From PyTorch's RELEASE.md, the best first. CUDA 12.8 ends with torch 2.11, and 12.6 with 2.14.
_WHEELS = (
    _Wheel((13, 0), (75, 80, 86, 90, 100, 120), (80, 90, 100, 110, 120)),
    _Wheel((12, 6), (50, 60, 70, 75, 80, 86, 90), (80, 90)),
    _Wheel((12, 8), (75, 80, 86, 90, 100, 120), (80, 90, 100, 120)),
)


def check_gpus(devices: Sequence[Device] | None) -> list[CheckedDevice]:
    """Open these GPUs, or all of them, and say why any cannot be used. It blocks."""
    # torch warns of some of these problems too, at length.
    with closing(Nvml()) as nvml, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = runtime.gpu_count() if runtime.has_cuda_build() else 0
        problem = None if count else _why_no_gpu(nvml, [str(w.message) for w in caught])
        if devices is None:
            numbers = range(max(1, len(nvml.listed())) if problem else count)
            devices = [Device.parse(f"cuda:{number}") for number in numbers]
        if problem:
            return [CheckedDevice(device, problem) for device in devices]
        return [_check(device, count, nvml) for device in devices]


def has_kernels(architectures: Collection[str], capability: Version, has_jit: bool = True) -> bool:
    """Whether a build for these architectures, such as "sm_86" or "compute_90", runs on a GPU.

    A cubin runs on later GPUs of its major version. PTX runs on any later GPU, if the driver is new
    enough to compile it. The suffix "a" ties either to one GPU, and "f" to one major version.
    """
    for name in architectures:
        if not (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name)):
            continue
        is_ptx, built, suffix = match[1] == "compute", (int(match[2]), int(match[3])), match[4]
        if built > capability or (is_ptx and not has_jit) or (suffix == "a" and built < capability):
            continue
        if built[0] == capability[0] or (is_ptx and not suffix):
            return True
    return False


def _why_no_gpu(nvml: Nvml, complaints: Sequence[str]) -> DeviceProblem | None:
    """Why CUDA sees no GPU. It is no problem if there is none, or if the user hides them all."""
    capabilities = [gpu.capability for gpu in nvml.listed() if gpu.capability]
    build, driver = runtime.build_cuda_version(), nvml.cuda_version
    if not runtime.has_cuda_build():
        wheel = _best_wheel(capabilities, driver) or _WHEELS[0]
        remedy = f"Install a CUDA build: {wheel.command}"
        return DeviceProblem("this torch is built for the CPU only", remedy)
    if build and driver and driver[0] < build[0]:
        cause = (
            f"the driver is too old: {nvml.driver_version} runs CUDA {_show(driver)}, "
            f"and this torch is built for CUDA {_show(build)}"
        )
        update = _update_driver(build)
        if not (older := _best_wheel(capabilities, driver)):
            return DeviceProblem(cause, f"{update}.")
        if all(map(_WHEELS[0].covers, capabilities)):
            return DeviceProblem(cause, f"{update}, or run: {older.command}")
        return DeviceProblem(cause, f"Run: {older.command}")  # no driver would help this build
    if not complaints:
        return None
    reason = re.sub(r"^CUDA initialization: |\s*\(Triggered internally.*", "", complaints[0])
    return DeviceProblem(
        f"CUDA does not start: {reason.strip().rstrip('.')}",
        "Check nvidia-smi, and reboot if the driver was just updated.",
    )


def _check(device: Device, count: int, nvml: Nvml) -> CheckedDevice:
    if (gpu := device.numbers[0]) >= count:
        seen = "only " + ", ".join(f"cuda:{n}" for n in range(count)) if count else "no GPU"
        remedy = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."
        return CheckedDevice(device, DeviceProblem(f"CUDA sees {seen}", remedy))
    capability, problem = None, None
    try:
        capability = runtime.gpu_capability(gpu)
        index = nvml.gpu(runtime.gpu_identity(gpu)).index
        device = replace(device, is_integrated=runtime.is_integrated(gpu), nvidia_smi_index=index)
        build, driver = runtime.build_cuda_version(), nvml.cuda_version
        has_jit = not (build and driver and driver < build)
        if has_kernels(runtime.build_architectures(), capability, has_jit):
            runtime.open_gpu(gpu)
        else:
            problem = _no_kernels(gpu, count, driver)
    except Exception as error:  # torch's initialization has error classes of its own
        if capability and "no kernel image" in str(error):
            problem = _no_kernels(gpu, count, nvml.cuda_version)
        else:
            problem = DeviceProblem(
                f"it fails to open: {runtime.first_line(error)}",
                "See in nvidia-smi whether another program fills it or holds it exclusively.",
            )
    return CheckedDevice(device, problem, capability and _show(capability))


def _no_kernels(gpu: int, count: int, driver: Version | None) -> DeviceProblem:
    others = {number: runtime.gpu_capability(number) for number in range(count)}
    capability = others.pop(gpu)
    cause = (
        f"this torch has no kernels for compute capability {_show(capability)}, "
        f"only for {', '.join(runtime.build_architectures())}"
    )
    return DeviceProblem(cause, _remedy_for(capability, others, driver))


def _remedy_for(capability: Version, others: Mapping[int, Version], driver: Version | None) -> str:
    if capability in _JETSONS:
        return "Install NVIDIA's build of torch for this JetPack."
    wheels = [wheel for wheel in _WHEELS if wheel.covers(capability)]
    if not wheels:
        is_old = capability < (8, 0)
        return "No torch from 2.11 on supports it." if is_old else "Install a newer torch."
    wheel = _best_wheel([capability, *others.values()], driver, wheels)
    action = "Run" if wheel else f"{_update_driver(wheels[0].cuda)}, then run"
    wheel = wheel or wheels[0]
    if lost := [f"cuda:{number}" for number, other in others.items() if not wheel.covers(other)]:
        action = f"The build that has them lacks {', '.join(lost)}. {action}"
    return f"{action}: {wheel.command}"


def _best_wheel(
    capabilities: Sequence[Version], driver: Version | None, wheels: Sequence[_Wheel] = _WHEELS
) -> _Wheel | None:
    """The wheel that this driver runs, and that has kernels for the most GPUs."""
    counts = {
        wheel: sum(map(wheel.covers, capabilities))
        for wheel in wheels
        if not driver or wheel.cuda[0] <= driver[0]
    }
    useful = [wheel for wheel, count in counts.items() if count or not capabilities]
    return max(useful, key=counts.__getitem__, default=None)


def _update_driver(cuda: Version) -> str:
    first = _FIRST_DRIVER.get(cuda[0])
    return "Update the driver to " + (f"{first} or later" if first else f"one for CUDA {cuda[0]}")


def _show(version: Version) -> str:
    return "{}.{}".format(*version)
