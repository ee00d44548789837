"""A loaded model: the parts that an engine is made of, and how they are put together."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from . import drafts, expert_stores, expert_supply, tiers
from .core.errors import SettingError
from .core.layout import Layout
from .core.progress import Progress
from .core.request import Sampling
from .core.settings import Settings
from .core.state import Capacity
from .decoding.defaults import default_sampling
from .files.gguf_file import GGUFFile
from .machines import AnyShard, Machines
from .models.checkpoints import choose_model, open_without_downloading
from .models.model import Model
from .scheduler.arrangement import Arrangement, arrange
from .scheduler.balancer import Balancer
from .scheduler.budgets import Budgets
from .scheduler.filling import fill
from .scheduler.first_layout import FirstLayout
from .scheduler.layouts import Layouts
from .scheduler.observer import Observer
from .scheduler.pipeline import Pipeline
from .scheduler.scheduler import Scheduler
from .scheduler.speculation import Speculation
from .scheduler.transfers import Transfers
from .shards import hardware
from .shards.experts.supply import Supply
from .shards.worker import in_thread
from .text.chat import ChatTemplate
from .text.prompts import Prompts
from .text.tokenizer import Tokenizer

log = logging.getLogger("layershift")

_LAST_STEP_SECONDS = 5  # that closing waits for steps in flight, to save what they compute


@dataclass(frozen=True)
class Plan:
    """What goes where. No weight has been read for it."""

    model: Model
    first: FirstLayout
    arrangement: Arrangement
    capacity: Capacity
    layout: Layout
    machines: Machines
    observer: Observer
    draft: drafts.Draft | None
    tier_budgets: tiers.TierBudgets


@dataclass(frozen=True)
class Runtime:
    model: Model
    tokenizer: Tokenizer
    template: ChatTemplate
    prompts: Prompts
    capacity: Capacity
    machines: Machines
    observer: Observer
    pipeline: Pipeline
    layouts: Layouts
    transfers: Transfers
    arrangement: Arrangement
    supply: Supply
    draft: drafts.Draft | None
    fallbacks: list[str]
    sampling: Sampling  # the defaults for requests
    scopes: tiers.Scopes

    @property
    def shards(self) -> list[AnyShard]:
        return self.machines.shards


async def make_plan(
    name: str | Path | None,
    settings: Settings,
    progress: Progress,
    cleanup: AsyncExitStack,
    download: bool = True,
) -> Plan:
    """Whatever it opens goes on `cleanup`, whether or not it gets to the end.

    A model on the hub is first planned from its header, so that one that cannot run is refused
    before it is downloaded. Unless `download`, that plan is the result.
    """
    await in_thread(lambda: expert_stores.lookup(settings.expert_store))  # before any download
    machines = await Machines.open(settings, cleanup)
    choose = partial(choose_model, cache_dir=settings.cache_path, progress=progress)
    choices = [await in_thread(partial(choose, name))]
    if drafts.is_model(settings.draft):
        choices.append(await in_thread(partial(choose, settings.draft, as_draft=True)))
    files = [
        cleanup.enter_context(await in_thread(partial(open_without_downloading, choice)))
        for choice in choices
    ]
    fit = await in_thread(partial(_fit, files, settings, machines, await machines.free_memory()))
    is_preview = not all(file.has_weights for file in files)
    if is_preview or not download:
        await in_thread(partial(Tokenizer, files[0].metadata))  # only to refuse one that fails
    if is_preview and download:
        for file in files:
            file.close()
        paths = [await in_thread(choice.fetch) for choice in choices]
        files = [cleanup.enter_context(await in_thread(partial(GGUFFile.open, p))) for p in paths]
        fit = await in_thread(
            partial(_fit, files, settings, machines, await machines.free_memory())
        )
    model, arrangement, capacity, draft = fit
    first = arrangement.first
    for file in files:
        file.hash_folder = settings.hash_path
    await machines.start(model, capacity, cleanup)
    observer = Observer(machines.shards, first.budgets, machines.readings)
    if machines.nodes:  # once one is lost, it is too late to probe it
        await observer.costs()
    layout = first.given or await in_thread(partial(first.place, await observer.costs(), capacity))
    shards = zip(first.budgets.devices, layout.ranges, strict=True)
    on_host = [layers for device, layers in shards if device.memory == "cpu"]
    needed = sum(first.budgets.footprint.total_bytes(layers, capacity) for layers in on_host)
    spare = psutil.virtual_memory().available - needed - arrangement.host_bytes
    budgets = tiers.TierBudgets.of(settings, spare)
    return Plan(model, first, arrangement, capacity, layout, machines, observer, draft, budgets)


def _fit(
    files: list[GGUFFile], settings: Settings, machines: Machines, free: dict[str, int]
) -> tuple[Model, Arrangement, Capacity, drafts.Draft | None]:
    """Record the model, whose draft's file may follow its own, and find room for both. Blocks."""
    model, draft = drafts.record_with_draft(files[0], files[1] if files[1:] else None, settings)
    budgets = Budgets.from_settings(
        model.graph.footprint(), machines.devices, free, settings, hardware.GPU_RESERVE
    )
    draft, budgets = drafts.place(draft, budgets) if draft else (None, budgets)
    arrangement = arrange(FirstLayout(budgets, settings, model.longest_sequence))
    capacity = arrangement.first.capacity()
    if model.block and (size := model.block[0]) > capacity.step_outputs:
        raise SettingError(
            f"The draft guesses blocks of {size} tokens, and a step has {capacity.step_outputs} "
            f"rows of logits. Raise {'--step-tokens' if capacity.step_tokens < size else '-np'} "
            f"to {size}."
        )
    return model, arrangement, capacity, draft


