"""The rewrite that lets the CPU compute a layer's missed experts while the GPU goes on.

An `experts` call becomes three: post the misses, compute the hits, and collect the CPU's sum. Calls
that do not depend on them, such as a shared expert's, are moved between the post and the collect.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from ...ir.graph import states_of
from ...ir.values import Op, Value
from ...kernels import registry
from ...kernels.cuda.fusion import Call
from ...kernels.reference.operands import TorchBatch
from ...kernels.registry import TorchKernel
from .autotune import Choice


class ExpertSplitter(Protocol):
    """Divides operations between a GPU and the CPU. A collect comes before the next post."""

    def post(self, op: Op, batch: TorchBatch, x: Tensor, routing: Tensor) -> None: ...

    def compute(
        self, op: Op, kernel: TorchKernel, batch: TorchBatch, **arguments: Any
    ) -> Tensor: ...

    def collect(self, op: Op, batch: TorchBatch, total: Tensor) -> Tensor: ...


def split_experts(choices: Sequence[Choice], split: Mapping[Op, ExpertSplitter]) -> list[Choice]:
    """Rewrite the calls of the operations in `split`."""
    done: list[Choice] = []
    waiting: list[Choice] = []  # the calls since the last collect
    collect: Choice | None = None
    for choice in choices:
        op = choice.call.op
        if collect and (op in split or collect.call.writes[0] in op.inputs):
            done.append(collect)
            collect = None
        if splitter := split.get(op):
            needed, independent = _partition(waiting, op)
            post, hits, collect = _three_calls(choice, splitter)
            done += [*needed, post, hits, *independent]
            waiting = []
        else:
            (done if collect else waiting).append(choice)
    return [*done, *filter(None, [collect]), *waiting]


def _partition(choices: list[Choice], op: Op) -> tuple[list[Choice], list[Choice]]:
    """Divide calls into those that must run before `op`, and the others. Both keep their order."""
    wanted, needed, others = set(op.inputs), list[Choice](), list[Choice]()
    for choice in reversed(choices):
        is_needed = states_of(choice.call.op) or not wanted.isdisjoint(choice.call.writes)
        (needed if is_needed else others).append(choice)
        wanted.update(choice.call.op.inputs if is_needed else ())
    return needed[::-1], others[::-1]


def _three_calls(choice: Choice, splitter: ExpertSplitter) -> tuple[Choice, Choice, Choice]:
    op, kernel = choice.call.op, choice.kernel or registry.gpu_fallback(choice.call.op)
    post = Op("post", {name: op.arguments[name] for name in ("x", "routing")}, 0, op.per_output)
    collect = Op("collect", {"total": Value(op, 0, op.width)}, op.width, op.per_output)
    return (
        Choice(Call.of(post), partial(splitter.post, op)),
        Choice(choice.call, partial(splitter.compute, op, kernel)),
        Choice(Call(collect, (), (op,)), partial(splitter.collect, op)),
    )
