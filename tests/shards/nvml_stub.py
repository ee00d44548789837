"""The real `pynvml` on a stub of NVIDIA's library, with GPUs that a test changes at any time.

stub = install_nvml(tmp_path, monkeypatch)  # cuda:0 and cuda:1, idle
stub.gpus[1].percent = 100
stub.gpus[1].memory_free = 1 << 30
"""

import ctypes
import subprocess
from pathlib import Path

import pynvml

from layershift.shards import monitor

UNSUPPORTED = -1
MEMORY = 24 << 30

_IDLE = {
    "percent": 0,
    "memory_free": MEMORY,
    "memory_total": MEMORY,
    "temperature": 40,
    "milliwatts": 30_500,
    "limit": 350_000,
    "reasons": 0x1,
    "lost": 0,
    "major": 8,
    "minor": 6,
}


class Gpu(ctypes.Structure):
    _fields_ = (
        ("uuid", ctypes.c_char * 48),
        ("pci_bus_id", ctypes.c_char * 32),
        ("name", ctypes.c_char * 64),
        *((name, ctypes.c_longlong) for name in _IDLE),
    )


def identity(number):
    """As the simulated CUDA gives it: the UUID has no prefix."""
    return (
        f"00000000-0000-0000-0000-{number:012x}",
        f"0000:{9 - number:02x}:00.0",
        f"Card {number}",
    )


class NvmlStub:
    def __init__(self, path, count):
        library = ctypes.CDLL(path)
        self.users = ctypes.c_int.in_dll(library, "users")
        self.init_error = ctypes.c_int.in_dll(library, "init_error")
        self.cuda_version = ctypes.c_int.in_dll(library, "cuda_version")
        self.driver = (ctypes.c_char * 16).in_dll(library, "driver")
        # In CUDA's order, which is the reverse of the library's.
        self.gpus = list((Gpu * count).in_dll(library, "gpus"))[::-1]
        for number, gpu in enumerate(self.gpus):
            uuid, gpu.pci_bus_id, gpu.name = map(str.encode, identity(number))
            gpu.uuid = b"GPU-" + uuid
            for name, value in _IDLE.items():
                setattr(gpu, name, value)


def look_for_nvml_in(folder, monkeypatch):
    """Have `pynvml` load its library afresh, and from this folder alone."""
    monkeypatch.setattr(pynvml, "CDLL", lambda name: ctypes.CDLL(folder / name))
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(monitor, "_gpu_identity", lambda device: identity(device.numbers[0]))


def install_nvml(folder, monkeypatch, gpus=2, old_driver=False):
    path, source = folder / "libnvidia-ml.so.1", Path(__file__).with_suffix(".c")
    flags = ["-shared", "-fPIC", *["-DOLD_DRIVER"] * old_driver]
    subprocess.run(["cc", *flags, source, "-o", path], check=True)
    look_for_nvml_in(folder, monkeypatch)
    return NvmlStub(path, gpus)
