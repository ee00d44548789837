"""Some of a layer's experts at a time, each repacked on the GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from layershift.core.weights import MATRIX_TYPES
from layershift.ir import ops
from layershift.ir.graph import Graph
from layershift.ir.values import Stack
from layershift.kernels import registry
from layershift.kernels.cuda.weights import expert_room, repack
from layershift.kernels.dequantize import read_bytes
from layershift.kernels.selftest import CASES, RandomWeights, make_batches, relative_errors
from tests.kernels.cuda.device import run_steps, upload


@pytest.mark.parametrize("kind", MATRIX_TYPES)
@pytest.mark.parametrize("rows", [5, 35])  # a part of a panel, alone or after whole ones
def test_the_gpu_packs_an_expert_as_the_host_does(device, kind, rows):
    w = RandomWeights()
    stack = Stack(*(w.of_type(kind, 2, *shape) for shape in ((256, 512), (256, 256), (rows, 256))))
    packed = upload((stack,), w, device)[stack]
    plain = np.concatenate([read_bytes(w, weight).ravel() for weight in stack.expert(1)])
    slots = torch.zeros((2, expert_room(stack)), dtype=torch.uint8, device=device)
    repack(stack, torch.from_numpy(plain).to(device), slots[1])
    for got, expected in zip(replace(packed, experts=slots)[1], packed[1], strict=True):
        assert torch.equal(got.data, expected.data)
    assert not slots[0].any()


@pytest.mark.parametrize(("tokens", "kernel"), [(2, "matvec"), (4, "mma"), (7, "tiles"), (7, None)])
def test_waves_add_up_to_the_whole_and_assignments_are_counted(device, tokens, kernel):
    def kernel_for(op):
        if not (kernel and op.name == "experts"):
            return registry.gpu_fallback(op)
        candidates = registry.gpu_candidates(
            op, 1 if kernel == "matvec" else 8, torch.device(device)
        )
        return next(found for name, found in candidates.items() if name.startswith(kernel))

    def run(graph, **changes):
        given = operands | {stack: replace(whole, **changes)}
        return run_steps(graph, steps, given, device, kernel_for)

    def wave(*experts):
        kept = whole.addresses.clone()  # changed in place: the guard finds experts by their table
        whole.addresses[[e for e in range(5) if e not in experts]] = 0
        total = run(graph, experts={int(kept[e]): whole.experts[e] for e in experts})
        whole.addresses.copy_(kept)
        return total

    w = RandomWeights()
    mixed = CASES["experts MXFP4"](w)
    graph, stack = Graph([ops.outputs(mixed)]), mixed.op.arguments["stack"]
    steps, _ = make_batches(graph, [tokens], [tokens])
    operands = upload(*graph.bundles.values(), w, device, tuned=False)
    whole, heat = operands[stack], torch.zeros(5, dtype=torch.int64, device=device)

    expected, parts = run(graph, heat=heat), [wave(0, 3), wave(1, 2, 4)]
    assert relative_errors(sum(parts), expected).max() < 1e-6
    assert all(part.any() for part in parts) and not wave().any()
    routing = run(Graph([ops.outputs(mixed.op.arguments["routing"])]))
    chosen = routing[:, : routing.shape[1] // 2].astype(int).ravel()
    assert heat.tolist() == np.bincount(chosen, minlength=5).tolist()
