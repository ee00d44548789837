"""The CUDA runtime as the backend uses it: streams, events, the capture lock and errors.

Every call that needs a real GPU is here, so tests can put a simulation in the place of `cuda`.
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
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import torch
from numpy.typing import NDArray
from torch import Tensor, cuda

from ...core.concurrency import Tasks, ThreadPool
from .. import nvml

log = logging.getLogger("layershift")

_OUT_OF_MEMORY = re.compile(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED")
# The driver's messages for errors after which every later call of the process fails too.
_STICKY = re.compile(
    r"illegal memory access|misaligned address|device-side assert|illegal instruction"
    r"|unspecified launch failure|launch timed out|uncorrectable (ECC|NVLink)|hardware stack error"
    r"|invalid program counter|not supported on global/shared address space"
)

T = TypeVar("T")
Event = cuda.Event
Graph = cuda.CUDAGraph

_capture_locks: WeakKeyDictionary[asyncio.AbstractEventLoop, CaptureLock] = WeakKeyDictionary()


class Streams:
    """One backend's five streams, and the threads that block on its behalf.

    torch returns a freed tensor's memory at once to the stream that allocated it. Code that uses a
    tensor on another stream must therefore hold a reference until that work has ended.
    """

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self.compute, self.background = Stream(gpu), Stream(gpu)
        # A copy between GPUs blocks a stream on each, so neither may be a compute stream.
        self.inbound, self.outbound = Stream(gpu), Stream(gpu)
        # It uploads experts. Its small kernels go first, or the link would idle behind them.
        self.experts = Stream(gpu, is_urgent=True)
        watched = self.compute, self.outbound, self.experts
        self._watchers = {stream: EventWatcher(stream) for stream in watched}
        self.step_thread = ThreadPool(f"cuda:{gpu} steps")  # for kernels that synchronize
        self.background_thread = ThreadPool(f"cuda:{gpu} background")
        self._tasks = Tasks()

    async def drain(self, stream: Stream) -> None:
        """Wait until the work enqueued so far on a stream has ended."""
        await self.wait_for(stream, stream.record())

    async def wait_for(self, stream: Stream, event: Event) -> None:
        try:
            await self._watchers[stream].wait_for(event)
        except RuntimeError as error:  # a wait fails only after a kernel or the GPU has failed
            exit_on_gpu_failure(self.gpu, error)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run work in a task of its own, since queued GPU work cannot be cancelled."""
        return self._tasks.spawn(work)

    async def run_job(self, job: Callable[[], T]) -> T:
        """Run a background job on the background thread and stream, and wait for both."""

        def run() -> T:
            with translate_errors(self.gpu), self.background.current():
                try:
                    return job()
                finally:
                    self.background.record().synchronize()

        async def run_locked() -> T:
            async with capture_lock().shared(is_job=True):
                try:
                    return await self.background_thread.run(run)
                except Exception as error:
                    traceback.clear_frames(error.__traceback__)  # they hold the job's tensors
                    raise

        return await asyncio.shield(self.spawn(run_locked()))

    async def wait_idle(self) -> None:
        """Wait for every batch and background job that has been started so far."""
        await self._tasks.wait()

    def stop(self) -> None:
        for watcher in self._watchers.values():
            watcher.stop()
        self.step_thread.shutdown()
        self.background_thread.shutdown()


class Stream:
    def __init__(self, gpu: int, is_urgent: bool = False) -> None:
        self.gpu, self.device = gpu, torch.device("cuda", gpu)
        self._stream = cuda.Stream(self.device, priority=-is_urgent)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this stream current, and its GPU for Triton. Both are per thread: never await."""
        # `stream` alone would switch back to GPU 0 afterwards, and open a context on that.
        with cuda.device(self.gpu), cuda.stream(self._stream):
            yield

    def record(self, timed: bool = False) -> Event:
        """Record an event after the work so far. A thread that waits for it does not spin."""
        event = cuda.Event(enable_timing=timed, blocking=True)
        event.record(self._stream)
        return event

    def wait(self, event: Event) -> None:
        self._stream.wait_event(event)

    def capture(self, enqueue: Callable[[], object], sibling: Graph | None) -> Graph:
        """Capture work as a CUDA graph, without running it. It shares `sibling`'s memory pool."""
        graph, pool = cuda.CUDAGraph(), sibling.pool() if sibling else cuda.graph_pool_handle()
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


class EventWatcher:
    """Awaits one stream's events, in order, on a thread that sleeps in the driver."""

    def __init__(self, stream: Stream) -> None:
        self._gpu, self._worker = stream.gpu, ThreadPool(f"{stream.device} events")

    def wait_for(self, event: Event) -> asyncio.Future[None]:
        def wait() -> None:
            with cuda.device(self._gpu):
                event.synchronize()

        return self._worker.run(wait)

    def stop(self) -> None:
        self._worker.shutdown()


