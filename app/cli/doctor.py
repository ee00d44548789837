"""`layershift doctor`: show the versions and the devices, and run the kernels' self-tests."""

import asyncio
import json
import sys
from contextlib import redirect_stdout

from rich.console import Console
from rich.table import Table

from ..core.config import Settings
from ..core.errors import LayershiftError
from ..core.request import Json
from ..shards.report import MachineReport, failed_tests
from .args import DoctorFlags

_UNKNOWN = "-"


def run(flags: DoctorFlags) -> None:
    report, out = MachineReport(Settings(cache_dir=flags.cache_dir)), sys.stdout

    def show() -> None:
        if flags.as_json:
            print(json.dumps(report.data(), indent=2, allow_nan=False), file=out, flush=True)
        else:
            _show(report.data(), Console(file=out, markup=False, highlight=False, emoji=False))

    # Triton prints its compiler's errors, which must not end up in the JSON.
    with Console(stderr=True).status("Opening the devices") as status, redirect_stdout(sys.stderr):
        asyncio.run(report.examine(flags.devices, status.update, on_fatal=show))
    show()
    if not (found := report.data())["ok"]:
        raise LayershiftError(_verdict(found))


def _verdict(report: Json) -> str:
    sentences = [report["fatal"]] if report["fatal"] else []
    if unusable := [device["device"] for device in report["devices"] if device["problem"]]:
        sentences.append(f"{' and '.join(unusable)} cannot be used. The report says why.")
    if wrong := [device["device"] for device in report["devices"] if failed_tests(device)]:
        sentences.append(
            f"Kernels differ from the reference on {' and '.join(wrong)}, so answers from there "
            "may be slow or wrong. Serve with another --device or with --kernels reference, and "
            "report the output of layershift doctor --json."
        )
    return " ".join(sentences)


def _show(report: Json, console: Console) -> None:
    def say(text: str, style: str | None = None) -> None:
        console.print(text, style=style, soft_wrap=True)

    table = Table("Device", "Name", box=None, pad_edge=False)
    for title in ("Load", "Free GiB", "Heat", "Watts", "Throttled", "Kernels"):
        table.add_column(title, no_wrap=True)
    for device in report["devices"]:
        table.add_row(device["device"], *_cells(device))
    console.print(table)
    say("")
    for device in report["devices"]:
        if device["capability"]:
            say(f"{device['label']}: compute capability {device['capability']}")
    versions = (f"{name} {version}" for name, version in report["versions"].items() if version)
    say(f"Versions: {', '.join(versions)}")
    say(f"NVML: {report['nvml']}")
    say("Peer copies:" if report["links"] else "Peer copies: none, with fewer than two GPUs")
    for link in report["links"]:
        say(f"  {link['from']} to {link['to']}: {link['path']}")
    for warning in report["warnings"]:
        say(f"Warning: {warning}", "yellow")
    say("")
    for device in report["devices"]:
        name, tests, failed = device["device"], device["self_tests"], failed_tests(device)
        if problem := device["problem"]:
            say(f"{name} cannot be used: {problem['cause']}. {problem['remedy']}", "red")
        if tests:
            agree = f"{len(tests) - len(failed)} of {len(tests)} self-tests agree"
            say(f"{name}: {agree} with the reference.", "red" if failed else "green")
        for test in failed:
            say(f"  {test['case']}: {test['finding']}")
        if earlier := device["earlier_starts"]:
            counts = f"{earlier['passed']} passed, {len(earlier['failed'])} failed"
            say(f"  Self-tests at earlier starts: {counts}.", "red" if earlier["failed"] else None)
            for kernel, problem in earlier["failed"].items():
                say(f"    {kernel}: {problem}")
        fallbacks = sorted({operation for test in tests for operation in test["fallbacks"]})
        if fallbacks and device["kernels"] != "reference":
            say(f"  No tuned kernel, so run in torch: {', '.join(fallbacks)}.")
    if report["fatal"]:
        say(report["fatal"], "red")


def _cells(device: Json) -> list[str]:
    def show(form: str, *fields: str, unit: int = 1) -> str:
        known = [form.format(device[field] / unit) for field in fields if device[field] is not None]
        return _UNKNOWN if device[fields[0]] is None else "/".join(known)

    return [
        device["name"] or _UNKNOWN,
        show("{:.0%}", "utilization"),
        show("{:.1f}", "memory_free", "memory_total", unit=1 << 30),
        show("{:.0f}°C", "temperature"),
        show("{:.0f}", "power_watts", "power_limit_watts"),
        _UNKNOWN if device["throttled"] is None else ", ".join(device["throttled"]) or "no",
        device["kernels"] or _UNKNOWN,
    ]
