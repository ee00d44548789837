"""llama.cpp's speeds for what `benchmarks.gpu` measures, from its own benchmark programs."""

from __future__ import annotations

import json
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu_parts import SHORT_PROMPT, Json, Load, decode_name, prefill_name, streams_name


def time_llama_cpp(
    llama_bench: Path,
    model: Path,
    devices: Sequence[str],
    load: Load,
    seconds: float,
    cpu_moe: int | None = None,
) -> Json:
    """Run llama-bench, and llama-batched-bench if it lies beside it, on the same GPUs.

    With `cpu_moe`, that many layers keep their experts on the host, and steps are as large as ours.
    """
    deadline, speeds = time.monotonic() + seconds, {}
    gpus = [device.replace("cuda:", "CUDA") for device in devices if device.startswith("cuda")]
    common = ["-m", model, "-ngl", 999 if gpus else 0, "-fa", 1]
    if cpu_moe is not None:
        common += ["-ncmoe", cpu_moe, "-b", load.depth, "-ub", load.depth]

    flags = ["-p", f"{load.prompt},{load.depth}", "-n", load.reply, "-d", f"0,{load.depth}"]
    flags += ["-r", load.repeats, "-dev", "/".join(gpus) or "none", "-o", "jsonl"]
    rows, problem = _run([llama_bench, *common, *flags], deadline)
    for row in rows:
        if row["n_gen"]:
            speeds[decode_name(row["n_depth"])] = row["avg_ts"]
        elif not row["n_depth"]:
            speeds[prefill_name(row["n_prompt"])] = row["avg_ts"]
    found: Json = {"llama_cpp_tokens_per_second": speeds}
    if rows:
        found["llama_cpp"] = {key: rows[0][key] for key in ("build_commit", "backends")}

    batched = llama_bench.with_name("llama-batched-bench")
    if not problem and batched.exists():
        # Its last line is sometimes missing, so the first count runs again at the end.
        counts = ",".join(map(str, [*load.streams, load.streams[0]]))
        flags = ["-npp", SHORT_PROMPT, "-ntg", load.reply, "-npl", counts]
        flags += ["-c", load.context, "-dev", ",".join(gpus) or "none", "--output-format", "jsonl"]
        rows, problem = _run([batched, *common, *flags], deadline)
        # As for us, the time includes the short prompts.
        speeds |= {streams_name(row["pl"]): row["pl"] * row["tg"] / row["t"] for row in rows}
    return found | ({"llama_cpp_failure": problem} if problem else {})


def _run(command: Sequence[object], deadline: float) -> tuple[list[Json], str | None]:
    """The lines of JSON that a program printed, and why it ended early if it did."""
    arguments, problem = list(map(str, command)), None
    name, seconds = Path(arguments[0]).name, max(0, deadline - time.monotonic())
    try:
        ended = subprocess.run(arguments, capture_output=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired as late:
        output, problem = late.stdout or b"", f"{name} was stopped after {seconds:.0f} s."
    else:
        output = ended.stdout
        if ended.returncode:
            last = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            problem = f"{name} ended with status {ended.returncode}: {last}"
    lines = output.decode(errors="replace").splitlines()
    return [json.loads(line) for line in lines if line[:1] + line[-1:] == "{}"], problem
