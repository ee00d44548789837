"""Compiles what real models launch, for a GPU that is not here, and prints a line of JSON each.

python -m tests.kernels.cuda.compiler CAPABILITY[,OTHER...] [MODEL or CASE[:OPTION] ...]

The others are GPUs for which Triton writes the same PTX, so it is only assembled again.
Each model runs a few steps with the likeliest kernels. The option is `all` for every candidate,
`steps` for the warm-up and many later steps, or counts of tokens such as `8,32`. A tensor type,
such as Q4_K, is a model of one matrix, whose inner loop is printed too.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from layershift.core.kv_spec import PagedKV
from layershift.core.weights import MATRIX_TYPES
from layershift.ir.values import Stack
from layershift.kernels import registry
from layershift.kernels.cuda import launch, mailbox
from layershift.kernels.cuda.ungroup import ungroup
from layershift.kernels.cuda.weights import bind, bundle_bytes
from layershift.kernels.selftest import CASES, make_batches, make_graph
from layershift.shards.cuda.autotune import SIZES
from tests.kernels.cuda import device
from tests.kernels.cuda.device import likeliest, raw_states, run_planned
from tests.kernels.cuda.shapes import MODELS, OTHERS, w

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # the most for one program
SINE_BYTES = 32  # the maths library reduces huge angles in an array on the stack: not a spill
ALIKE = 80, 86, 89  # Triton writes the same PTX for these

# The lengths of each step's chunks. After the warm-up, no step may need a new variant.
WARM_UP = [[1 + size] for size in (0, *list(SIZES)[:-1])]
LATER_STEPS = [[3], [16], [32], [64], [1] * 4, [1] * 16, [1] * 48, [1, 1, 254], [2048]]
SAMPLE = [[1], [32], [513]]  # the matvec, and the tiles that need the most registers and memory


RARE_TYPES = ("f32", "q5_0/q4_0")
CACHE_TYPES = ("f16", "q8_0", *RARE_TYPES)
SAME_HEADS = ("qwen35", "qwen3_moe")  # other models have their sizes, so rare types skip them


def run(graph, lengths, cache_type, choose):
    """Nothing is computed, so the memory is never touched."""
    steps, capacity = make_batches(graph, lengths, [max(lengths)], cache_type)
    (bundle,) = graph.bundles.values()
    operands = bind(bundle, torch.empty(bundle_bytes(bundle), dtype=torch.uint8), tuned=True)
    counting = {
        stack: replace(operands[stack], heat=torch.empty(stack.count, dtype=torch.int64))
        for stack in bundle
        if isinstance(stack, Stack)
    }
    states, stage = raw_states(graph, capacity, "cpu"), graph.stage(range(1))
    for own in [operands, operands | counting] if counting else [operands]:
        next(run_planned(stage, steps, capacity, own, states, "cpu", choose))


def run_offload(tokens, width, used):
    """Launch the kernels that share a layer's experts with the CPU."""
    words, floats = torch.empty(16, dtype=torch.int64), torch.empty(tokens, width)
    ints = torch.empty(tokens, dtype=torch.int32)
    box = mailbox.Mailbox(words, words, floats, floats, floats, words, words, ints)
    batch = SimpleNamespace(tokens=ints, chunks=ints, slots=ints)
    mailbox.post(box, batch, used << 4, floats[:, used:], torch.empty(tokens, 2 * used), words)
    mailbox.collect(box, floats, deadline=used)
    for kind in MATRIX_TYPES:
        ungroup(w(kind, width, 256 * used), words[used:], used)


def every_candidate(op, candidates):
    def run_all(batch, **arguments):
        return [kernel(batch, **arguments) for kernel in candidates.values()][0]  # noqa: RUF015

    return run_all


def assemble(compiled, capability):
    ptx = re.sub(r"\.target sm_\d+", f".target sm_{capability}", compiled.asm["ptx"])
    backend = make_backend(GPUTarget("cuda", capability, 32))
    return backend.make_cubin(ptx, {}, compiled.metadata, capability)


