"""`layershift doctor`."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.table import Table

from ..core.devices import Device, Reading
from ..core.errors import LayershiftError
from .flags import PLACEMENT, flag

if TYPE_CHECKING:
    from ..shards.checkup import Survey, Trial
    from ..shards.lane import Lane

UNKNOWN = "-"


def doctor(
    device: Annotated[
        list[str] | None,
        flag("--device -dev", "LIST", PLACEMENT, "What to check. Default: every GPU and the CPU."),
    ] = None,
) -> None:
    """Show the devices, and check each one's kernels against the reference."""
    from ..shards.hardware import find_devices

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
    from ..shards.checkup import survey

    async with survey(devices) as found:
        _show_survey(found, console)
        return [str(lane.device) for lane in found.lanes if not await _check(lane, console)]


def _show_survey(found: Survey, console: Console) -> None:
    table = Table("Device", "Name", box=None, pad_edge=False)
    for title in ("Load", "Free GiB", "Heat", "Watts", "Throttled", "Kernels"):
        table.add_column(title, no_wrap=True)
    for lane, reading in zip(found.lanes, found.readings, strict=True):
        table.add_row(str(lane.device), *_cells(reading), lane.kernels)
    console.print(table)
    console.print()
    console.print(f"NVML: {found.nvml}", soft_wrap=True)
    console.print("Peer copies:" if found.links else "Peer copies: none, with fewer than two GPUs")
    for (source, target), way in found.links.items():
        console.print(f"  {source} to {target}: {way}", soft_wrap=True)
    for warning in found.warnings:
        console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
    console.print()


def _cells(r: Reading) -> list[str]:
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


async def _check(lane: Lane, console: Console) -> bool:
    from ..shards.checkup import try_kernels

    trials: list[Trial] = []
    with console.status(f"Checking {lane.device}") as status:
        async for trial in try_kernels(lane):
            trials.append(trial)
            status.update(f"Checking {lane.device}: {trial.case}")
    failed = [trial for trial in trials if not trial.passed]
    verdict = f"{len(trials) - len(failed)} of {len(trials)} trials agree with the reference."
    console.print(f"{lane.device}: {verdict}", style="red" if failed else "green")
    for trial in failed:
        console.print(f"  {trial}", soft_wrap=True)
    gaps = sorted({gap for trial in trials for gap in trial.gaps})
    if gaps and lane.kernels != "reference":
        console.print(f"  No tuned kernel, so run in torch: {', '.join(gaps)}.", soft_wrap=True)
    return not failed
