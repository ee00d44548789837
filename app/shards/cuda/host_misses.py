"""With the `host` store: the CPU's share of the experts that a card lacks."""

from __future__ import annotations

import time
from collections.abc import Callable

from ...kernels.cpu.calls import Team
from ...kernels.cpu.experts import compute_on_host
from ...kernels.dequantize import Floats
from ...kernels.values import Op
from ..experts.host import HostStore
from ..experts.usage import Counts
from . import driver
from .miss_costs import MissCosts
from .recording import Break
from .staging import Staging


class HostMisses:
    def __init__(self, store: HostStore, threads: int) -> None:
        assert store.library
        self._store, self._team = store, Team(store.library, threads)
        self._costs = MissCosts()
        self._vectors: dict[int, dict[str, list[Floats | None]]] = {}  # by layer

    def split(self, op: Op, misses: list[int], visits: Counts) -> tuple[list[int], list[int]]:
        """The experts for the CPU, and those to upload."""
        if not misses or not self._team.library.covers(op):
            return [], misses
        self._costs = self._costs.aged()
        return self._costs.split({expert: int(visits[expert]) for expert in misses})

    def note_upload(self, experts: int, nbytes: int, seconds: float) -> None:
        self._costs = self._costs.after_upload(experts, nbytes, seconds)

    def begin(
        self,
        pause: Break,
        experts: list[int],
        visits: Counts,
        routing: Floats,
        compute: driver.Stream,
        staging: Staging,
    ) -> Callable[[], Floats]:
        """Fetch the inputs, ahead of the card's own share. The result blocks, and gives the sum."""
        given, op = pause.arguments, pause.op
        x, layer = staging.download(given["x"]), given["stack"].layer
        if layer not in self._vectors:
            self._vectors[layer] = {
                name: [None if vector is None else vector.cpu().numpy() for vector in given[name]]
                for name in ("scales", "biases")
            }
        arrived = compute.mark()

        def finish() -> Floats:
            arrived.synchronize()
            stack, vectors = self._store.stacks[layer], self._vectors[layer]
            started = time.perf_counter()
            total = compute_on_host(op, stack, experts, x, routing, vectors, self._team)
            seconds, nbytes = time.perf_counter() - started, op.arguments["stack"].expert_bytes
            count = int(visits[experts].sum())
            self._costs = self._costs.after_cpu(len(experts), count, nbytes, seconds)
            return total

        return finish

    def close(self) -> None:
        self._team.stop()
