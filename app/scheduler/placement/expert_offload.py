"""MoE offload: where a model's experts live, and how many of them each layer caches."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, replace

from ...core.config import show_size
from ...core.errors import SettingError
from .initial import InitialPlacement

# Typical bytes a second on a cache miss. They only feed predictions, which timings then correct.
_MISS_SPEEDS = {"host": 20e9, "disk": 2e9}
_OTHER_MISS_SPEED = 1e8
_DEFAULT_CONTEXT = 8192  # that a default cache leaves room for
_SHORT_CONTEXT = 2048
_OF_FREE_RAM = 0.75  # the rest is for the page cache, and for snapshots
_STEPS = 1000


@dataclass(frozen=True)
class ExpertOffloadPlan:
    """The chosen expert store, and the size of its cache."""

    store: str
    slots: dict[int, int]  # cache slots of each layer whose experts come from the store
    host_bytes: int
    initial: InitialPlacement  # whose budgets allow for the store and the cache


def plan_expert_offload(initial: InitialPlacement) -> ExpertOffloadPlan:
    """Choose the store. `auto` takes the fastest that fits: the devices, RAM, then the disk."""
    settings, layers = initial.settings, list(initial.budgets.footprint.stacks)
    resident, store = ExpertOffloadPlan("resident", {}, 0, initial), settings.expert_store
    if settings.cpu_moe is not None:  # as in llama.cpp, it counts leading layers
        layers = [layer for layer in layers if layer < settings.cpu_moe]
    if settings.expert_options and store in ("auto", "resident"):
        raise SettingError("--expert-option is for a store. Name one with --expert-store.")
    if not layers or store == "resident":
        return resident
    if store != "auto" or settings.cpu_moe:
        return _with_store(initial, "host" if store == "auto" else store, layers)
    total, cache = initial.budgets.footprint.expert_bytes(layers), settings.expert_cache
    choices = [resident] if cache is None or int(cache) >= total else []
    if choices and initial.has_room(on_gpus=True):
        return resident
    is_one_machine = not any(device.node for device in initial.budgets.devices)
    if initial.gpus and is_one_machine and initial.budgets.host_room() >= total:
        host = _with_store(initial, "host", layers)
        if host.initial.has_room(on_gpus=True):
            return host
        choices.append(host)
    # A short context is better than experts on disk.
    fitting = (each for each in choices if each.initial.has_room(context=_SHORT_CONTEXT))
    return next(fitting, None) or _with_store(initial, "disk", layers)


def _with_store(initial: InitialPlacement, store: str, layers: list[int]) -> ExpertOffloadPlan:
    settings, budgets = initial.settings, initial.budgets
    total = budgets.footprint.expert_bytes(layers)
    host_bytes = total if store == "host" else 0
    if host_bytes > (room := budgets.host_room()):
        raise SettingError(
            f"The experts need {show_size(total)} of host memory, which has {show_size(room)}. "
            "Use --expert-store disk."
        )

    def caching(share: float) -> ExpertOffloadPlan:
        stacks = [budgets.footprint.stacks[layer] for layer in layers]
        slots = dict(zip(layers, _slots(stacks, share), strict=True))
        footprint = budgets.footprint.storing(slots, _MISS_SPEEDS.get(store, _OTHER_MISS_SPEED))
        left = replace(budgets.less("cpu", host_bytes), footprint=footprint)
        return ExpertOffloadPlan(store, slots, host_bytes, replace(initial, budgets=left))

    if store == "host" and not initial.gpus:
        return caching(0)
    if settings.expert_cache is not None:
        return caching(min(1, int(settings.expert_cache) / total))
    if store == "host" and settings.cpu_moe:
        return caching(0)
    on_gpus = bool(initial.gpus) and caching(0).initial.has_room(on_gpus=True)
    spare = int(len(budgets.devices) > 1)

    def is_too_much(step: int) -> bool:
        share = step / _STEPS if on_gpus else step / _STEPS / _OF_FREE_RAM
        return not caching(share).initial.has_room(on_gpus, context=_DEFAULT_CONTEXT, spare=spare)

    return caching(bisect_left(range(1, _STEPS + 1), True, key=is_too_much) / _STEPS)


def _slots(stacks: list[tuple[int, int]], share: float) -> list[int]:
    """Turn a share of each layer's (experts, bytes each) into slots. Remainders carry over."""
    slots, left = [], 0.0
    for count, size in stacks:
        left += share * count * size
        slots.append(int(left // size) if share > 1 else min(count, int(left // size)))
        left -= slots[-1] * size
    return slots
