"""Simulated GPUs, under the CUDA backend's own code. `torch.cuda` is what they replace.

    with simulate(Gpu(), Gpu(memory=8 << 20, speed=0.5)) as machine:
        async with Engine.open(path, devices="cuda:0,cuda:1,cpu") as engine: ...
    machine.timeline  # when each kernel ran, in virtual seconds

Work runs only once somebody waits for it, in a random order that the events allow. Fresh and freed
memory reads as NaN. Leaving the block fails if the event loop waited for a GPU, if work went to a
default stream, or if anything else happened during a capture.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

from layershift.kernels import registry
from layershift.kernels.cuda import attention, launch
from layershift.shards import devices
from layershift.shards.cuda import autotune, backend, memory, runtime, selftest, warm_up
from layershift.shards.cuda.experts.host import HostExperts
from tests.shards.cuda.simulated.api import FakeCuda, Watchers
from tests.shards.cuda.simulated.kernels import Kernels
from tests.shards.cuda.simulated.machine import Gpu, Machine, ProcessEnded

__all__ = ["Gpu", "ProcessEnded", "simulate"]


@contextmanager
def simulate(
    *gpus,
    kernels="interpreted",
    peers="work",
    seed=0,
    watchers="virtual",
    reserve=256 << 10,
    self_test=False,
):
    """`kernels`: "interpreted" (Triton's own, slowly), "quick" (the reference's arithmetic in their
    place, for tests of the host's side) or "dry" (work is checked as it is enqueued, but not run).

    `peers`: copies between GPUs "work", are "absent", or "drop" their bytes.
    `watchers`: "virtual" keeps the clock exact; "threads" are the real ones, and it stands still.
    `reserve`: what `free_memory` keeps back for each shard.
    `self_test`: whether a start tests and times the kernels and a graph, as it does for users.
    """
    machine = Machine(list(gpus), peers, seed, is_dry=kernels == "dry")
    simulated = Kernels(machine)
    watcher = {"virtual": Watchers(machine).make, "threads": runtime.EventWatcher}
    patches = [
        (runtime, "cuda", FakeCuda(machine)),
        (runtime, "EventWatcher", watcher[watchers]),
        (runtime, "has_cuda_build", lambda: True),
        (devices, "has_nvidia_driver", lambda: True),
        (devices, "GPU_RESERVE", reserve),
        (memory, "CHUNK_BYTES", 16 << 10),  # so that a tiny layer takes several
        (runtime, "os", SimpleNamespace(_exit=machine.exit)),
        (launch, "launcher", simulated.launch),
    ]
    # Nothing is compiled here, so only a dry run is quick enough to be worth a full warm-up.
    patches += {
        "quick": [
            (registry, "gpu_candidates", simulated.quick_candidates),
            (registry, "gpu_sampler", lambda: None),
            (warm_up, "warm_up_tokens", lambda plan, capacity: [1]),
        ],
        "interpreted": [
            (warm_up, "warm_up_tokens", lambda plan, capacity: []),
            (attention, "_MAX_SPLITS", 2),
        ],
        "dry": [
            (autotune, "try_triton", lambda stream: None),
            (HostExperts, "self_test", lambda self, run=HostExperts.self_test: run(self) and None),
        ],
    }[kernels]
    if self_test:
        patches.append((selftest, "FLUSH_BYTES", 64))
    else:
        patches.append((backend, "KernelRecord", lambda folder, gpu: None))
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield machine
    assert not machine.problems, machine.problems[:5]
    assert not machine.registered
