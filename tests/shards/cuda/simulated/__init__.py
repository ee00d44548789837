"""Simulated GPUs, under the CUDA back end's own code. Only `torch.cuda` is replaced.

    with simulate(Gpu(), Gpu(memory=8 << 20, speed=0.5)) as machine:
        async with Engine.open(path, devices="cuda:0,cuda:1,cpu") as engine: ...
    machine.timeline  # when each kernel ran, in virtual seconds

Work runs only once somebody waits for it, in a random order that the events allow. Fresh and freed
memory reads as NaN. Leaving the block fails if the event loop waited for a card, if work went to a
default stream, or if anything else happened during a capture.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

from layershift.kernels.cuda import launch, table
from layershift.shards import hardware
from layershift.shards.cuda import driver, faults, lane, memory

from .api import FakeCuda, Watchers
from .kernels import Kernels
from .machine import Gpu, Machine, ProcessEnded

__all__ = ["Gpu", "ProcessEnded", "simulate"]


@contextmanager
def simulate(*gpus, kernels="quick", peers="work", seed=0, reserve=256 << 10):
    """`kernels`: "quick" (the reference's arithmetic in a tuned kernel's place), "interpreted"
    (Triton's own, slowly) or "dry" (launches are checked, and none runs).

    `peers`: copies between cards "work", are "absent", or "drop" their bytes.
    `reserve`: what `free_memory` keeps back for each shard.
    """
    machine = Machine(list(gpus), peers, seed)
    simulated = Kernels(machine, kernels)
    patches = [
        (driver, "cuda", FakeCuda(machine)),
        (driver, "Watcher", Watchers(machine).make),
        (driver, "is_built", lambda: True),
        (hardware, "has_nvidia_driver", lambda: True),
        (hardware, "GPU_RESERVE", reserve),
        (memory, "CHUNK_BYTES", 16 << 10),  # so that a tiny layer takes several
        (faults, "os", SimpleNamespace(_exit=machine.exit)),
        (launch, "launcher", simulated.launch),
    ]
    if kernels == "quick":
        patches.append((table, "kernel_for", simulated.quick))
    if kernels == "dry":
        patches.append((lane, "triton_works", lambda stream: True))
    else:  # nothing is compiled here, so a full warm-up would only take time
        patches.append((launch, "WARM_UP_TOKENS", (1,)))
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield machine
    assert not machine.problems, machine.problems[:5]
