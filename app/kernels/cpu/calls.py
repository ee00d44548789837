"""Operations as a list of C calls, which one call from Python replays without the GIL."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...core.state import Rows, Slot
from ..batch import Batch, Ints
from ..parameters import Matrix, Parameter, Stack, Vector
from ..values import Op, Value
from .library import Library, pointer
from .operands import Operands
from .weights import CachedStack, HostMatrix, HostStack, expert_struct


class Team:
    """A shard's native threads. They inherit the cores of the thread that starts them."""

    def __init__(self, library: Library, threads: int) -> None:
        self.library = library
        self._latest: tuple[Batch[Ints] | None, Any] = None, None
        self.handle = library.c.team_start(threads)
        if not self.handle:
            raise MemoryError("no memory to start threads")

    def native(self, batch: Batch[Ints]) -> Any:
        """As C takes it. The segments of a step share one."""
        if batch is not self._latest[0]:
            counts = len(batch.tokens), len(batch.slots), len(batch.outputs), batch.tables.shape[2]
            ffi = self.library.ffi
            arrays = [ffi.from_buffer("int32_t[]", getattr(batch, f)) for f in Batch.__slots__]
            self._latest = batch, ffi.new("struct batch *", (*counts, *arrays))
        return self._latest[1]

    def replay(self, calls: Any, batch: Any) -> None:
        if self.library.c.replay(self.handle, calls, len(calls), batch):
            raise MemoryError("no memory for a kernel's scratch space")

    def stop(self) -> None:
        self.library.c.team_stop(self.handle)


class Calls:
    def __init__(self, ops: Sequence[Op], operands: Operands, team: Team) -> None:
        self._operands, self._team, self._ffi = operands, team, team.library.ffi
        self.structs = [self._struct(op) for op in ops]  # the calls only point to these
        calls = [
            (team.library.kernel(op.name), struct, op.per_output)
            for op, struct in zip(ops, self.structs, strict=True)
        ]
        self._calls = self._ffi.new("struct call[]", calls)

    def run(self, batch: Batch[Ints]) -> None:
        self._team.replay(self._calls, self._team.native(batch))

    def _struct(self, op: Op) -> Any:
        given = {**op.arguments, "out": Value(op, 0, op.width)}
        fields = (name for name, _ in self._ffi.typeof(f"struct {op.name}").fields)
        values = {name: self._field(given[name]) for name in fields if given.get(name) is not None}
        return self._ffi.new(f"struct {op.name} *", values)

    def _field(self, argument: Any) -> Any:
        operands = self._operands
        match argument:
            case Value(width=0):  # a history, which stands for its rows
                return self._field(argument.op.arguments["rows"])
            case Value():
                columns = operands.columns(argument)
                return self._pointer("float", columns), columns.strides[0] // 4, argument.width
            case Vector() | Matrix() | Stack():
                return self._weights(argument)
            case Rows(pool=pool):
                pages, capacity = operands.states[argument], operands.capacity
                return {
                    "data": self._pointer("uint8_t", pages),
                    "type": self._field(argument.element_type(capacity.cache_type)),
                    "page_bytes": pages.shape[1],
                    "width": argument.width,
                    "window": pool.window or 0,
                    "pool": capacity.pools.index(pool),
                    "stride": pool.stride,
                }
            case Slot():
                return self._pointer("float", operands.states[argument]), argument.size
            case tuple():
                return [self._ffi.NULL if item is None else self._field(item) for item in argument]
            case str():  # a member of an enum
                return getattr(self._team.library.c, argument.upper())
        return argument

    def _weights(self, parameter: Parameter) -> Any:
        loaded = self._operands.weights[parameter]
        if isinstance(loaded, HostMatrix):
            return loaded.struct()
        if isinstance(loaded, HostStack | CachedStack):
            assert isinstance(parameter, Stack)
            heat = self._operands.heat.get(parameter)
            return expert_struct(parameter, self._team.library, loaded.addresses, heat)
        return self._pointer("float", loaded)

    def _pointer(self, to: str, array: Any) -> Any:
        return pointer(self._team.library, to, array)
