"""`layershift doctor`."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.table import Table

from ..core.devices import Device, DeviceReading
from ..core.errors import LayershiftError
from .args import PLACEMENT, flag

if TYPE_CHECKING:
    from ..shards.backend import Backend
    from ..shards.selftest import CaseResult, DeviceSurvey

UNKNOWN = "-"


def doctor(
    device: Annotated[
        list[str] | None,
        flag("--device -dev", "LIST", PLACEMENT, "What to check. Default: every GPU and the CPU."),
    ] = None,
) -> None:
    """Show the devices, and check each one's kernels against the reference."""
    from ..shards.devices import find_devices

    devices = list(dict.fromkeys(find_devices(device)))
    console = Console(markup=False, highlight=False, emoji=False)
    if wrong := asyncio.run(_examine(devices, console)):
        raise LayershiftError(
            f"Kernels differ from the reference on {' and '.join(wrong)}, so answers from there "
            "may be wrong. Serve with another --device or with --kernels reference, and report "
            "this output."
        )


async def _examine(devices: list[Device], console: Console) -> list[str]:
    """Print the findings as they come, and return the devices that failed."""
    from ..shards.selftest import survey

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
        return UNKNOWN if values[0] is None else "/".join(known)

    return [
        r.name or UNKNOWN,
        show("{:.0%}", r.utilization),
        show("{:.1f}", r.memory_free, r.memory_total, unit=1 << 30),
        show("{:.0f}°C", r.temperature),
        show("{:.0f}", r.power_watts, r.power_limit_watts),
        UNKNOWN if r.throttled is None else ", ".join(r.throttled) or "no",
    ]


async def _check(backend: Backend, console: Console) -> bool:
    from ..shards.selftest import check_kernels

    trials: list[CaseResult] = []
    with console.status(f"Checking {backend.device}") as status:
        async for trial in check_kernels(backend):
            trials.append(trial)
            status.update(f"Checking {backend.device}: {trial.case}")
    failed = [trial for trial in trials if not trial.passed]
    verdict = f"{len(trials) - len(failed)} of {len(trials)} trials agree with the reference."
    console.print(f"{backend.device}: {verdict}", style="red" if failed else "green")
    for trial in failed:
        console.print(f"  {trial}", soft_wrap=True)
    gaps = sorted({gap for trial in trials for gap in trial.gaps})
    if gaps and backend.kernels != "reference":
        console.print(f"  No tuned kernel, so run in torch: {', '.join(gaps)}.", soft_wrap=True)
    return not failed