class CaptureLock:
    """A read/write lock: steps and background jobs share it, and graph capture holds it alone."""

    def __init__(self) -> None:
        self._sharers = self._jobs = 0
        self._capture_done: asyncio.Event | None = None  # exists once a capture starts to wait
        self._unshared: asyncio.Event | None = None

    @property
    def admits_capture(self) -> bool:
        """False during a job: it may compile for a minute, with steps behind the capture."""
        return not (self._jobs or self._capture_done)

    @asynccontextmanager
    async def shared(self, is_job: bool = False) -> AsyncIterator[None]:
        while self._capture_done:
            await self._capture_done.wait()
        self._sharers, self._jobs = self._sharers + 1, self._jobs + is_job
        try:
            yield
        finally:
            self._sharers, self._jobs = self._sharers - 1, self._jobs - is_job
            if self._unshared and not self._sharers:
                self._unshared.set()

    @asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        assert self.admits_capture
        self._capture_done, self._unshared = asyncio.Event(), asyncio.Event()
        try:
            if self._sharers:
                await self._unshared.wait()
            yield
        finally:
            self._capture_done.set()
            self._capture_done = self._unshared = None


def capture_lock() -> CaptureLock:
    """The lock that all CUDA backends on this event loop share, even those of other engines."""
    return _capture_locks.setdefault(asyncio.get_running_loop(), CaptureLock())


@contextmanager
def translate_errors(gpu: int) -> Iterator[None]:
    """Turn CUDA's out-of-memory into MemoryError, and end the process on a sticky error."""
    try:
        yield
    except RuntimeError as error:
        if _STICKY.search(str(error)):
            exit_on_gpu_failure(gpu, error)
        if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
            traceback.clear_frames(error.__traceback__)  # so that their tensors are freed
            raise MemoryError(f"cuda:{gpu} is full") from error
        raise


def exit_on_gpu_failure(gpu: int, error: Exception) -> NoReturn:
    log.critical(
        "cuda:%d failed, and CUDA cannot recover within a process: %s. Start layershift again. "
        "If it recurs, look for Xid errors in dmesg, and try --kernels reference.",
        gpu,
        first_line(error),
    )
    os._exit(1)  # an orderly exit would call the dead GPU from every tensor's destructor


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def has_cuda_build() -> bool:
    return bool(torch.backends.cuda.is_built())


def build_cuda_version() -> tuple[int, int] | None:
    """The version of CUDA that this torch is built with."""
    match = re.match(r"(\d+)\.(\d+)", torch.version.cuda or "")
    return (int(match[1]), int(match[2])) if match else None


def build_architectures() -> list[str]:
    """The cubins ("sm_86") and the PTX ("compute_120") in this torch."""
    return cuda.get_arch_list()


def select_gpu(gpu: int) -> None:
    """Make a GPU the current one for the rest of this thread's life."""
    cuda.set_device(gpu)


def gpu_count() -> int:
    """The number of GPUs that CUDA_VISIBLE_DEVICES leaves visible."""
    return cuda.device_count() if cuda.is_available() else 0


def gpu_identity(gpu: int) -> tuple[str, str, str]:
    """A GPU's UUID and PCI bus id, as NVML spells them, and its name."""
    info: Any = cuda.get_device_properties(gpu)  # torch's stubs lack the PCI fields
    bus = f"{info.pci_domain_id:08X}:{info.pci_bus_id:02X}:{info.pci_device_id:02X}.0"
    return f"GPU-{info.uuid}", bus, info.name


def gpu_capability(gpu: int) -> tuple[int, int]:
    info = cuda.get_device_properties(gpu)
    return info.major, info.minor


def is_integrated(gpu: int) -> bool:
    """Whether a GPU uses the host's memory, as those of a GB10 or a Jetson do."""
    return bool(cuda.get_device_properties(gpu).is_integrated)


def open_gpu(gpu: int) -> None:
    """Create a GPU's context, and launch one of torch's kernels. Either may raise RuntimeError."""
    free_bytes(gpu)
    with cuda.device(gpu):
        cuda._sleep(1)  # noqa: SLF001 (no other kernel works without memory)


def gpu_description(gpu: int) -> dict[str, str]:
    """What decides whether a kernel works on a GPU, and how fast. It blocks while it asks NVML."""
    info: Any = cuda.get_device_properties(gpu)
    return {
        "name": info.name,
        "uuid": f"GPU-{info.uuid}",
        "capability": f"{info.major}.{info.minor}",
        "driver": nvml.driver_version() or "unknown",
        "torch": str(torch.__version__),
        "cuda": str(torch.version.cuda),
    }


def free_bytes(gpu: int) -> int:
    """A GPU's free memory, net of this process's CUDA context, which the query creates."""
    return cuda.mem_get_info(gpu)[0]


def claims_peer_access(gpu: int, other: int) -> bool:
    return cuda.can_device_access_peer(gpu, other)


def release_cached_memory() -> None:
    """Return torch's cached memory to the driver. It blocks until those GPUs are idle."""
    cuda.empty_cache()


def pin(memory: NDArray[Any], gpu: int) -> bool:
    """Pin host memory where it lies, for every GPU. Returns whether the system allowed that."""

    def register() -> bool:
        select_gpu(gpu)
        portable = 1
        return not int(cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, portable))

    # A refusal stays behind as its thread's last error, for which torch would fail the next kernel.
    with ThreadPoolExecutor(1) as own_thread:
        return own_thread.submit(register).result()


def unpin(memory: NDArray[Any]) -> None:
    cuda.cudart().cudaHostUnregister(memory.ctypes.data)


def pinned(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, pin_memory=True)
