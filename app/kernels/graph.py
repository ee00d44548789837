"""A whole model's operations, and the stage of them that a range of layers needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from ..core.layout import Footprint
from ..core.state import Slot, State
from .ops import keep
from .parameters import Parameter, Stack
from .values import Op, Value, find
from .work import work_of

T = TypeVar("T")
Bundle = tuple[Parameter, ...]  # parameters that come and go together, so they share an allocation


def parameters_of(op: Op) -> list[Parameter]:
    return [leaf for leaf in op.leaves if isinstance(leaf, Parameter)]


def states_of(op: Op) -> list[State]:
    return [leaf for leaf in op.leaves if isinstance(leaf, State)]


@dataclass(frozen=True)
class Stage:
    """What one shard runs. The carry between two is some operations' results, side by side."""

    layers: range
    ops: tuple[Op, ...]
    inputs: tuple[Op, ...]
    outputs: tuple[Op, ...]
    has_head: bool  # its one output is the logits

    @cached_property
    def buffers(self) -> tuple[dict[Op, int], list[Op]]:
        """A buffer number for each result, and an operation of each buffer's shape.

        A buffer is used again as soon as its result has been read for the last time.
        """
        last_reader = {source: op for op in self.ops for source in op.inputs}
        numbers: dict[Op, int] = {}
        shapes: list[Op] = []
        free: dict[tuple[int, bool], list[int]] = {}
        for op in (*self.inputs, *self.ops):
            if spare := free.get((op.width, op.per_output)):
                numbers[op] = spare.pop()
            elif op.width:
                numbers[op] = len(shapes)
                shapes.append(op)
            for source in dict.fromkeys(op.inputs if op not in self.inputs else ()):
                if source.width and last_reader[source] is op and source not in self.outputs:
                    free.setdefault((source.width, source.per_output), []).append(numbers[source])
        return numbers, shapes


class Graph:
    def __init__(
        self,
        results: Sequence[object],
        guesses: int = 0,
        beside: Sequence[Value] = (),
        block: Value | None = None,
    ) -> None:
        """`results` are the carries out of each layer, but the logits for the last. The embedding
        thereby belongs to the first layer, and the head to the last.

        With `guesses`, slots can take back that many tokens. A draft that reads hidden states
        belongs to the last layer too: what it computes `beside` each step, and its `block`.
        """
        self.layers = len(results)
        self._order: dict[Op, int] = {}
        self._layers: list[list[Op]] = []
        self._rewinds: dict[Op, list[Op]] = {}
        for result in (*results[:-1], (beside, results[-1])):
            own = _visit((value.op for value in find(Value, result)), self._order)
            if guesses:
                own += _visit(self._logs(own, 1 + guesses), self._order)
            # A layer that reads an earlier layer's history writes it too, unless that layer is on
            # the same shard. This mirror is what makes every boundary legal.
            mirrored = [source for op in own for source in op.inputs if not source.width]
            self._layers.append([*mirrored, *own])
        self.ops = tuple(self._order)
        (self.logits,) = (value.op for value in find(Value, results[-1]))
        self.block_ops = tuple(_visit([block.op], {})) if block else ()
        self.states = self._users(states_of)
        self.bundles: dict[frozenset[int], Bundle] = {}
        for parameter, users in self._users(parameters_of).items():
            self.bundles[users] = (*self.bundles.get(users, ()), parameter)

    @cached_property
    def stacks(self) -> dict[int, Stack]:
        """Each layer's experts. Should a layer have several stacks, the others stay resident."""
        own = ((users, p) for users, bundle in self.bundles.items() for p in bundle)
        found = {min(users): p for users, p in own if isinstance(p, Stack) and len(users) == 1}
        return dict(sorted(found.items()))

    @cached_property
    def carry_bytes(self) -> list[int]:
        """Of a token, at each boundary. Only token ids pass the two outer ones."""
        inner = (self._carry(boundary) for boundary in range(1, self.layers))
        return [0, *(4 * sum(op.width for op in carry) for carry in inner), 0]

    def stage(self, layers: range) -> Stage:
        inputs, outputs = self._carry(layers.start), self._carry(layers.stop)
        return Stage(
            layers, self._ops(layers), inputs, outputs, has_head=layers.stop == self.layers
        )

    def rewind_stage(self, layers: range) -> Stage | None:
        """The operations that write slots, on inputs from their logs. Its result is of no use."""
        ops = tuple(again for op in self._ops(layers) for again in self._rewinds.get(op, ()))
        return Stage(layers, ops, (), ops[-1:], has_head=False) if ops else None

    def guess_stage(self, layers: range) -> Stage | None:
        ops = self.block_ops if layers.stop == self.layers else ()
        return Stage(layers, ops, (), ops[-1:], has_head=True) if ops else None

    def footprint(self) -> Footprint:
        _, buffers = self.stage(range(self.layers)).buffers
        # Kernels need about as much again for themselves; experts need it for each one used.
        visits = [
            op.width * op.arguments["routing"].width for op in self.ops if op.name == "experts"
        ]
        token_floats = 2 * sum(op.width for op in buffers if not op.per_output) + max(
            visits, default=0
        )
        return Footprint(
            self.layers,
            weights=[
                (users, sum(p.nbytes for p in bundle)) for users, bundle in self.bundles.items()
            ],
            states=[(users, state) for state, users in self.states.items()],
            token_bytes=4 * token_floats,
            output_bytes=4 * sum(op.width for op in (*buffers, *self.block_ops) if op.per_output),
            work=[work_of(ops) for ops in self._layers],
            stacks={layer: (s.count, s.expert_bytes) for layer, s in self.stacks.items()},
            carry_bytes=self.carry_bytes,
        )

    def _logs(self, ops: Sequence[Op], tokens: int) -> list[Op]:
        logs = []
        for op in ops:
            if any(isinstance(state, Slot) for state in states_of(op)):
                given = ((name, x) for name, x in op.arguments.items() if isinstance(x, Value))
                kept = {name: keep(x, tokens) for name, x in given}
                recalled = {name: recall for name, (_, recall) in kept.items()}
                self._rewinds[op] = _visit(
                    [replace(op, arguments={**op.arguments, **recalled})], {}
                )
                logs += [log.op for log, _ in kept.values()]
        return logs

    def _ops(self, layers: range) -> tuple[Op, ...]:
        ops = {op for layer in layers for op in self._layers[layer]}
        return tuple(sorted(ops, key=self._order.__getitem__))

    def _carry(self, boundary: int) -> tuple[Op, ...]:
        """The results that are made before a boundary, and read after it."""
        if boundary == self.layers:
            return (self.logits,)
        later = set(self._ops(range(boundary, self.layers)))
        earlier = {source for op in later for source in op.inputs} - later
        return tuple(sorted(earlier, key=self._order.__getitem__))

    def _users(self, needs_of: Callable[[Op], Iterable[T]]) -> dict[T, frozenset[int]]:
        users: dict[T, frozenset[int]] = {}
        for layer, ops in [*enumerate(self._layers), (self.layers - 1, self.block_ops)]:
            for need in (need for op in ops for need in needs_of(op)):
                users[need] = users.get(need, frozenset()) | {layer}
        return users


def _visit(roots: Iterable[Op], order: dict[Op, int]) -> list[Op]:
    """Number the operations behind `roots` that have no number yet, inputs first."""
    new: list[Op] = []
    for op in roots:
        if op not in order:
            new += [*_visit(op.inputs, order), op]
            order[op] = len(order)
    return new
