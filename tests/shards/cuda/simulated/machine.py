"""GPUs, their memory, and streams whose work runs late."""

import math
import random
import threading
import weakref
from collections import Counter, deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

POISON = 0xFF  # NaN as any float, and -1 as any integer
OPERATION_SECONDS = 1e-6  # of a copy, or of one of torch's own kernels


class ProcessEnded(Exception):
    """Raised where a real process would have exited."""


@dataclass
class Gpu:
    """A test may change `speed` and `taken` at any time."""

    memory: int = 1 << 30
    speed: float = 1.0
    link: float = math.inf  # bytes a second, from the host
    taken: int = 0  # bytes that other programs hold
    used: int = 0  # by live tensors
    cached: int = 0  # freed, but not given back to the driver

    @property
    def free(self):
        return self.memory - self.taken - self.used - self.cached


class Interval(NamedTuple):
    """One tuned kernel, in virtual seconds. Streams on one GPU do not slow each other."""

    gpu: int
    start: float
    end: float


class Upload(NamedTuple):
    source: int  # its address
    nbytes: int
    stream: "Stream"
    end: float  # in virtual seconds


@dataclass(eq=False)
class Block:
    """The bytes behind a tensor. Queued work refers to these, and so keeps no tensor alive."""

    data: torch.Tensor
    stream: "Stream | None"  # that allocated it; None if it is pinned host memory
    in_graph: bool = False


class Job(NamedTuple):
    run: object
    seconds: float = 0.0
    is_kernel: bool = False
    after: "Mark | None" = None


class Mark(NamedTuple):
    stream: "Stream"
    position: int
    time: float

    @property
    def is_passed(self):
        return self.stream.finished >= self.position

    def note_awaited(self):
        """The host now knows that it has passed, and so has all that it waited for."""
        stream = self.stream
        stream.awaited = max(stream.awaited, self.position)
        while stream.waits and stream.waits[0][0] <= self.position:
            stream.waits.popleft()[1].note_awaited()


@dataclass(eq=False)
class Stream:
    machine: "Machine"
    gpu: int
    jobs: deque = field(default_factory=deque)
    finished: int = 0
    awaited: int = 0  # of the finished jobs, those that the host knows of
    last_work: int = 0  # the position of the latest job that takes time
    waits: deque = field(default_factory=deque)  # (position, mark), until that is awaited
    clock: float = 0.0  # when the work so far will have ended
    captured: list | None = None

    def enqueue(self, job):
        machine = self.machine
        with machine.call():
            if self.captured is not None:
                return self.captured.append(job)
            start = max(self.clock, machine.now, job.after.time if job.after else 0)
            self.clock = start + job.seconds / machine.gpus[self.gpu].speed
            if job.is_kernel:
                machine.timeline.append(Interval(self.gpu, start, self.clock))
            position = self.finished + len(self.jobs) + 1
            if job.after:
                self.waits.append((position, job.after))
            if job.seconds:
                self.last_work = position
            return self.jobs.append(job)

    def mark(self):
        with self.machine.call():
            self.clock = max(self.clock, self.machine.now)
            return Mark(self, self.finished + len(self.jobs), self.clock)

    def wait(self, mark):
        self.enqueue(Job(None, after=mark))

    def wait_event(self, event):
        self.wait(event.mark)

    @property
    def can_run(self):
        return bool(self.jobs) and (not self.jobs[0].after or self.jobs[0].after.is_passed)


