"""Time three real models' shapes in random weights, with no download, in under nine minutes.

python -m benchmarks.gpu [--device cuda:0,cuda:1] [--llama-bench PATH] [-o gpu.json]
python -m benchmarks.gpu --device cpu --tiny

Each part runs in a process of its own and reports as it goes, since a fault on a GPU ends its
process: what was measured until then is kept, and the next part starts afresh. One model at a time
lies in the temporary folder, which TMPDIR chooses.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import accumulate
from multiprocessing.connection import Connection
from pathlib import Path

import uvloop

from benchmarks.gpu_parts import (
    Figures,
    Json,
    Load,
    describe_machine,
    time_model,
    time_offloaded,
    write_model,
)
from benchmarks.llama_bench import time_llama_cpp
from benchmarks.shapes import SHAPES
from layershift import LayershiftError
from layershift.core.config import show_size

Part = Callable[[], Figures]

SECONDS = 520  # for everything; a part that runs out of time is stopped
_MACHINE_SECONDS = 60
_LATER_MODEL_SECONDS = 85  # kept for each; the first may take more, as it compiles most kernels
_OFFLOADED_SECONDS = 120  # kept for the last model, a mixture, with its experts on the host
_LLAMA_CPP_SHARE = 0.3  # of a model's time, kept for llama.cpp
# Over the weights: what no start does without, and what surely holds the KV cache and scratch.
_LEAST_HEADROOM, _HEADROOM = 1.05, 1.25
_SHOWN_KERNELS = 10

# The prompt and the reply are as in llama-bench's pp512 and tg128.
FULL = Load(
    ("llama3-8b", "qwen35-9b", "qwen3-30b-a3b"), 512, 128, 4096, (2, 4, 8, 16, 32), 3, 1 << 30
)
TINY = Load(("llama3-tiny", "qwen35-9b-tiny", "qwen3-moe-tiny"), 32, 8, 64, (2, 4), 1, 1 << 24)


def offloaded_title(shape: str) -> str:
    return f"{shape}, experts on the host"


def choose_shards(layers: int, nbytes: int, free: dict[str, int]) -> list[tuple[str, int]]:
    """Each shard's device and boundary, on as few devices as hold the model; empty if none do.

    A model on one device gets a second, empty shard, to which a layer can move.
    """
    devices, totals = list(free), list(accumulate(free.values()))
    if totals[-1] < nbytes * _LEAST_HEADROOM:
        return []
    if totals[0] >= nbytes * _HEADROOM or len(devices) == 1:
        return [(device, layers) for device in (devices * 2)[:2]]
    enough = next((total for total in totals if total >= nbytes * _HEADROOM), totals[-1])
    used = zip(devices, totals, strict=True)
    return [(device, round(layers * total / enough)) for device, total in used if total <= enough]


class ModelRun:
    """The cases of one model. Its file is written in `folder` when the first of them needs it."""

    def __init__(self, shape: str, folder: Path, machine: Json, llama_bench: Path | None) -> None:
        self._shape, self._model, self._path = shape, SHAPES[shape], folder / f"{shape}.gguf"
        self._machine, self._llama_bench = machine, llama_bench
        self._nbytes = sum(tensor.nbytes for tensor in self._model.tensors())
        self._needs = f"Its weights take {show_size(self._nbytes)}"
        self._written: Json = {}

    def resident(self, load: Load, deadline: float) -> Json:
        free, layers = self._machine["free_bytes"], self._model.layers
        if not (shards := choose_shards(layers, self._nbytes, free)):
            total = show_size(sum(free.values()))
            return {"skipped": f"{self._needs}, and the devices have {total} free."}
        bandwidths = self._machine["bytes_per_second"]
        part = partial(time_model, self._shape, self._path, shards, load, bandwidths)
        used = [device for device, _ in shards[: 1 if shards[0][1] == layers else None]]
        found = self._ours(part, deadline)
        return found | self._theirs(found, used, load, deadline)

    def offloaded(self, load: Load, deadline: float) -> Json:
        """llama.cpp gets as many layers' experts on the GPU as our cache has room for."""
        device = next(iter(self._machine["free_bytes"]))
        load = load._replace(streams=load.streams[1:2], repeats=1)  # it is slower, so do less
        found = self._ours(partial(time_offloaded, self._shape, self._path, device, load), deadline)
        cpu_moe = math.ceil(self._model.layers * (1 - found.get("cached_share", 0)) - 0.1)
        theirs = self._theirs(found, [device], load, deadline, cpu_moe)
        return found | ({"llama_cpp_ncmoe": cpu_moe} | theirs if theirs else {})

    def _ours(self, part: Part, deadline: float) -> Json:
        if not self._written:
            if (room := shutil.disk_usage(self._path.parent).free) < self._nbytes * _LEAST_HEADROOM:
                return {"skipped": f"{self._needs}, and TMPDIR has {show_size(room)} free."}
            write = partial(write_model, self._shape, self._path)
            self._written = {"weight_bytes": self._nbytes}
            self._written |= run_apart(write, deadline - time.monotonic())
        if "failure" in self._written:
            return self._written
        share = 1 - _LLAMA_CPP_SHARE * bool(self._llama_bench)
        return self._written | run_apart(part, (deadline - time.monotonic()) * share)

    def _theirs(
        self,
        ours: Json,
        devices: list[str],
        load: Load,
        deadline: float,
        cpu_moe: int | None = None,
    ) -> Json:
        if not self._llama_bench or "skipped" in ours or "failure" in self._written:
            return {}
        seconds = deadline - time.monotonic()
        return time_llama_cpp(self._llama_bench, self._path, devices, load, seconds, cpu_moe)