def dump(cubin, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        return subprocess.check_output(
            [tool, option, file.name], text=True, stderr=subprocess.DEVNULL
        )


def inner_loops(cubin):
    """How often each instruction occurs in each innermost loop that multiplies weights."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\S+)(.*?);", dump(cubin, "-sass"))
    jumps = [
        (int(rest.split()[-1], 16), int(at, 16)) for at, name, rest in lines if name[:3] == "BRA"
    ]
    loops = [(start, end) for start, end in jumps if start < end]
    inner = [(a, b) for a, b in loops if sum(a <= start and end <= b for start, end in loops) == 1]
    counts = [Counter(name for at, name, _ in lines if a <= int(at, 16) <= b) for a, b in inner]
    return [c for c in counts if c["HMMA.16816.F32"] or c["FFMA"] >= 32]


def describe(compiled, cubin, meta, model):
    usage = dict(re.findall(r"(REG|STACK):(\d+)", dump(cubin, "-res-usage")))
    formats = [each.value for each in meta.get("FORMATS", ())] or [meta.get("FORMAT", [""])]
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        "types": " ".join(format[0] for format in formats),
        "tokens": meta.get("TOKENS"),
        "registers": int(usage["REG"]),
        "stack": int(usage["STACK"]),
        "shared": compiled.metadata.shared,
        "loops": inner_loops(cubin) if "FORMATS" in meta and model in MATRIX_TYPES else [],
        "system_scope": sorted(set(re.findall(r"\b\w+(?:\.\w+)*\.sys(?:\.\w+)*", ptx))),
        "is_dependent": compiled.metadata.launch_pdl,
        # The first of these in the code: a dependent kernel must wait before it touches memory.
        "first": re.search(r"griddepcontrol.wait|(ld|st|atom|red)\.global|cp\.async", ptx)[0],
    }


@cache
def compiled_for(capabilities, *models):
    """Run this program, since Triton either interprets or compiles for a whole process."""
    output = subprocess.check_output(
        [sys.executable, "-m", __name__, ",".join(map(str, capabilities)), *models],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    return [json.loads(line) for line in output.splitlines()]


def variants(capability, *models):
    found = compiled_for(ALIKE if capability in ALIKE else (capability,), *models)
    return [variant for variant in found if variant["capability"] == capability]


def assert_fit(compiled, capability):
    assert not [v for v in compiled if v["shared"] > 1024 * SHARED_KIB[capability]]
    # The matvec multiplies codes as subnormal floats, so nothing may flush those to zero.
    assert not [v for v in compiled for loop in v["loops"] if any("FTZ" in name for name in loop)]
    if capability >= 80:
        assert not [v for v in compiled if v["stack"] > SINE_BYTES * (v["kernel"] == "_angles")]


def main(capabilities, *models):
    first, *others = map(int, capabilities.split(","))
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", first, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    seen = set()

    def compile_only(kernel, grid, *args, **meta):
        compiled = kernel.warmup(*args, grid=grid, **meta)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            cubins = {first: compiled.asm["cubin"]} | {c: assemble(compiled, c) for c in others}
            for capability, cubin in cubins.items():
                found = {"capability": capability} | context | describe(compiled, cubin, meta, name)
                print(json.dumps(found), flush=True)

    launch.launcher = compile_only
    torch.mm = lambda a, b, out_dtype: torch.empty(len(a), b.shape[1], dtype=out_dtype)
    device.USES_PDL = first >= 90
    for model in models or [*MODELS, "sampling", "offload"]:
        name, _, option = model.partition(":")
        if name == "sampling":
            context = {"model": name, "cache": None, "late": False}
            for vocabulary in 32_000, 151_936, 262_144:
                registry.gpu_sampler()(torch.empty(2, vocabulary), torch.empty(2, 5).double(), 64)
            continue
        if name == "offload":
            context = {"model": name, "cache": None, "late": False}
            run_offload(3, 2048, 8)
            context["late"] = True
            run_offload(1, 72, 1)
            continue
        graph = make_graph(name)[0] if name in CASES else (MODELS | OTHERS)[name]
        steps = {"": SAMPLE, "all": SAMPLE, "steps": WARM_UP + LATER_STEPS}.get(option)
        has_kv_cache = any(isinstance(state, PagedKV) for state in graph.states)
        for cache_type in CACHE_TYPES if has_kv_cache else ("f16",):
            if cache_type in RARE_TYPES and name in SAME_HEADS:
                continue
            for lengths in steps or [[int(count)] for count in option.split(",")]:
                is_late = option == "steps" and lengths not in WARM_UP
                context = {"model": name, "cache": cache_type, "late": is_late}
                run(graph, lengths, cache_type, every_candidate if option == "all" else likeliest)


if __name__ == "__main__":
    main(*sys.argv[1:])
