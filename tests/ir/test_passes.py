"""The matmul fusion that every graph gets."""

import numpy as np
import pytest

from layershift.ir import ops
from layershift.ir.graph import Graph
from layershift.kernels.dequantize import read_bytes
from layershift.kernels.selftest import (
    VOCABULARY,
    RandomWeights,
    make_batches,
    relative_errors,
    rows,
)
from tests.kernels.host import run_on_host

WIDTH = 8


@pytest.fixture
def w():
    return RandomWeights()


def project(w, x):
    return ops.matmul(x, w.floats(WIDTH, x.width))


def names(graph_or_stage):
    return [op.name for op in graph_or_stage.ops]


def add(batch, x, y):
    """A model's own operation that has the name of a built-in one."""
    return x - y


def matmul(batch, x, residual):
    return x


# Functions of x and of a matmul's result, which work on values and on arrays alike.
EPILOGUES = {
    "residual": (lambda x, y: x + y, ["matmul"]),
    "factor": (lambda x, y: y * 0.5, ["matmul"]),
    "two factors": (lambda x, y: y * 0.5 * 3, ["matmul"]),
    "factor, then residual": (lambda x, y: x + y * 0.5, ["matmul"]),
    "residual, then factor": (lambda x, y: (x + y) * 0.5, ["matmul", "scale"]),
    "two residuals": (lambda x, y: x + (x + y), ["matmul", "add"]),
    "matmul on the left": (lambda x, y: y + x, ["matmul", "add"]),
    "a second reader": (lambda x, y: y + (x + y * 0.5), ["matmul", "matmul", "add"]),
}


@pytest.mark.parametrize(("epilogue", "expected"), EPILOGUES.values(), ids=EPILOGUES)
def test_an_epilogue_is_fused_only_where_the_result_stays_the_same(w, epilogue, expected):
    table, matrix, bias = w.floats(VOCABULARY, WIDTH), w.floats(WIDTH, WIDTH), w.floats(WIDTH)
    x = ops.embed(table)
    graph = Graph([ops.outputs(epilogue(x, ops.matmul(x, matrix, biases=[bias])))])
    assert names(graph) == ["embed", *expected, "outputs"]

    (batch,), capacity = make_batches(graph, [5], [5])
    table, matrix, bias = (read_bytes(w, each).view(np.float32) for each in (table, matrix, bias))
    x = table[batch.chunks[0].input]
    got = run_on_host(graph, w, [batch], capacity)
    assert relative_errors(got, epilogue(x, x @ matrix.T + bias)).max() < 1e-5


def test_a_slice_of_a_matmul_is_not_fused(w):
    x = rows(w, WIDTH)
    assert names(Graph([x[:4] + project(w, x)[:4]])) == ["embed", "matmul", "add"]
    assert names(Graph([project(w, x)[4:] * 0.5])) == ["embed", "matmul", "scale"]


def test_a_factor_that_is_a_weight_is_not_fused(w):
    scaled = project(w, rows(w, WIDTH)) * w.floats(WIDTH)
    assert names(Graph([scaled])) == ["embed", "matmul", "scale"]


def test_a_models_own_operation_is_not_fused_whatever_its_name(w):
    x = rows(w, WIDTH)
    own_add = ops.custom(add, WIDTH, x=x, y=project(w, x))
    own_matmul = ops.custom(matmul, WIDTH, x=x, residual=None)
    assert names(Graph([own_add])) == names(Graph([x + own_matmul])) == ["embed", "matmul", "add"]


def test_an_input_with_several_readers_stays_one_operation(w):
    x = rows(w, WIDTH)
    hidden = x + project(w, x)
    graph = Graph([ops.concat(hidden, ops.norm(hidden, None, 1e-5))])
    assert names(graph) == ["embed", "matmul", "norm", "concat"]
