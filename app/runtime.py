"""A loaded model: the parts that an engine is made of, and how they are put together."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .core.errors import LayoutError, SettingError
from .core.layout import Layout
from .core.progress import Progress
from .core.settings import Settings, parse_boundaries
from .core.state import Capacity
from .files.gguf_file import GGUFFile
from .models.checkpoints import find_model
from .models.model import Model, record_model
from .scheduler.memory import Budgets, make_capacity
from .scheduler.pipeline import Pipeline
from .scheduler.placement import even_layout
from .scheduler.scheduler import Scheduler
from .shards.hardware import find_devices, free_memory, make_lanes
from .shards.local import LocalShard
from .shards.worker import in_thread
from .text.chat import ChatTemplate
from .text.tokenizer import Tokenizer

log = logging.getLogger("layershift")

_DEFAULT_CONTEXT = 32_768
_LEAST_DEFAULT_CONTEXT = 512


@dataclass(frozen=True)
class Runtime:
    model: Model
    tokenizer: Tokenizer
    template: ChatTemplate
    budgets: Budgets
    capacity: Capacity
    shards: list[LocalShard]
    pipeline: Pipeline
    fallbacks: list[str]


async def load(
    name: str | Path | None, settings: Settings, progress: Progress, cleanup: AsyncExitStack
) -> Runtime:
    """Whatever it opens goes on `cleanup`, whether or not it gets to the end."""
    devices = await in_thread(lambda: find_devices(settings.devices))
    path = await in_thread(lambda: find_model(name, settings.cache_path, progress))
    file = cleanup.enter_context(await in_thread(lambda: GGUFFile.open(path)))
    model = await in_thread(lambda: record_model(file))
    budgets = Budgets(model.graph.footprint(), devices, free_memory(devices))
    layout = _first_layout(budgets, settings)
    capacity = _fit_capacity(model, budgets, layout, settings)

    shards = [LocalShard(lane, model, capacity) for lane in make_lanes(devices, settings)]
    for shard in shards:
        cleanup.push_async_callback(shard.close)
    text = asyncio.ensure_future(_load_text(file, settings, cleanup))
    try:
        await _load_shards(shards, layout, budgets, partial(progress, f"Loading {path.name}"))
        tokenizer, template = await text
    finally:
        text.cancel()
        await asyncio.gather(text, return_exceptions=True)

    fallbacks = sorted({gap for s in shards for op in model.graph.ops for gap in s.lane.gaps(op)})
    if fallbacks and any(shard.lane.kernels != "reference" for shard in shards):
        log.warning(
            "No tuned kernel, so these run in torch, more slowly: %s.", ", ".join(fallbacks)
        )
    pipeline = Pipeline(Scheduler(capacity), list(shards), layout)
    cleanup.push_async_callback(pipeline.close)
    return Runtime(model, tokenizer, template, budgets, capacity, shards, pipeline, fallbacks)


def _first_layout(budgets: Budgets, settings: Settings) -> Layout:
    given, shards = settings.boundaries, len(budgets.devices)
    if given is None:
        return even_layout(budgets.footprint, shards)
    try:
        ends = parse_boundaries(given) if isinstance(given, str) else list(given)
        return Layout.checked(ends, shards, budgets.footprint.layers)
    except LayoutError as error:
        raise SettingError(f"--boundaries: {error}") from error


def _fit_capacity(model: Model, budgets: Budgets, layout: Layout, settings: Settings) -> Capacity:
    sized = partial(make_capacity, budgets.footprint, settings, trained=model.trained_context)
    wanted = settings.context or min(model.trained_context, _DEFAULT_CONTEXT)
    fitting = budgets.largest_context(layout, sized, wanted)
    least = settings.context or min(wanted, _LEAST_DEFAULT_CONTEXT)
    if fitting < least:
        remedy = (
            f"The largest context that fits is -c {fitting}."
            if fitting
            else "Use a smaller quantization."
        )
        shortfall = budgets.shortfall(sized(least), layout)
        raise SettingError(f"{model.file.path} does not fit: {shortfall}. {remedy}")
    return sized(fitting)


async def _load_text(
    file: GGUFFile, settings: Settings, cleanup: AsyncExitStack
) -> tuple[Tokenizer, ChatTemplate]:
    tokenizer = await in_thread(lambda: Tokenizer(file.metadata))
    override = Path(settings.chat_template_file) if settings.chat_template_file else None
    template = ChatTemplate(tokenizer, file.metadata, override)
    cleanup.push_async_callback(template.close)
    await template.start()
    return tokenizer, template


async def _load_shards(
    shards: list[LocalShard], layout: Layout, budgets: Budgets, progress: Callable[[int, int], None]
) -> None:
    weight_bytes = budgets.footprint.weight_bytes
    loaded, total = [0] * len(shards), sum(map(weight_bytes, layout.ranges))

    async def fill(index: int, layers: range) -> None:
        await shards[index].lane.start()
        for layer in layers:
            await shards[index].load(layer)
            loaded[index] = weight_bytes(range(layers.start, layer + 1))
            progress(sum(loaded), total)
        if layers:
            await shards[index].prepare(layers)

    fills = (fill(index, layers) for index, layers in enumerate(layout.ranges))
    for outcome in await asyncio.gather(*fills, return_exceptions=True):
        if isinstance(outcome, MemoryError):
            raise SettingError(f"The model does not fit: {outcome}. Lower -c, or free some memory.")
        if outcome:
            raise outcome
