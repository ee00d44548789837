"""What `--draft` names: opened, held against the model, given memory, and started."""

from __future__ import annotations

from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial

from .core.devices import Device
from .core.errors import ModelError
from .core.layout import Layout
from .core.settings import Settings
from .core.state import Capacity
from .decoding.drafter import Drafter, Ngram
from .files.gguf_file import GGUFFile
from .models.model import Model, record_model
from .models.rope_flags import rope_overrides
from .models.source import Config
from .scheduler.budgets import Budgets
from .scheduler.capacity import make_capacity
from .scheduler.drafters import Block, SmallModel
from .scheduler.filling import fill
from .scheduler.pipeline import Pipeline
from .scheduler.scheduler import Scheduler
from .shards import hardware
from .shards.local import LocalShard
from .text.tokenizer import Tokenizer

_CONTEXT, _SEQUENCES = 8192, 4  # of a small model
_MOST_EXTRA_TOKENS = 128  # by which two vocabularies of one family differ


@dataclass(frozen=True)
class Draft:
    kind: str  # "ngram", "model" or "dflash"
    name: str
    model: Model | None = None  # a small model's; DFlash is a part of the target's graph
    capacity: Capacity | None = None
    device: Device | None = None

    @property
    def nbytes(self) -> int:
        """Beside the target's layers."""
        if not (self.model and self.capacity):
            return 0
        return self.model.graph.footprint().total_bytes(
            range(self.model.graph.layers), self.capacity
        )


def is_model(draft: object) -> bool:
    """Whether `--draft` names a file to open."""
    return bool(draft) and str(draft).strip().lower() != "ngram"


def record_with_draft(
    file: GGUFFile, own: GGUFFile | None, settings: Settings
) -> tuple[Model, Draft | None]:
    """`own` is the draft's file, if it has one. Blocks."""
    overrides = rope_overrides(Config(file.metadata, file.architecture), settings)
    record = partial(record_model, file, overrides=overrides)
    if not settings.draft:
        return record(), None
    if not own:
        return record(settings.draft_max), Draft("ngram", "ngram")
    _check_vocabulary(own, file)
    if own.architecture == "dflash":
        return record(settings.draft_max, own), Draft("dflash", own.path.stem)
    small = record_model(own)
    context = min(settings.context or _CONTEXT, _CONTEXT, small.trained_context)
    few = replace(settings, parallel=min(settings.parallel, _SEQUENCES))
    capacity = make_capacity(small.graph.footprint(), few, context, small.trained_context)
    return record(settings.draft_max), Draft("model", own.path.stem, small, capacity)


def place(draft: Draft, budgets: Budgets) -> tuple[Draft, Budgets]:
    """A small model stays on one device of this machine: the GPU with most room, if it has one."""
    if not draft.model:
        return draft, budgets
    devices = budgets.devices
    if not (own := [shard for shard, device in enumerate(devices) if not device.node]):
        return replace(draft, device=Device("cpu")), budgets.less("cpu", draft.nbytes)
    shard = max(own, key=lambda i: (devices[i].kind != "cpu", budgets.of_shard(i)))
    taken = draft.nbytes + budgets.overhead * (devices[shard].kind != "cpu")
    return replace(draft, device=devices[shard]), budgets.less(devices[shard].memory, taken, shard)


async def start(
    draft: Draft,
    target: Model,
    pipeline: Pipeline,
    tokenizer: Tokenizer,
    settings: Settings,
    cleanup: AsyncExitStack,
) -> Drafter:
    if target.block:
        return Block(pipeline, *target.block, settings.draft_max)
    if not (draft.model and draft.capacity and draft.device):
        return Ngram(settings.draft_max)
    (lane,) = hardware.make_lanes([draft.device], settings)
    layout = Layout((draft.model.graph.layers,))
    shard = LocalShard(lane, draft.model, draft.capacity)
    cleanup.push_async_callback(shard.close)
    await lane.start()
    await fill([shard], layout)
    own = Pipeline(Scheduler(draft.capacity), [shard], layout)
    cleanup.push_async_callback(own.close)
    return SmallModel(own, tokenizer, draft.model.vocabulary, settings.draft_max)


def _check_vocabulary(draft: GGUFFile, target: GGUFFile) -> None:
    """Special tokens may differ, as they do between a base model and its tunes."""
    (ours, our_types), (theirs, their_types) = (
        [file.metadata.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type")]
        for file in (draft, target)
    )
    if draft.architecture == "dflash" and not ours:
        return
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        problem = "one of them has no vocabulary"
    elif abs(len(ours) - len(theirs)) > max(_MOST_EXTRA_TOKENS, len(theirs) // 100):
        problem = f"it has {len(ours)} tokens, and the model {len(theirs)}"
    else:
        columns = ours, theirs, our_types or [1] * len(ours), their_types or [1] * len(theirs)
        rows = enumerate(zip(*columns, strict=False))
        if not (odd := [(i, a, b) for i, (a, b, *types) in rows if a != b and types == [1, 1]]):
            return
        problem = "its token {} is {!r:.40}, and the model's {!r:.40}".format(*odd[0])
    raise ModelError(
        f"{draft.path} is no draft for {target.path.name}: {problem}. "
        "Use a draft of the same family, or --draft ngram."
    )