async def load(
    plan: Plan, settings: Settings, progress: Progress, cleanup: AsyncExitStack
) -> Runtime:
    model, shards, budgets = plan.model, plan.machines.shards, plan.first.budgets
    hashing = tiers.start_hashing(model, cleanup)

    async def load_weights() -> Supply:
        supply = await expert_supply.open_supply(
            model, plan.arrangement, settings, plan.machines, cleanup
        )
        await _load_shards(plan, partial(progress, f"Loading {model.file.path.name}"))
        return supply

    # A tokenizer or template that is refused stops the weights, which may take minutes.
    text = asyncio.ensure_future(_load_text(model.file, settings, cleanup))
    weights = asyncio.ensure_future(load_weights())
    try:
        (tokenizer, template), supply = await asyncio.gather(text, weights)
    finally:
        for task in text, weights:
            task.cancel()
        await asyncio.gather(text, weights, return_exceptions=True)

    fallbacks = sorted({gap for shard in shards for gap in shard.fallbacks})
    if fallbacks and any(shard.kernels != "reference" for shard in shards):
        log.warning(
            "No tuned kernel, so these run in torch, more slowly: %s.", ", ".join(fallbacks)
        )
    pipeline = Pipeline(Scheduler(plan.capacity), list(shards), plan.layout)
    if plan.draft:
        drafter = await drafts.start(plan.draft, model, pipeline, tokenizer, settings, cleanup)
        pipeline.speculation = Speculation(drafter, tokenizer.stop_ids)
    transfers = await tiers.open_tiers(
        model, hashing, pipeline, budgets.footprint, plan.tier_budgets, settings, cleanup
    )
    cleanup.push_async_callback(pipeline.close, _LAST_STEP_SECONDS * bool(transfers.shelves.disk))
    balancer = Balancer([str(device) for device in budgets.devices], settings.objective)
    layouts = Layouts(pipeline, budgets, plan.observer, balancer, settings.resize_timeout)
    layouts.balancing = not plan.first.is_by_hand if settings.balance is None else settings.balance
    return Runtime(
        model,
        tokenizer,
        template,
        Prompts(tokenizer, template, plan.capacity.sequence_tokens),
        plan.capacity,
        plan.machines,
        plan.observer,
        pipeline,
        layouts,
        transfers,
        plan.arrangement,
        supply,
        plan.draft,
        fallbacks,
        default_sampling(model.file.metadata, settings.sampling),
        await in_thread(lambda: tiers.Scopes(settings)),
    )


async def _load_text(
    file: GGUFFile, settings: Settings, cleanup: AsyncExitStack
) -> tuple[Tokenizer, ChatTemplate]:
    tokenizer = await in_thread(lambda: Tokenizer(file.metadata))
    override = Path(settings.chat_template_file) if settings.chat_template_file else None
    template = ChatTemplate(tokenizer, file.metadata, override)
    cleanup.push_async_callback(template.close)
    await template.start()
    return tokenizer, template


async def _load_shards(plan: Plan, progress: Callable[[int, int], None]) -> None:
    weight_bytes, ranges = plan.first.budgets.footprint.weight_bytes, plan.layout.ranges
    loaded, total = [0] * len(ranges), sum(map(weight_bytes, ranges))

    def on_loaded(index: int, layer: int) -> None:
        loaded[index] = weight_bytes(range(ranges[index].start, layer + 1))
        progress(sum(loaded), total)

    try:
        await fill(plan.machines.shards, plan.layout, on_loaded)
    except MemoryError as error:
        message = f"The model does not fit: {error}. Lower -c, or free some memory."
        raise SettingError(message) from None