@contextmanager
def unobserved():
    """Plain torch on the host, whatever stream is current."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class Machine:
    def __init__(self, gpus, peers, seed, is_dry):
        self.gpus, self.peers, self._is_dry = gpus, peers, is_dry
        self.now = 0.0  # the host's virtual time: that of the latest event that it awaited
        self.timeline = []
        self.counts = Counter()  # of "captures", "replays", "peer copies" and "syncs"
        self.problems = []
        self.pinned = self.peak_pinned = 0
        self.registered, self.max_registered = {}, math.inf  # bytes pinned in place, by address
        self.uploads = []  # of each copy to a GPU
        self.downloads = []  # the bytes of each copy to the host
        self.launches = []  # (GPU, variant, whether on the loop), unless the kernels are quick
        self.failure = None  # the next wait for an event raises it
        self.exit_status = None
        self.capturer = None  # the thread that is capturing
        self.streams, self.local = [], threading.local()
        self._loop_thread = threading.current_thread()
        self._random, self._lock = random.Random(seed), threading.RLock()
        self._blocks, self._dropped = {}, deque()

    @property
    def on_loop(self):
        return threading.current_thread() is self._loop_thread

    @property
    def is_surely_idle(self):
        """By what the host has awaited, and not by the luck of the order."""
        return all(stream.last_work <= stream.awaited for stream in self.streams)

    def exit(self, status):
        self.exit_status = status
        raise ProcessEnded

    @contextmanager
    def call(self):
        """Around any call into the driver."""
        with self._lock:
            if self.capturer not in (None, threading.current_thread()):
                self.problems.append("another thread called CUDA during a capture")
            while self._dropped:
                self._free(self._dropped.popleft())
            yield

    def new_stream(self, gpu):
        with self.call():
            self.streams.append(stream := Stream(self, gpu))
        return stream

    def current(self, gpu):
        if gpu not in (streams := getattr(self.local, "streams", {})):
            self.problems.append(f"work went to the default stream of cuda:{gpu}")
            return self.new_stream(gpu)
        return streams[gpu]

    def block_until(self, mark):
        """The calling thread waits for the GPU."""
        if self.capturer is threading.current_thread():
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if self.on_loop:
            self.problems.append("the event loop waited for a GPU")
        self.counts["syncs"] += 1
        self.run_until(mark)

    def run_until(self, mark):
        with self.call(), unobserved():
            while not mark.is_passed:
                stream = self._random.choice([s for s in self.streams if s.can_run])
                for _ in range(self._random.choice((1, 10, 10_000))):
                    if not stream.can_run:
                        break
                    self._run(stream.jobs.popleft())
                    stream.finished += 1
            mark.note_awaited()
            failure, self.failure = self.failure, None
        if failure:
            raise failure

    def _run(self, job):
        try:
            if job.run and not self._is_dry:
                job.run()
        except Exception as error:  # most likely, poison was used as an index
            self.failure = RuntimeError(f"CUDA error: an illegal memory access: {error!r}")

    def allocate(self, gpu, shape, dtype, strides=None):
        """On a GPU's current stream, or pinned if `gpu` is None."""
        with self.call(), unobserved():
            like = torch.empty(shape, dtype=dtype)
            nbytes = -(-max(1, like.nbytes) // 64) * 64
            stream = None if gpu is None else self.current(gpu)
            self._charge(stream, nbytes)
            data = torch.full((nbytes,), POISON, dtype=torch.uint8)
            block = Block(data, stream, in_graph=bool(stream and stream.captured is not None))
            self._blocks[data.data_ptr()] = block
            owner = data.numpy()  # lives exactly as long as the tensor and its views
            weakref.finalize(owner, self._dropped.append, block)
            storage = torch.from_numpy(owner).untyped_storage()
            return like.set_(storage, 0, like.shape, strides or like.stride())

    def _charge(self, stream, nbytes):
        if not stream:
            self.pinned += nbytes
            self.peak_pinned = max(self.peak_pinned, self.pinned)
            return
        gpu = self.gpus[stream.gpu]
        if nbytes > gpu.free + gpu.cached:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes.")
        gpu.used, gpu.cached = gpu.used + nbytes, max(0, gpu.cached - nbytes)

    def _free(self, block):
        """The stream that allocated it reuses it at once. For pinned memory, the host does."""
        with unobserved():
            del self._blocks[block.data.data_ptr()]
            nbytes = len(block.data)
            if not block.stream:
                self.pinned -= nbytes
                block.data.fill_(POISON)
                return
        gpu = self.gpus[block.stream.gpu]
        gpu.used, gpu.cached = gpu.used - nbytes, gpu.cached + nbytes
        if not block.in_graph:
            block.stream.jobs.append(Job(lambda: block.data.fill_(POISON)))

    def block_of(self, tensor):
        return self._blocks.get(tensor.untyped_storage().data_ptr())

    def is_pinned(self, tensor):
        address, ranges = tensor.data_ptr(), list(self.registered.items())
        is_registered = any(0 <= address - start <= n - tensor.nbytes for start, n in ranges)
        return bool(is_registered or self.block_of(tensor))

    def __getitem__(self, address):
        """The live memory from an address on, as a kernel that has only the address finds it."""
        (data,) = self.blocks_at([address])
        return data[address - data.data_ptr() :]

    def blocks_at(self, addresses):
        """The live memory that they point into."""
        return [
            block.data
            for start, block in self._blocks.items()
            if any(0 <= address - start < len(block.data) for address in addresses)
        ]

    def gpu_of(self, tensor):
        block = self.block_of(tensor)
        return block.stream.gpu if block and block.stream else None

    def alias(self, tensor):
        """The same memory, as a kernel holds it: by its address alone."""
        if not (isinstance(tensor, torch.Tensor) and (block := self.block_of(tensor))):
            return tensor
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(block.data.untyped_storage(), *layout)

    def common_gpu(self, tensors):
        """The one GPU that they are on. As in torch, a lone number may be on the host."""
        gpus = {self.gpu_of(t) for t in tensors if t.dim() or self.gpu_of(t) is not None}
        if len(gpus) != 1 or None in gpus:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {gpus}")
        return gpus.pop()
