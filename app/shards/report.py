"""The report of `layershift doctor`: versions, devices, peer links, warnings and self-tests.

It is plain data, and it is complete in form at every moment, so it can be printed even when a
GPU's failure is about to end the process.
"""

from __future__ import annotations

import asyncio
import getpass
import logging
import math
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from ..core.concurrency import run_blocking
from ..core.config import Settings
from ..core.devices import CheckedDevice, Device, DeviceProblem, DeviceReading
from ..core.errors import LayershiftError
from ..core.request import Json
from ..kernels.selftest import CASES
from .backend import Backend
from .devices import check_listed, make_backends, peer_links
from .monitor import Monitor
from .nvml import Nvml
from .selftest import CaseResult, check_kernels, first_line

log = logging.getLogger("layershift")


class MachineReport:
    """Examines this machine, and owns what has been found so far."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._report: Json = {
            **describe_software(),
            "devices": [],
            "links": [],
            "warnings": [],
            "fatal": None,  # the failure that ended the examination early
        }

    def data(self) -> Json:
        """The report so far, without the user's name."""
        devices = self._report["devices"]
        is_ok = not (self._report["fatal"] or any(d["problem"] or failed_tests(d) for d in devices))
        return {"ok": is_ok, **_anonymous(self._report)}

    async def examine(
        self,
        typed: Sequence[str] | None,
        on_progress: Callable[[str], object],
        on_fatal: Callable[[], object],
    ) -> None:
        """Start the devices as a server would, and test their kernels.

        `on_fatal` is called, on any thread, just before a GPU's failure ends the process.
        """
        self._on_progress, self._doing = on_progress, "Opening the devices"

        def note(record: logging.LogRecord) -> None:
            message = record.getMessage()
            if record.levelno < logging.CRITICAL:
                self._report["warnings"] += {message}.difference(self._report["warnings"])
            elif not self._report["fatal"]:
                self._report["fatal"] = f"{self._doing}: {message}"
                on_fatal()

        with _logging_to(note):
            checked = await run_blocking(lambda: list(dict.fromkeys(check_listed(typed))))
            entries = {found.device: _entry(found) for found in checked}
            self._report["devices"] += entries.values()
            await _add_readings(entries, checked)
            usable = [device for device, entry in entries.items() if not entry["problem"]]
            for (source, target), way in (await run_blocking(peer_links, usable)).items():
                self._report["links"].append({"from": source, "to": target, "path": way})
            for device in usable:
                await self._examine_device(device, entries[device])

    async def _examine_device(self, device: Device, entry: Json) -> None:
        self._now(f"Starting {device}")
        if device.kind == "cuda":
            entry["earlier_starts"] = await run_blocking(_earlier_starts, device, self._settings)
        # A server's own self-test would replace a wrong kernel, and so hide it from these.
        make = partial(make_backends, [device], self._settings, self_test=False)
        (backend,) = await run_blocking(make)
        try:
            await backend.start()
            entry["kernels"] = backend.kernels
            await self._test(backend, entry["self_tests"])
        except (RuntimeError, MemoryError, LayershiftError) as error:
            remedy = "Try it alone with --device, while no other program uses it."
            entry["problem"] = DeviceProblem(f"it fails: {first_line(error)}", remedy)._asdict()
        finally:
            await asyncio.gather(backend.close(), return_exceptions=True)

    async def _test(self, backend: Backend, results: list[Json]) -> None:
        for case in CASES:
            self._now(f"Testing {case} on {backend.device}")
            results += [_test_entry(result) async for result in check_kernels(backend, [case])]

    def _now(self, doing: str) -> None:
        self._doing = doing
        self._on_progress(doing)


def describe_software() -> Json:
    """The versions of what decides speed and correctness, and the GPUs that the driver lists."""
    import torch  # it takes seconds

    with closing(Nvml()) as nvml:
        return {
            "versions": {
                "layershift": _installed("layershift"),
                "python": platform.python_version(),
                "torch": str(torch.__version__),
                "cuda": torch.version.cuda,
                "triton": _installed("triton"),
                "driver": nvml.driver_version,
                "driver_cuda": _dotted(nvml.cuda_version),
                "os": platform.platform(),
            },
            "nvml": nvml.status,
            "nvidia_smi": [
                {"index": gpu.index, "name": gpu.name, "capability": _dotted(gpu.capability)}
                for gpu in nvml.listed()
            ],
        }


def failed_tests(device: Json) -> list[Json]:
    return [test for test in device["self_tests"] if not test["passed"]]


def _entry(found: CheckedDevice) -> Json:
    return {
        **found.device.status(),
        **asdict(DeviceReading()),
        "capability": found.capability,
        "problem": found.problem and found.problem._asdict(),
        "kernels": None,
        "self_tests": [],
        "earlier_starts": None,
    }


def _earlier_starts(device: Device, settings: Settings) -> Json:
    """What servers have found on this GPU, with these versions, for the models that they ran."""
    from .cuda.kernel_record import KernelRecord

    found = KernelRecord(settings.kernel_path, device.numbers[0]).findings
    return {
        "passed": len(found.passed),
        "failed": found.failed | dict.fromkeys(found.crashed, "crashed the GPU"),
        "microseconds": found.microseconds,
    }


async def _add_readings(entries: dict[Device, Json], checked: Sequence[CheckedDevice]) -> None:
    """Read the devices before any test loads them. A GPU that CUDA has identified can be read."""
    devices = [found.device for found in checked if found.capability or not found.problem]
    monitor = Monitor(devices)
    try:
        await monitor.start()
    finally:
        await monitor.close()
    for device, reading in zip(devices, monitor.readings, strict=True):
        entries[device] |= asdict(reading)


def _test_entry(result: CaseResult) -> Json:
    return {
        "case": result.case,
        "passed": result.passed,
        "error": result.error if math.isfinite(result.error) else None,  # JSON has no NaN
        "tolerance": result.tolerance,
        "finding": None if result.passed else result.finding,
        "fallbacks": list(result.fallbacks),
    }


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _dotted(numbers: tuple[int, int] | None) -> str | None:
    return numbers and "{}.{}".format(*numbers)


def _anonymous(value: Any) -> Any:
    """Copy plain data without the home folder and the user's name, which errors show in paths."""
    if isinstance(value, dict):
        return {key: _anonymous(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_anonymous, value))
    if isinstance(value, str):
        with suppress(KeyError, OSError, RuntimeError):  # a container's user may have neither
            if (home := Path.home()).name:
                value = re.sub(rf"{re.escape(str(home))}\b", "~", value)
            value = re.sub(rf"(/|/\S*[_-]){re.escape(getpass.getuser())}\b", r"\1USER", value)
    return value


@contextmanager
def _logging_to(note: Callable[[logging.LogRecord], None]) -> Iterator[None]:
    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            note(record)

    log.addHandler(handler := Forwarder(logging.WARNING))
    try:
        yield
    finally:
        log.removeHandler(handler)
