"""Runs a graph's batches on the CPU, with the C kernels or the reference."""

import numpy as np

from layershift.core.batch import to_arrays
from layershift.kernels.cpu.runner import CpuRunner, Operands, ThreadTeam
from layershift.kernels.cpu.weights import load_bundle
from layershift.kernels.selftest import in_order


def run_on_host(graph, reader, steps, capacity, library=None, threads=1):
    (bundle,) = graph.bundles.values()
    # All ones is a NaN in each float type: state that was never written must not be read.
    shapes = {s: (capacity.units(s), s.unit_bytes(capacity.cache_type)) for s in graph.states}
    states = {state: np.full(shape, 255, np.uint8) for state, shape in shapes.items()}
    stage, team = graph.stage(range(1)), library and ThreadTeam(library, threads)
    try:
        operands = Operands(stage, capacity, load_bundle(bundle, reader, library), states)
        runner = CpuRunner(stage, operands, team)
        return in_order(steps, [runner.replay(to_arrays(step), None).copy() for step in steps])
    finally:
        if team:
            team.stop()
