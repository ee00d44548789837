"""`layershift doctor`: show each device's readings, and run its kernels' self-tests."""

import asyncio

from rich.console import Console
from rich.table import Table

from ..core.devices import Device, DeviceReading
from ..core.errors import LayershiftError
from ..shards.backend import Backend
from ..shards.devices import find_devices
from ..shards.selftest import CaseResult, DeviceSurvey, check_kernels, survey
from .args import DoctorFlags

_UNKNOWN = "-"


def run(flags: DoctorFlags) -> None:
    devices = list(dict.fromkeys(find_devices(flags.devices)))
    console = Console(markup=False, highlight=False, emoji=False)
    if wrong := asyncio.run(_examine(devices, console)):
        raise LayershiftError(
            f"Kernels differ from the reference on {' and '.join(wrong)}, so answers from there "
            "may be wrong. Serve with another --device or with --kernels reference, and report "
            "this output."
        )


async def _examine(devices: list[Device], console: Console) -> list[str]:
    """Print the findings as they come, and return the devices that failed."""
    async with survey(devices) as found:
        _show_survey(found, console)
        return [
            str(backend.device) for backend in found.backends if not await _check(backend, console)
        ]


def _show_survey(found: DeviceSurvey, console: Console) -> None:
    table = Table("Device", "Name", box=None, pad_edge=False)
    for title in ("Load", "Free GiB", "Heat", "Watts", "Throttled", "Kernels"):
        table.add_column(title, no_wrap=True)
    for backend, reading in zip(found.backends, found.readings, strict=True):
        table.add_row(str(backend.device), *_cells(reading), backend.kernels)
    console.print(table)
    console.print()
    console.print(f"NVML: {found.nvml}", soft_wrap=True)
    console.print("Peer copies:" if found.links else "Peer copies: none, with fewer than two GPUs")
    for (source, target), way in found.links.items():
        console.print(f"  {source} to {target}: {way}", soft_wrap=True)
    for warning in found.warnings:
        console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
    console.print()


def _cells(r: DeviceReading) -> list[str]:
    def show(form: str, *values: float | None, unit: int = 1) -> str:
        known = [form.format(value / unit) for value in values if value is not None]
        return _UNKNOWN if values[0] is None else "/".join(known)

    return [
        r.name or _UNKNOWN,
        show("{:.0%}", r.utilization),
        show("{:.1f}", r.memory_free, r.memory_total, unit=1 << 30),
        show("{:.0f}°C", r.temperature),
        show("{:.0f}", r.power_watts, r.power_limit_watts),
        _UNKNOWN if r.throttled is None else ", ".join(r.throttled) or "no",
    ]


async def _check(backend: Backend, console: Console) -> bool:
    results: list[CaseResult] = []
    with console.status(f"Checking {backend.device}") as status:
        async for result in check_kernels(backend):
            results.append(result)
            status.update(f"Checking {backend.device}: {result.case}")
    failed = [result for result in results if not result.passed]
    passed = len(results) - len(failed)
    verdict = f"{passed} of {len(results)} self-tests agree with the reference."
    console.print(f"{backend.device}: {verdict}", style="red" if failed else "green")
    for result in failed:
        console.print(f"  {result}", soft_wrap=True)
    unsupported = sorted({why for result in results for why in result.fallbacks})
    if unsupported and backend.kernels != "reference":
        names = ", ".join(unsupported)
        console.print(f"  No tuned kernel, so run in torch: {names}.", soft_wrap=True)
    return not failed
