"""What needs no cluster. These run with the quick tests."""

import subprocess
import sys
from dataclasses import replace

import pytest

from layershift import Engine
from layershift.core.batch import BatchLoad
from layershift.core.config import Settings, parse_device_sizes
from layershift.core.devices import Device, LinkCost
from layershift.core.errors import SettingError
from layershift.core.layout import Layout
from layershift.scheduler.placement.budget import Budgets, make_capacity
from layershift.scheduler.placement.solver import ONE_STREAM, place
from layershift.shards.remote.rpc import LinkMeter
from tests.scheduler.placement.machines import make_costs, make_footprint
from tests.support import DATA, one_line

MODEL = DATA / "llama.gguf"


def test_nothing_imports_ray_unasked():
    script = f"""
import asyncio, sys, layershift.cli.main, layershift.web.app
async def main():
    async with layershift.Engine.open({str(MODEL)!r}, devices="cpu,cpu") as engine:
        [chunk async for chunk in engine.complete([5], max_tokens=1)]
asyncio.run(main())
sys.exit("ray" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"ray": "auto"}, ["layershift[cluster]"]),
        ({"devices": "cpu,attic/cpu"}, ["attic", "--ray"]),
        ({"devices": "attic/"}, ["NODE/cuda:0"]),
        ({"node_timeout": 0}, ["--node-timeout"]),
    ],
)
async def test_what_is_missing_is_named(monkeypatch, settings, words):
    monkeypatch.setitem(sys.modules, "ray", None)  # as if it were not installed
    with one_line(SettingError, *words):
        async with Engine.open(MODEL, **settings):
            pass


@pytest.mark.parametrize(
    ("typed", "name", "memory"),
    [
        ("Attic.local/GPU1", "attic.local/cuda:1", "attic.local/cuda:1"),
        ("192.168.1.7/cpu:0-3", "192.168.1.7/cpu:0-3", "192.168.1.7/cpu"),
        ("my_pc-2/cpu", "my_pc-2/cpu", "my_pc-2/cpu"),
    ],
)
def test_devices_of_nodes(typed, name, memory):
    assert (str(Device.parse(typed)), Device.parse(typed).memory) == (name, memory)


def test_a_size_without_a_device_is_for_each_machines_memory():
    devices = [Device.parse(name) for name in ("cpu:0", "attic/cpu:1")]
    sizes = parse_device_sizes("--memory", "1K", devices)
    assert {str(device): size for device, size in sizes.items()} == {"cpu": 1024, "attic/cpu": 1024}


@pytest.mark.parametrize(
    ("link", "load", "boundaries"),
    [
        (LinkCost(1e-3, 1e-9), ONE_STREAM, (0, 20)),
        (LinkCost(5e-2, 1e-9), ONE_STREAM, (20, 20)),  # its latency outweighs its speed
        (LinkCost(1e-3, 1e-9), BatchLoad(256, 1, 1), (7, 20)),
        (LinkCost(1e-3, 4e-7), BatchLoad(256, 1, 1), (0, 20)),  # hidden states cost too much
    ],
)
def test_placement_counts_the_link_to_a_node_twice_as_fast(link, load, boundaries):
    footprint, devices = make_footprint([100] * 20), ["cuda:0", "attic/cuda:0"]
    budgets = Budgets(footprint, list(map(Device.parse, devices)), dict.fromkeys(devices, 10**12))
    costs = replace(
        make_costs(footprint, [1, 2]), links={1: link}, hidden_bytes=[0, *[7500] * 19, 0]
    )
    limits = budgets.memory_limits(make_capacity(footprint, Settings(), 16, 16))
    assert place(costs, limits, load) == Layout(boundaries)


def test_a_links_cost_ignores_calls_that_queued():
    meter = LinkMeter()
    for queued in (0, 0.5, 0, 0.2):
        meter.add(100, 0.002 + queued)
        meter.add(1_000_000, 0.012 + queued)
    assert meter.read() == pytest.approx(LinkCost(0.002, 1e-8))
