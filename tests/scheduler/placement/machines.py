"""Made-up models and devices."""

from layershift.core.config import Settings
from layershift.core.devices import Device, DeviceSpeed
from layershift.core.kv_spec import PagedKV
from layershift.core.layout import Footprint, LayerWork
from layershift.scheduler.placement.budget import Budgets
from layershift.scheduler.placement.cost_model import CostModel
from layershift.scheduler.placement.initial import InitialPlacement

MIB = 1 << 20
TRAINED = 65_536


def make_footprint(sizes):
    """Layers of these MiB, each with 1 KiB of KV a token."""
    layers = [frozenset({layer}) for layer in range(len(sizes))]
    return Footprint(
        len(sizes),
        weights=[(users, size * MIB) for users, size in zip(layers, sizes, strict=True)],
        states=[(users, PagedKV(512)) for users in layers],
        token_bytes=0,
        output_bytes=0,
        work=[LayerWork(step_bytes=size * MIB, token_products=size * MIB) for size in sizes],
    )


def make_costs(footprint, speeds):
    """Multiplying overtakes reading at four tokens a step."""
    return CostModel(
        footprint.work,
        [DeviceSpeed(s * 1e11, s * 4e11, 0, 1e-5) for s in speeds],
        [1] * len(speeds),
    )


def start(sizes, free, speeds=None, **flags):
    """The context and boundaries that a start picks. `free` has each device's MiB."""
    footprint, settings = make_footprint(sizes), Settings(**flags)
    devices = [Device.parse(name) for name in free]
    available = {device.memory: int(free[str(device)] * MIB) for device in devices}
    first = InitialPlacement(
        Budgets.from_settings(footprint, devices, available, settings), settings, TRAINED
    )
    capacity = first.capacity()
    layout = first.given or first.place(make_costs(footprint, speeds or [1] * len(free)), capacity)
    return capacity.context, list(layout.boundaries)
