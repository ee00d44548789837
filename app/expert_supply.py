"""Opening the expert store that was chosen, and remembering which experts were used."""

from __future__ import annotations

import asyncio
from contextlib import AsyncExitStack, suppress

from . import expert_stores
from .core.errors import SettingError
from .core.experts import READ_DEADLINE, ExpertStore
from .core.settings import Settings
from .machines import Machines
from .models.model import Model
from .scheduler.arrangement import Arrangement
from .shards.experts.host import HostStore
from .shards.experts.supply import Supply
from .shards.experts.usage import Usage
from .shards.worker import in_thread
from .stores.experts.address import public_name
from .stores.experts.heat import load_heat, save_heat
from .stores.experts.model import ExpertModel

_COUNT_SECONDS, _SAVE_EVERY = 1.0, 300
_CLOSE_SECONDS = 5


async def open_supply(
    model: Model,
    arrangement: Arrangement,
    settings: Settings,
    machines: Machines,
    cleanup: AsyncExitStack,
) -> Supply:
    stacks, store, deadline = model.graph.stacks, None, _deadline(settings)
    usage = Usage(model.graph.layers, max((stack.count for stack in stacks.values()), default=0))
    if arrangement.slots:
        store = await in_thread(lambda: _open_store(model, arrangement, settings))
        cleanup.push_async_callback(_close, store)
        heat = await in_thread(
            lambda: load_heat(settings.heat_path, model.fingerprint, usage.heat.shape)
        )
        if heat is not None:
            usage.remember(heat)
    supply = Supply(
        stacks, usage, arrangement.slots, store, public_name(arrangement.store), deadline
    )
    await machines.use(supply)

    async def save() -> None:
        await machines.own.count_heat()
        if store and usage.heat.any():
            heat = usage.heat.copy()
            await in_thread(lambda: save_heat(settings.heat_path, model.fingerprint, heat))

    async def follow() -> None:
        while True:
            for _ in range(_SAVE_EVERY):
                await asyncio.sleep(_COUNT_SECONDS)
                await machines.own.count_heat()
            await save()

    if stacks:
        cleanup.push_async_callback(save)
        cleanup.callback(asyncio.create_task(follow()).cancel)
    return supply


def _deadline(settings: Settings) -> float:
    typed = settings.expert_options.get("deadline", READ_DEADLINE)
    with suppress(ValueError):
        if 0.01 <= float(typed) <= 3600:
            return float(typed)
    raise SettingError(f"--expert-option deadline takes 0.01 to 3600 seconds; got {typed!r:.60}.")


async def _close(store: ExpertStore) -> None:
    """A store that hangs must not hold up the exit."""
    with suppress(TimeoutError):
        await asyncio.wait_for(in_thread(store.close), _CLOSE_SECONDS)


def _open_store(model: Model, arrangement: Arrangement, settings: Settings) -> ExpertStore:
    experts = ExpertModel(model.file, model.expert_tensors(arrangement.slots))
    if arrangement.store == "host":  # its form must suit the kernels in use
        return HostStore(experts, settings.expert_options, tuned=settings.kernels == "auto")
    return expert_stores.open_store(arrangement.store, experts, settings.expert_options)
