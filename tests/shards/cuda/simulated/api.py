"""The part of `torch.cuda` that the backend calls, with the same signatures."""

import asyncio
import itertools
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

from tests.shards.cuda.simulated.tensors import Devices, Operations

_MAX_ITERATIONS = 100  # that the loop gets to become idle, before virtual time moves on


class Event:
    def __init__(self, machine, enable_timing=False, blocking=False):
        self._machine, self._is_timed, self._is_blocking = machine, enable_timing, blocking

    def record(self, stream):
        self.mark = stream.mark()

    def query(self):
        with self._machine.call():
            return self.mark.is_passed

    def synchronize(self):
        assert self._is_blocking, "the thread would spin"
        self._machine.block_until(self.mark)

    def elapsed_time(self, end_event):
        assert self._is_timed and end_event._is_timed and self.query() and end_event.query()
        return 1000 * (end_event.mark.time - self.mark.time)


class CUDAGraph:
    def __init__(self, machine):
        self._machine = machine

    def capture_begin(self, pool=None, capture_error_mode="global"):
        machine = self._machine
        with machine.call():
            if not machine.is_surely_idle:
                machine.problems.append("a capture began while other work could be queued")
            self._pool, self._stream = pool, machine.current(machine.local.gpu)
            machine.capturer, self._stream.captured = threading.current_thread(), []

    def capture_end(self):
        self._jobs, self._stream.captured = self._stream.captured, None
        self._machine.capturer = None
        self._machine.counts["captures"] += 1

    def pool(self):
        return self._pool

    def replay(self):
        self._machine.counts["replays"] += 1
        for job in self._jobs:
            self._machine.current(self._stream.gpu).enqueue(job)


class FakeCuda:
    """A test may change the attributes of `runtime.cuda`, to make another machine of it."""

    def __init__(self, machine):
        self._machine = machine
        self.Event, self.CUDAGraph = partial(Event, machine), partial(CUDAGraph, machine)
        self.architectures = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
        self.open_errors, self.launch_error = {}, None
        self.properties = [
            SimpleNamespace(
                name=f"Simulated GPU {device}",
                uuid=f"00000000-0000-0000-0000-{device:012x}",
                major=8,
                minor=6,
                is_integrated=0,
                pci_domain_id=0,
                pci_bus_id=device + 1,
                pci_device_id=0,
            )
            for device in range(len(machine.gpus))
        ]

    def is_available(self):
        return bool(self._machine.gpus)

    def device_count(self):
        return len(self._machine.gpus)

    def get_arch_list(self):
        return self.architectures

    def get_device_properties(self, device):
        return self.properties[device]

    def mem_get_info(self, device):
        if error := self.open_errors.get(device):
            raise error
        gpu = self._machine.gpus[device]
        return gpu.free, gpu.memory

    def _sleep(self, cycles):
        if self.launch_error:
            raise self.launch_error

    def can_device_access_peer(self, device, peer_device):
        return self._machine.peers != "absent"

    def empty_cache(self):
        with self._machine.call():
            for gpu in self._machine.gpus:
                gpu.cached = 0

    def set_device(self, device):
        pass

    def cudart(self):
        return SimpleNamespace(cudaHostRegister=self._register, cudaHostUnregister=self._unregister)

    def _register(self, address, nbytes, flags):
        with (machine := self._machine).call():
            if sum(machine.registered.values()) + nbytes > machine.max_registered:
                return 2  # cudaErrorMemoryAllocation
            assert flags == 1 and address not in machine.registered
            machine.registered[address] = nbytes
            return 0

    def _unregister(self, address):
        with self._machine.call():
            del self._machine.registered[address]

    def graph_pool_handle(self):
        return object()

    def Stream(self, device, priority=0):
        return self._machine.new_stream(device.index)

    def device(self, device):
        return nullcontext()  # `stream` makes its GPU current too

    @contextmanager
    def stream(self, stream):
        local = self._machine.local
        before = getattr(local, "streams", {}), getattr(local, "gpu", None)
        with ExitStack() as modes:
            if not before[0]:
                modes.enter_context(Devices(self._machine))
                modes.enter_context(Operations(self._machine))
            local.streams, local.gpu = before[0] | {stream.gpu: stream}, stream.gpu
            try:
                yield
            finally:
                local.streams, local.gpu = before


class Watchers:
    """Stands in for the threads that sleep on events. Whenever the loop is idle, the earliest event
    fires, so the host takes no virtual time and the clock is deterministic."""

    def __init__(self, machine):
        self._machine, self._waiting, self._numbers = machine, [], itertools.count()

    def make(self, stream):
        return SimpleNamespace(wait_for=self._wait_for, stop=lambda: None)

    def _wait_for(self, event):
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._advance, loop, 0)
        future = loop.create_future()
        self._waiting.append((event.mark.time, next(self._numbers), event.mark, future))
        return future

    def _advance(self, loop, iterations):
        if getattr(loop, "_ready", True) and iterations < _MAX_ITERATIONS:
            loop.call_soon(self._advance, loop, iterations + 1)
            return
        self._waiting.sort()
        time, _, mark, future = self._waiting.pop(0)
        self._machine.now = max(self._machine.now, time)
        if self._waiting:
            loop.call_soon(self._advance, loop, 0)
        try:
            self._machine.run_until(mark)
            future.set_result(None)
        except RuntimeError as error:
            future.set_exception(error)
