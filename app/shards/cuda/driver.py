"""Every call that only a real card can answer. Tests put a simulation in the place of `cuda`."""

from __future__ import annotations

import asyncio
import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, cuda

from ..worker import Worker


def is_built() -> bool:
    return bool(torch.backends.cuda.is_built())


def count() -> int:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves in sight."""
    return cuda.device_count() if cuda.is_available() else 0


def identity(gpu: int) -> tuple[str, str, str]:
    """Its UUID and PCI bus id, as NVML spells them, and its name."""
    card: Any = cuda.get_device_properties(gpu)  # torch's stubs lack the PCI fields
    bus = f"{card.pci_domain_id:08X}:{card.pci_bus_id:02X}:{card.pci_device_id:02X}.0"
    return f"GPU-{card.uuid}", bus, card.name


def free_bytes(gpu: int) -> int:
    """Asking creates this process's context on the card, so that is paid for already."""
    return cuda.mem_get_info(gpu)[0]


def claims_peer_access(gpu: int, other: int) -> bool:
    return cuda.can_device_access_peer(gpu, other)


def release_cached_memory() -> None:
    """Blocks until the cards that get memory back are idle."""
    cuda.empty_cache()


def pinned(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, pin_memory=True)


class Stream:
    def __init__(self, gpu: int) -> None:
        self.gpu, self.device = gpu, torch.device("cuda", gpu)
        self._stream = cuda.Stream(self.device)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes its card current too, as Triton needs. Both are the thread's: never await in it."""
        # `stream` alone would switch back to card 0 afterwards, and open a context on that.
        with cuda.device(self.gpu), cuda.stream(self._stream):
            yield

    def mark(self, timed: bool = False) -> Event:
        """An event for the end of the work so far. A thread that waits for it sleeps."""
        event = cuda.Event(enable_timing=timed, blocking=True)
        event.record(self._stream)
        return event

    def wait(self, event: Event) -> None:
        self._stream.wait_event(event)

    def capture(self, enqueue: Callable[[], object], beside: Graph | None) -> Graph:
        """Record work without running it. The graph shares its scratch memory with `beside`."""
        graph, pool = cuda.CUDAGraph(), beside.pool() if beside else cuda.graph_pool_handle()
        with self.current(), contextlib.ExitStack() as cleanup:
            if gc.isenabled():  # a destructor's CUDA calls would end up in the graph
                gc.disable()
                cleanup.callback(gc.enable)
            # "thread_local" spares the capture from other libraries' threads.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                enqueue()
            finally:
                self._end_capture(graph, pool)
        return graph

    def _end_capture(self, graph: Graph, pool: tuple[int, int]) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # The allocator may still think that it is capturing, and then gives nothing back.
            with contextlib.suppress(RuntimeError, AttributeError):
                torch._C._cuda_endAllocateToPool(self.gpu, pool)
            raise


class Watcher:
    """Awaits one stream's events, in order, on a thread that sleeps in the driver."""

    def __init__(self, stream: Stream) -> None:
        self._gpu, self._worker = stream.gpu, Worker(f"{stream.device} events")

    def reached(self, event: Event) -> asyncio.Future[None]:
        def wait() -> None:
            with cuda.device(self._gpu):
                event.synchronize()

        return self._worker.submit(wait)

    def stop(self) -> None:
        self._worker.stop()


Event = cuda.Event
Graph = cuda.CUDAGraph
