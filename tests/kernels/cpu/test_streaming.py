"""The `experts` kernel reads absent experts from a file, and gives the bits of resident ones."""

import numpy as np
import pytest

from layershift.core.batch import to_arrays
from layershift.core.weights import MATRIX_TYPES
from layershift.ir import ops
from layershift.ir.graph import Graph
from layershift.ir.values import Stack
from layershift.kernels import selftest
from layershift.kernels.cpu import library
from layershift.kernels.cpu.runner import CpuRunner, Operands, ThreadTeam
from layershift.kernels.cpu.weights import CachedStack, StreamedStack, load_bundle
from layershift.kernels.dequantize import read_bytes
from layershift.kernels.selftest import RandomWeights, in_order, make_batches
from tests.kernels.host import run_on_host


@pytest.fixture(params=[name for name in library.INSTRUCTION_SETS if library.load(name)])
def kernels(request):
    return library.load(request.param)


def assert_streams_alike(kernels, weights, value, path, length, chunks):
    """Expert 1 is in memory, and the others are in a file, at odd offsets."""
    graph = Graph([ops.outputs(value)])
    steps, capacity = make_batches(graph, [length], chunks)
    (bundle,), (stack,) = graph.bundles.values(), graph.stacks.values()
    loaded, places = load_bundle(bundle, weights, kernels), np.zeros((stack.count, 3, 2), np.int64)
    addresses, routed = np.zeros(stack.count, np.uintp), np.zeros(stack.count, np.int64)
    addresses[1], is_unread = loaded[stack].addresses[1], np.ones(stack.count, bool)
    streaming = kernels.ffi.new("struct streaming *", {"may_wait": 1})
    streaming.places = library.pointer(kernels, "struct place", places)
    streaming.is_unread = library.pointer(kernels, "uint8_t", is_unread)

    def waves(stream, tokens, team):
        stream()
        assert not streaming.unread
        yield from ()

    streamed = StreamedStack(streaming, places, addresses, routed, waves)
    operands = loaded | {stack: CachedStack(stack, kernels, 0 * addresses, None, streamed)}
    team, stage = ThreadTeam(kernels, 3), graph.stage(range(1))
    try:
        with path.open("w+b", buffering=0) as file:
            file.write(b"odd")
            for expert, which in np.ndindex(stack.count, 3):
                places[expert, which] = file.fileno(), file.tell()
                file.write(read_bytes(weights, stack.expert(expert)[which]).tobytes())
            runner = CpuRunner(stage, Operands(stage, capacity, operands, {}), team)
            got = in_order(steps, [runner.replay(to_arrays(step), None).copy() for step in steps])
    finally:
        team.stop()
    assert np.count_nonzero(routed) > 2
    assert got.tobytes() == run_on_host(graph, weights, steps, capacity, kernels).tobytes()
    return got


def test_experts_of_every_type_stream(kernels, tmp_path):
    for kind in MATRIX_TYPES:
        weights = RandomWeights()
        value = selftest.experts(weights, kind, joined=kind.endswith("K"))
        assert_streams_alike(kernels, weights, value, tmp_path / kind, 9, [1, 8])


def test_a_long_step_streams_in_groups_of_experts_with_many_tiles(kernels, tmp_path):
    weights = RandomWeights()
    value = selftest.scaled_experts(weights)
    whole, chunked = (
        assert_streams_alike(kernels, weights, value, tmp_path / "experts", 1100, [chunk])
        for chunk in (1100, 100)
    )
    assert whole.tobytes() == chunked.tobytes()


def test_a_matrix_may_take_many_pieces_and_a_panel_may_exceed_one(kernels, tmp_path):
    weights, width, hidden = RandomWeights(), 2601, 53
    shapes = (hidden, width), (hidden, width), (width, hidden)
    stack = Stack(*(weights.of_type("F32", 3, *shape) for shape in shapes))
    routing = ops.route(selftest.rows(weights, 3), 2)
    value = ops.experts(selftest.rows(weights, width), routing, stack, "silu")
    assert_streams_alike(kernels, weights, value, tmp_path / "experts", 9, [1, 8])
