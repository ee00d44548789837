"""Compiles what real models launch, for a GPU that is not here, and prints a line of JSON each.

python -m tests.kernels.cuda.compiler CAPABILITY[,OTHER...] [MODEL or CASE ...]

The others are GPUs for which Triton writes the same PTX, so it is only assembled again.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from layershift.core.batch import to_arrays
from layershift.core.kv_spec import PagedKV
from layershift.ir.values import Stack
from layershift.kernels import registry
from layershift.kernels.cuda import launch
from layershift.kernels.cuda.weights import bind, bundle_bytes
from layershift.kernels.selftest import CASES, make_batches, make_graph
from tests.kernels.cuda.device import run_step, unwritten_states
from tests.kernels.cuda.shapes import DRAFTS, MODELS

# The lengths of each step's chunks. After the warm-up, no step may need a new variant.
WARM_UP = [[tokens] for tokens in launch.WARM_UP_TOKENS]
SAMPLE = [WARM_UP[0], WARM_UP[-1]]  # the matvec, and the tiles that need the most shared memory
LATER_STEPS = [[2], [3], [16], [17], [33], [64], [1] * 4, [1] * 16, [1] * 48, [1, 1, 254]]


def run(graph, lengths, cache_type):
    """Nothing is computed, so the memory is never touched."""
    (step,), capacity = make_batches(graph, lengths, [max(lengths)], cache_type)
    (bundle,) = graph.bundles.values()
    operands = bind(bundle, torch.empty(bundle_bytes(bundle), dtype=torch.uint8), tuned=True)
    batch = to_arrays(step).map(torch.from_numpy)
    operands |= unwritten_states(graph, capacity, "cpu")
    run_step(graph, batch, operands, registry.gpu_kernel)
    if counting := {
        stack: replace(operands[stack], heat=torch.empty(stack.count, dtype=torch.int64))
        for stack in bundle
        if isinstance(stack, Stack)
    }:
        run_step(graph, batch, operands | counting, registry.gpu_kernel)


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


def loop_instructions(cubin):
    """How often each instruction occurs in the longest loop."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\S+)(.*?);", dump(cubin, "-sass"))
    jumps = [
        (int(rest.split()[-1], 16), int(at, 16)) for at, name, rest in lines if name[:3] == "BRA"
    ]
    start, end = max(jumps, key=lambda jump: jump[1] - jump[0])
    return Counter(name for at, name, _ in lines if start <= int(at, 16) <= end)


def describe(compiled, cubin, meta):
    usage = dict(re.findall(r"(REG|STACK):(\d+)", dump(cubin, "-res-usage")))
    return {
        "kernel": compiled.name,
        "type": meta.get("FORMAT", [None])[0],
        "registers": int(usage["REG"]),
        "stack": int(usage["STACK"]),
        "shared": compiled.metadata.shared,
        "loop": loop_instructions(cubin) if compiled.name == "_matvec" else None,
    }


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
                found = {"capability": capability} | context | describe(compiled, cubin, meta)
                print(json.dumps(found), flush=True)

    launch.launcher = compile_only
    for model in models or MODELS:
        graph = make_graph(model)[0] if model in CASES else (MODELS | DRAFTS)[model]
        has_kv_cache = any(isinstance(state, PagedKV) for state in graph.states)
        for cache_type in ("f16", "f32", "q8_0") if has_kv_cache else ("f16",):
            for lengths in SAMPLE if model in ("other_types", *CASES) else WARM_UP + LATER_STEPS:
                context = {"model": model, "cache": cache_type, "late": lengths not in WARM_UP}
                run(graph, lengths, cache_type)


if __name__ == "__main__":
    main(*sys.argv[1:])
