import subprocess
import sys

import numpy as np
import pytest
import torch

from layershift.core.weights import Weight
from layershift.kernels import ops, reference
from layershift.kernels.cuda import table
from layershift.kernels.cuda.weights import bundle_bytes
from layershift.kernels.dequantize import dequantize, read_bytes
from layershift.kernels.graph import Graph
from layershift.kernels.parameters import Matrix, Stack, Vector
from layershift.kernels.trials.cases import make_graph
from layershift.kernels.trials.steps import make_steps, relative_errors
from layershift.kernels.trials.weights import TUNED_TYPES, RandomWeights
from tests.kernels.cuda.device import run_steps, upload
from tests.kernels.host import run_on_host


@pytest.mark.parametrize("most_bytes", [1000, 1 << 20])
@pytest.mark.parametrize("kind", [*TUNED_TYPES, "IQ2_XS"])
def test_rows_come_back_without_triton_however_the_upload_was_cut(kind, most_bytes):
    w = RandomWeights()
    bundle = Vector((1.0, 2.0)), Matrix(w.of_type(kind, 37, 512)), Vector(w.floats(300))
    first, matrix, last = upload(bundle, w, "cpu", False, most_bytes).values()
    rows = [36, 0, 17, 17, 15]
    expected = dequantize(read_bytes(w, bundle[1].weight), kind)[rows]
    np.testing.assert_array_equal(matrix.look_up(torch.tensor(rows, dtype=torch.int32)), expected)
    assert matrix.needs_host == (kind not in TUNED_TYPES)
    assert first.tolist() == [1, 2]
    assert last.numpy().tobytes() == read_bytes(w, bundle[2].source).tobytes()


def test_the_reference_runs_on_a_stack_of_experts():
    graph, weights = make_graph("experts MXFP4")
    steps, capacity = make_steps(graph, [9], [9])
    operands = upload(*graph.bundles.values(), weights, "cpu", tuned=False)
    got = run_steps(graph, steps, operands, "cpu", reference.kernel_for)
    assert relative_errors(got, run_on_host(graph, weights, steps, capacity)).max() < 1e-5


def test_a_card_holds_about_the_bytes_of_the_file():
    experts = Weight("experts", "MXFP4", (32, 2880, 2880), 32 * 2880 * 90 * 17)
    head = Weight("head", "Q6_K", (32001, 4096), 32001 * 16 * 210)
    bundle = Stack(experts, experts, experts), Matrix(head)
    assert 1 <= bundle_bytes(bundle) / sum(parameter.nbytes for parameter in bundle) < 1.001


def test_a_type_without_a_decoder_is_a_gap_for_the_reference():
    w = RandomWeights()
    x = ops.embed(w.floats(3, 256))
    op = Graph([ops.matmul(x, w.of_type("IQ2_XS", 3, 256), w.of_type("Q4_K", 3, 256))]).logits
    assert table.gaps(op) == ["IQ2_XS"]
    assert table.kernel_for(op) is reference.kernel_for(op)


def test_weights_and_gaps_need_no_triton():
    imports = "from layershift.kernels.cuda import launch, table, weights"
    code = f"import sys; sys.modules['triton'] = None; {imports}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
