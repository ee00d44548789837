"""The matmul fusion that every graph gets, and a backend's rewrites of a stage."""

import numpy as np
import pytest

from layershift.ir import ops
from layershift.ir.graph import Graph
from layershift.ir.values import Value
from layershift.kernels.cpu.runner import CpuRunner
from layershift.kernels.dequantize import read_bytes
from layershift.kernels.selftest import (
    VOCABULARY,
    RandomWeights,
    make_batches,
    relative_errors,
    rows,
)
from layershift.shards.cpu import CpuBackend
from tests.kernels.host import run_on_host
from tests.logits import assert_same_bits, logits_of
from tests.support import DATA

WIDTH = 8


@pytest.fixture
def w():
    return RandomWeights()


def project(w, x):
    return ops.matmul(x, w.floats(WIDTH, x.width))


def names(graph_or_stage):
    return [op.name for op in graph_or_stage.ops]


def has_fused_residual(op):
    return op.name == "matmul" and op.arguments["residual"] is not None


def split_residual(op):
    """A rule that undoes the fusion of a residual."""
    if not has_fused_residual(op):
        return op
    return (op.arguments["residual"] + Value(op, 0, op.width).with_arguments(residual=None)).op


def assert_runnable(stage):
    """Each operation occurs once, after its inputs, and every output is computed."""
    ready = set(stage.inputs)
    for op in stage.ops:
        assert op not in ready and ready.issuperset(op.inputs)
        ready.add(op)
    assert ready.issuperset(stage.outputs)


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


@pytest.fixture
def two_layers(w):
    x = rows(w, WIDTH)
    first = x + project(w, x)
    return Graph([first, ops.outputs(first + project(w, first))])


def test_a_rule_that_changes_nothing_leaves_the_stage_as_it_is(two_layers):
    stage = two_layers.stage(range(2))
    assert stage.rewritten(lambda op: op) == stage


@pytest.mark.parametrize(
    ("layers", "expected"),
    [(range(1), ["embed", "matmul", "add"]), (range(1, 2), ["matmul", "add", "outputs"])],
)
def test_a_rule_may_add_operations_but_not_reach_into_another_stage(two_layers, layers, expected):
    stage, seen = two_layers.stage(layers), []
    rewritten = stage.rewritten(lambda op: seen.append(op) or split_residual(op))
    assert names(rewritten) == expected
    assert len(seen) == len(stage.ops)
    assert not any(op.inputs for op in rewritten.inputs)
    assert [op.width for op in rewritten.inputs] == [op.width for op in stage.inputs]
    assert_runnable(rewritten)


def test_dead_operations_are_dropped_but_writes_to_state_are_kept(w):
    x = rows(w, WIDTH)
    log, _ = ops.keep(x, 4)
    graph = Graph([ops.softcap(ops.norm(x, None, 1e-5), 30.0)], outputs={"log": [log]})

    def skip_norm(op):
        return Value(op, 0, WIDTH).with_arguments(x=x).op if op.name == "softcap" else op

    rewritten = graph.stage(range(1)).rewritten(skip_norm)
    assert names(rewritten) == ["embed", "keep", "softcap"]
    assert_runnable(rewritten)


async def test_an_engine_runs_the_rewritten_stages_and_gives_the_same_bits(monkeypatch):
    replay, stages = CpuRunner.replay, set()

    def watched(runner, *arguments):
        stages.add(runner.stage)
        return replay(runner, *arguments)

    async def run():
        stages.clear()
        logits = await logits_of(DATA / "llama.gguf", range(20), devices="cpu,cpu", boundaries=[3])
        ours = [stage for stage in stages if 3 in (stage.layers.start, stage.layers.stop)]
        assert {stage.has_head for stage in ours} == {False, True}
        ran = [op for stage in ours for op in stage.ops]
        return logits, sum(map(has_fused_residual, ran)), sum(op.name == "add" for op in ran)

    monkeypatch.setattr(CpuRunner, "replay", watched)
    expected, fused, adds = await run()
    assert fused and not adds
    monkeypatch.setattr(CpuBackend, "rules", [split_residual])
    got, *counts = await run()
    assert counts == [0, fused]
    assert_same_bits(got, expected)
