"""Every call that only a real card can answer. Tests put a simulation in the place of `cuda`.

What an error from a card means: the request's bad luck, or the end of the process.

Keeps all other CUDA work out of the process while a graph is captured.

A lane's five streams, and the threads that block on its behalf.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import re
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, cuda

from ...core.concurrency import Tasks, ThreadPool

log = logging.getLogger("layershift")

_OUT_OF_MEMORY = re.compile(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED")
# The driver's words for the errors after which every later call of the process fails too.
_STICKY = re.compile(
    r"illegal memory access|misaligned address|device-side assert|illegal instruction"
    r"|unspecified launch failure|launch timed out|uncorrectable (ECC|NVLink)|hardware stack error"
    r"|invalid program counter|not supported on global/shared address space"
)
T = TypeVar("T")


def has_cuda_build() -> bool:
    return bool(torch.backends.cuda.is_built())


def gpu_count() -> int:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves in sight."""
    return cuda.device_count() if cuda.is_available() else 0


def gpu_identity(gpu: int) -> tuple[str, str, str]:
    """Its UUID and PCI bus id, as NVML spells them, and its name."""
    properties: Any = cuda.get_device_properties(gpu)  # torch's stubs lack the PCI fields
    bus = f"{properties.pci_domain_id:08X}:{properties.pci_bus_id:02X}:{properties.pci_device_id:02X}.0"
    return f"GPU-{properties.uuid}", bus, properties.name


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
                torch._C._cuda_endAllocateToPool(self.gpu, pool)  # noqa: SLF001 (torch has no other)
            raise


class Watcher:
    """Awaits one stream's events, in order, on a thread that sleeps in the driver."""

    def __init__(self, stream: Stream) -> None:
        self._gpu, self._worker = stream.gpu, ThreadPool(f"{stream.device} events")

    def reached(self, event: Event) -> asyncio.Future[None]:
        def wait() -> None:
            with cuda.device(self._gpu):
                event.synchronize()

        return self._worker.run(wait)

    def stop(self) -> None:
        self._worker.shutdown()


Event = cuda.Event
Graph = cuda.CUDAGraph


@contextmanager
def translate_errors(gpu: int) -> Iterator[None]:
    """Around CUDA calls. Out-of-memory becomes MemoryError; a sticky error ends the process."""
    try:
        yield
    except RuntimeError as error:
        if _STICKY.search(str(error)):
            exit_on_gpu_failure(gpu, error)
        if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
            traceback.clear_frames(error.__traceback__)  # their tensors are the memory we lack
            raise MemoryError(f"cuda:{gpu} is full") from error
        raise


def exit_on_gpu_failure(gpu: int, error: Exception) -> NoReturn:
    log.critical(
        "cuda:%d failed, and CUDA cannot recover within a process: %s. Start layershift again. "
        "If it recurs, look for Xid errors in dmesg, and try --kernels reference.",
        gpu,
        first_line(error),
    )
    os._exit(1)  # an orderly exit would call the dead card from every tensor's destructor


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


class CaptureLock:
    """Steps and chores pass together. A capture passes alone."""

    def __init__(self) -> None:
        self._inside = self._jobs = 0
        self._captured: asyncio.Event | None = None  # from when a capture starts waiting
        self._emptied: asyncio.Event | None = None

    @property
    def admits_capture(self) -> bool:
        """A chore may compile for a minute, and steps would queue behind a capture that waited."""
        return not (self._jobs or self._captured)

    @asynccontextmanager
    async def shared(self, is_job: bool = False) -> AsyncIterator[None]:
        while self._captured:
            await self._captured.wait()
        self._inside, self._jobs = self._inside + 1, self._jobs + is_job
        try:
            yield
        finally:
            self._inside, self._jobs = self._inside - 1, self._jobs - is_job
            if self._emptied and not self._inside:
                self._emptied.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        assert self.admits_capture
        self._captured, self._emptied = asyncio.Event(), asyncio.Event()
        try:
            if self._inside:
                await self._emptied.wait()
            yield
        finally:
            self._captured.set()
            self._captured = self._emptied = None


_capture_locks: WeakKeyDictionary[asyncio.AbstractEventLoop, CaptureLock] = WeakKeyDictionary()


def capture_lock() -> CaptureLock:
    """The one that all lanes on this loop share, those of another engine too."""
    return _capture_locks.setdefault(asyncio.get_running_loop(), CaptureLock())


class Streams:
    """torch hands a freed tensor's memory straight back to the stream that allocated it. So
    whoever uses a tensor on another stream keeps hold of it until that work has ended."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self.compute, self.background = Stream(gpu), Stream(gpu)
        # A copy between cards holds up a stream on each, so neither may be one that computes.
        self.inbound, self.outbound = Stream(gpu), Stream(gpu)
        self.supplies = Stream(gpu)  # uploads the experts that a step misses
        watched = self.compute, self.outbound, self.supplies
        self._watchers = {stream: Watcher(stream) for stream in watched}
        self.step_thread = ThreadPool(f"cuda:{gpu} steps")  # for kernels that wait for the card
        self.background_thread = ThreadPool(f"cuda:{gpu} background")
        self._tasks = Tasks()

    async def drain(self, stream: Stream) -> None:
        """Until the work so far has ended."""
        await self.reached(stream, stream.mark())

    async def reached(self, stream: Stream, event: Event) -> None:
        try:
            await self._watchers[stream].reached(event)
        except RuntimeError as error:  # waiting fails only once a kernel or the card has
            exit_on_gpu_failure(self.gpu, error)

    def detach(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A caller can be cancelled but queued work cannot, so that gets a task of its own."""
        return self._tasks.spawn(work)

    async def run_job(self, job: Callable[[], T]) -> T:
        """Run it beside the steps, in a thread and on the chore stream, until that has ended."""

        def run() -> T:
            with translate_errors(self.gpu), self.background.current():
                try:
                    return job()
                finally:
                    self.background.mark().synchronize()

        async def admit() -> T:
            async with capture_lock().shared(is_job=True):
                try:
                    return await self.background_thread.run(run)
                except Exception as error:
                    traceback.clear_frames(
                        error.__traceback__
                    )  # or it keeps what the job allocated
                    raise

        return await asyncio.shield(self.detach(admit()))

    async def settle(self) -> None:
        """Until all that was begun so far has ended."""
        await self._tasks.wait()

    def stop(self) -> None:
        for watcher in self._watchers.values():
            watcher.stop()
        self.step_thread.shutdown()
        self.background_thread.shutdown()
