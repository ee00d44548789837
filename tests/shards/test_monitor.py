import asyncio
import threading
from collections import namedtuple
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from layershift.core.devices import Device, DeviceReading
from layershift.shards.monitor import Cores, Monitor, available_memory, host_memory
from layershift.shards.nvml import Nvml
from tests.shards.nvml_stub import MEMORY, UNSUPPORTED, identity, install_nvml, look_for_nvml_in

GIB = 1 << 30
IDLE = DeviceReading("Card 0", 0.0, MEMORY, MEMORY, 40, 30.5, 350.0, ())


@pytest.fixture
def no_first_load():
    """Overrides the global fixture, since these tests need a complete first reading."""


@pytest.fixture
def stub(tmp_path, monkeypatch):
    return install_nvml(tmp_path, monkeypatch)


@asynccontextmanager
async def watching(*names, **options):
    monitor = Monitor([Device.parse(name) for name in names], interval=0.005, **options)
    await monitor.start()
    try:
        yield monitor
    finally:
        await monitor.close()


async def fresh(monitor):
    """The readings of a poll that began after this call."""
    for _ in range(2):
        seen = monitor.readings
        while monitor.readings is seen:
            await asyncio.sleep(0.002)
    return monitor.readings


@pytest.mark.parametrize("old_driver", [False, True])
async def test_each_shard_reads_its_own_gpu(tmp_path, monkeypatch, old_driver):
    gpu = install_nvml(tmp_path, monkeypatch, old_driver=old_driver).gpus[1]
    gpu.percent, gpu.memory_free, gpu.temperature, gpu.reasons = 85, 5 * GIB, 83, 0x24
    busy = DeviceReading("Card 1", 0.85, 5 * GIB, MEMORY, 83, 30.5, 350.0, ("power", "heat"))
    async with watching("cuda:1", "cuda:0", "cuda:1") as monitor:
        assert monitor.readings == [busy, IDLE, busy]


@pytest.mark.parametrize(
    "known_as",
    [
        (identity(1)[0], identity(0)[1], None),  # the UUID decides
        ("GPU-" + identity(1)[0], None, None),
        ("unknown", identity(1)[1], None),
        (None, identity(1)[1], None),
    ],
)
async def test_a_gpu_is_found_by_uuid_and_else_by_pci_id(stub, known_as):
    async with watching("cuda:0", identify=lambda device: known_as) as monitor:
        assert monitor.readings == [replace(IDLE, name="Card 1")]


async def test_a_gpu_that_nvml_does_not_list_has_only_a_name(stub):
    async with watching("cuda:0", "cuda:5") as monitor:
        assert monitor.readings == [IDLE, DeviceReading("Card 5")]


async def test_an_unsupported_field_spoils_no_other(stub):
    gpu = stub.gpus[0]
    gpu.percent = gpu.milliwatts = gpu.reasons = UNSUPPORTED
    async with watching("cuda:0") as monitor:
        assert monitor.readings == [
            replace(IDLE, utilization=None, power_watts=None, throttled=None)
        ]


async def test_readings_follow_a_gpu_that_gets_busy_is_lost_and_returns(stub):
    async with watching("cuda:0", "cuda:1") as monitor:
        stub.gpus[1].percent = 100
        assert [reading.utilization for reading in await fresh(monitor)] == [0, 1]
        stub.gpus[1].lost = True
        assert await fresh(monitor) == [IDLE, DeviceReading("Card 1")]
        stub.gpus[1].lost = False
        assert (await fresh(monitor))[1].memory_free == MEMORY
        assert stub.users.value == 1
    await monitor.close()
    assert stub.users.value == 0


async def test_without_the_library_the_cpu_is_still_read(tmp_path, monkeypatch):
    look_for_nvml_in(tmp_path, monkeypatch)
    async with watching("cuda:0", "cpu") as monitor:
        gpu, cpu = monitor.readings
    assert Nvml().status == "unavailable: NVML Shared Library Not Found"
    assert gpu == DeviceReading("Card 0")
    assert cpu.name and 0 <= cpu.utilization <= 1 and 0 < cpu.memory_free <= cpu.memory_total
    assert 0 < available_memory() <= cpu.memory_total


async def test_a_driver_that_refuses_says_why(stub):
    stub.init_error.value = 18
    async with watching("cuda:0") as monitor:
        assert "version mismatch" in Nvml().status
        assert monitor.readings == [DeviceReading("Card 0")]


async def test_a_cpu_shard_reads_its_own_cores_off_the_loop(monkeypatch):
    Times = namedtuple("Times", "user idle iowait guest")
    callers = []

    def cpu_times(percpu):
        callers.append(threading.current_thread())
        t = len(callers)
        return [Times(4 * t, 0, 0, 0), Times(t, 2 * t, t, t), Times(0, 4 * t, 0, 0)]

    monkeypatch.setattr(psutil, "cpu_times", cpu_times)
    monkeypatch.setattr("layershift.shards.monitor.usable_cores", lambda: {0, 2})
    async with watching("cpu:0", "cpu:1", "cpu:1-2", "cpu", "cpu:7") as monitor:
        loads = [reading.utilization for reading in await fresh(monitor)]
    assert loads == [1, 0.25, 0.125, 0.5, None]
    assert all(thread.daemon for thread in callers)


def test_a_load_stands_until_the_clocks_tick():
    cores = Cores([0])
    clocks = [(0, 0), (1, 4), (1, 4), (5, 8)]
    assert [cores.utilization([clock]) for clock in clocks] == [None, 0.75, 0.75, 0]


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "max"}, (40, 64)),
        ("0::/", {"memory.max": 8 * GIB, "memory.current": 9 * GIB}, (0, 8)),
        (
            "0::/pod/job",
            {
                "pod/job/memory.max": "max",
                "pod/memory.max": 8 * GIB,
                "pod/memory.current": 7 * GIB,
                "pod/memory.stat": f"anon 1\nactive_file {GIB}\ninactive_file {2 * GIB}",
            },
            (4, 8),
        ),
        (
            "4:memory:/docker/abc\n1:cpu,cpuacct:/",
            {
                "memory/memory.limit_in_bytes": 4 * GIB,
                "memory/memory.usage_in_bytes": 3 * GIB,
                "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
            },
            (2, 4),
        ),
        (None, {}, (40, 64)),
    ],
)
def test_memory_honours_a_cgroup_limit(tmp_path, monkeypatch, membership, files, expected):
    machine = SimpleNamespace(available=40 * GIB, total=64 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory(tmp_path) == tuple(size * GIB for size in expected)
