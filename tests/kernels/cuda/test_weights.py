import subprocess
import sys

import numpy as np
import pytest
import torch

from layershift.core.weights import MATRIX_TYPES
from layershift.ir.values import Matrix, Stack, Vector
from layershift.kernels import registry
from layershift.kernels.cuda.weights import bundle_bytes
from layershift.kernels.dequantize import dequantize, read_bytes
from layershift.kernels.selftest import RandomWeights, make_batches, make_graph, relative_errors
from tests.kernels.cuda import shapes
from tests.kernels.cuda.device import run_steps, upload
from tests.kernels.host import run_on_host


@pytest.mark.parametrize("max_bytes", [1000, 1 << 20])
@pytest.mark.parametrize("kind", MATRIX_TYPES)
def test_rows_come_back_without_triton_however_the_upload_was_cut(kind, max_bytes):
    w = RandomWeights()
    bundle = Vector((1.0, 2.0)), Matrix(w.of_type(kind, 37, 512)), Vector(w.floats(300))
    first, matrix, last = upload(bundle, w, "cpu", False, max_bytes).values()
    rows = [36, 0, 17, 17, 15]
    expected = dequantize(read_bytes(w, bundle[1].weight), kind)[rows]
    np.testing.assert_array_equal(matrix.look_up(torch.tensor(rows, dtype=torch.int32)), expected)
    assert first.tolist() == [1, 2]
    assert last.numpy().tobytes() == read_bytes(w, bundle[2].source).tobytes()


def test_the_reference_runs_on_a_stack_of_experts():
    graph, weights = make_graph("experts MXFP4")
    steps, capacity = make_batches(graph, [9], [9])
    operands = upload(*graph.bundles.values(), weights, "cpu", tuned=False)
    got = run_steps(graph, steps, operands, "cpu", registry.reference_kernel)
    assert relative_errors(got, run_on_host(graph, weights, steps, capacity)).max() < 1e-5


@pytest.mark.parametrize("kind", MATRIX_TYPES)
def test_a_gpu_holds_about_the_bytes_of_the_file(kind):
    experts = shapes.w(kind, 32, 2816, 2816)
    bundle = Stack(experts, experts, experts), Matrix(shapes.w(kind, 32001, 4096))
    assert 1 <= bundle_bytes(bundle) / sum(parameter.nbytes for parameter in bundle) < 1.001


def test_weights_and_the_table_need_no_triton():
    imports = (
        "from layershift.kernels.cuda import launch, weights; import layershift.kernels.registry"
    )
    code = f"import sys; sys.modules['triton'] = None; {imports}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