def run_all(typed: str | None, load: Load, llama_bench: Path | None) -> Iterator[tuple[str, Json]]:
    deadline = time.monotonic() + SECONDS
    machine = run_apart(partial(describe_machine, typed, load), _MACHINE_SECONDS)
    if "failure" in machine:
        raise SystemExit(machine["failure"])
    yield "machine", machine
    for done, shape in enumerate(load.shapes, 1):
        kept = _LATER_MODEL_SECONDS * (len(load.shapes) - done) + _OFFLOADED_SECONDS
        with tempfile.TemporaryDirectory() as folder:
            run = ModelRun(shape, Path(folder), machine, llama_bench)
            yield shape, run.resident(load, deadline - kept)
            if done == len(load.shapes):
                yield offloaded_title(shape), run.offloaded(load, deadline)


def run_apart(part: Part, seconds: float) -> Json:
    """All that a part reports before it ends, fails or runs out of time."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(part, sender))
    with closing(sender):
        process.start()
    results: Json = {}
    try:
        while receiver.poll(max(0, deadline - time.monotonic())):
            results |= receiver.recv()
        results["failure"] = f"Stopped after {seconds:.0f} s."
    except EOFError:
        process.join(max(1, deadline - time.monotonic()))
        if process.exitcode:
            results.setdefault("failure", f"Its process ended with status {process.exitcode}.")
    finally:
        receiver.close()
        process.kill()
        process.join()
    return results


def _report(part: Part, sender: Connection) -> None:
    async def relay() -> None:
        async for figures in part():
            sender.send(figures)

    try:
        uvloop.run(relay())
    except LayershiftError as error:
        sender.send({"failure": str(error)})
    except Exception as error:
        sender.send({"failure": f"{type(error).__name__}: {error}"})
        raise


def show(title: str, figures: Json) -> None:
    figures = dict(figures)
    ours, by_kernel = figures.pop("tokens_per_second", {}), figures.pop("by_kernel", {})
    theirs = figures.pop("llama_cpp_tokens_per_second", {})
    print(title)
    for name, value in figures.items():
        print(f"  {name.replace('_', ' '):<24}{_show(value)}")
    if ours or theirs:
        print(f"  {'tokens a second':<24}{'layershift':>10}", " llama.cpp   ratio" * bool(theirs))
    for name in ours | theirs:
        cells = [f"{speeds[name]:,.1f}" if name in speeds else "" for speeds in (ours, theirs)]
        ratio = f"{ours[name] / theirs[name]:.2f}" if all(cells) else ""
        print(f"    {name:<22}{cells[0]:>10}{cells[1]:>11}{ratio:>8}".rstrip())
    for name, kernels in by_kernel.items():
        total, launches = (sum(row[key] for row in kernels) for key in ("microseconds", "launches"))
        print(f"  {name}: {total:,.0f} µs in {launches:,.0f} traced launches")
        for row in kernels[:_SHOWN_KERNELS]:
            print("    {microseconds:>10,.1f} µs {launches:>6.1f}  {kernel:.60}".format(**row))
    print(flush=True)


def _show(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
    if isinstance(value, dict):
        return ", ".join(f"{k} {_show(v)}" for k, v in value.items() if v is not None)
    if isinstance(value, list | tuple):
        return ", ".join(map(_show, value)) or "none"
    return f"{value:,}" if isinstance(value, int) else str(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", metavar="LIST", help="default: every GPU")
    parser.add_argument(
        "--llama-bench", metavar="PATH", help="also time llama.cpp with this program"
    )
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try this command")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="also write JSON")
    asked = parser.parse_args()
    program = asked.llama_bench and shutil.which(asked.llama_bench)
    if asked.llama_bench and not program:
        raise SystemExit(f"{asked.llama_bench} is no program. Give the path of llama-bench itself.")
    results: dict[str, Json] = {}
    try:
        if asked.output:
            asked.output.write_text("{}\n")  # better to fail now than after the first part
        load, llama_bench = TINY if asked.tiny else FULL, program and Path(program).absolute()
        for title, figures in run_all(asked.device, load, llama_bench):
            results[title] = figures
            show(title, figures)
            if asked.output:
                asked.output.write_text(json.dumps(results, indent=2) + "\n")
    except OSError as error:
        raise SystemExit(str(error)) from error
    if failed := [
        title for title, found in results.items() if any("failure" in key for key in found)
    ]:
        raise SystemExit(f"These parts failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
