"""What an engine says about itself."""

from __future__ import annotations

import time
from dataclasses import asdict
from itertools import chain, islice
from typing import Any

from .core.layout import Footprint, Layout
from .core.snapshot import Snapshot
from .core.state import Capacity
from .drafts import Draft
from .models.model import Model
from .runtime import Plan, Runtime
from .scheduler.arrangement import Arrangement
from .scheduler.moves import Moved
from .scheduler.placement import MANY_STREAMS, ONE_STREAM
from .scheduler.scheduler import Scheduler
from .scheduler.speculation import Speculation
from .shards.experts.supply import Supply
from .stores.experts.address import public_name

Json = dict[str, Any]

_PLANNED_CONTEXTS = 1 << 24  # the most that a plan looks for room for
_LISTED_SNAPSHOTS = 100
_LISTED_REQUESTS = 32


def properties(loaded: Runtime) -> Json:
    model, weights = loaded.model, loaded.model.file.weights.values()
    return {
        "architecture": model.file.architecture,
        "layers": model.graph.layers,
        "context": loaded.capacity.context,
        "max_sequence_tokens": loaded.capacity.sequence_tokens,
        "trained_context": model.trained_context,
        "vocabulary": model.vocabulary,
        "parameters": sum(weight.size for weight in weights),
        "weight_bytes": sum(weight.nbytes for weight in weights),
        "kernels": ", ".join(dict.fromkeys(shard.kernels for shard in loaded.shards)),
        "fallbacks": loaded.fallbacks,
    }


def status(loaded: Runtime, layout: Layout) -> Json:
    report = brief_status(loaded, layout)
    if report["experts"]:
        report["experts"]["heat"] = heat(loaded.supply)
    return report


def heat(supply: Supply) -> list[list[float]]:
    return [row.tolist() for row in supply.heat_rows().values()]


def brief_status(loaded: Runtime, layout: Layout) -> Json:
    layouts, scheduler = loaded.layouts, loaded.pipeline.scheduler
    experts = _experts(loaded.model, loaded.arrangement)
    rows = zip(loaded.shards, layout.ranges, loaded.observer.readings(), strict=True)
    return {
        "version": layouts.version,
        "layers": loaded.model.graph.layers,
        "balancer": {"enabled": layouts.balancing, "objective": layouts.balancer.objective},
        "sequences": {"running": len(scheduler.running), "waiting": len(scheduler.waiting)},
        "requests": _requests(scheduler),
        "moves": asdict(layouts.moves),
        "snapshots": tiers(loaded),
        "draft": _draft(loaded.draft, loaded.pipeline.speculation),
        "experts": experts and experts | _expert_use(loaded),
        "shards": [
            {
                "device": str(shard.device),
                "node": shard.device.node,
                "problem": shard.problem,
                "link_ms": 1000 * shard.link.seconds if shard.link and not shard.problem else None,
                **_holding(layouts.budgets.footprint, layers, loaded.capacity),
                "budget_bytes": layouts.budgets.of_shard(index),
                **asdict(reading),
                "busy": shard.meter.busy(),
                "layer_ms": shard.meter.layer_ms() if layers and not shard.problem else None,
            }
            for index, (shard, layers, reading) in enumerate(rows)
        ],
    }


def moved(move: Moved) -> Json:
    return {
        "moved_layers": move.layers,
        "moved_bytes": move.nbytes,
        "pause_ms": 1000 * move.pause_seconds,
        "total_ms": 1000 * move.seconds,
    }


def balancer(loaded: Runtime) -> Json:
    layouts, clock_offset = loaded.layouts, time.time() - time.monotonic()
    return {
        "enabled": layouts.balancing,
        "objective": layouts.balancer.objective,
        "decisions": [
            {
                "time": round(decision.time + clock_offset, 2),
                "from": list(decision.start.boundaries),
                "to": list(decision.target.boundaries),
                "reason": decision.reason,
                "predicted_gain": decision.predicted_gain,
                "predicted_tokens_per_second": decision.predicted_tokens_per_second,
                "achieved_gain": decision.achieved_gain,
                "outcome": decision.outcome,
            }
            for decision in list(layouts.balancer.decisions)
        ],
    }


def snapshot(kept: Snapshot, tier: str) -> Json:
    return {
        "name": kept.name,
        "tokens": kept.token_count,
        "bytes": kept.nbytes,
        "created": round(kept.created, 2),
        "tier": tier,
        "pinned": kept.name is not None,
    }


def tiers(loaded: Runtime) -> Json:
    """On the devices, running sequences count too, and shared pages count once."""
    transfers, scheduler = loaded.transfers, loaded.pipeline.scheduler
    pools = [(transfers.page_bytes(pool), pages) for pool, pages in scheduler.ledger.items()]
    report = {
        "device": {
            "snapshots": len(scheduler.cache.prefixes),
            "bytes": sum(size * (pages.count - pages.free) for size, pages in pools),
            "budget_bytes": sum(size * pages.count for size, pages in pools),
        }
    }
    for tier, store in ("memory", transfers.shelves.memory), ("disk", transfers.shelves.disk):
        kept = transfers.shelves.kept_in(store)
        report[tier] = {
            "snapshots": len(kept),
            "bytes": sum(each.nbytes for each in kept),
            "budget_bytes": store.budget if store else 0,
        }
    return report


def snapshots(loaded: Runtime) -> Json:
    """The pinned ones first, then the newest, up to a limit."""
    transfers, shelves = loaded.transfers, loaded.transfers.shelves
    on_device = list(loaded.pipeline.scheduler.cache.prefixes)[-_LISTED_SNAPSHOTS:]
    listed = [
        *(snapshot(transfers.describe(prefix), "device") for prefix in on_device),
        *(snapshot(each, "memory") for each in shelves.kept_in(shelves.memory)),
        *(snapshot(each, "disk") for each in shelves.kept_in(shelves.disk)),
    ]
    listed.sort(key=lambda entry: (entry["pinned"], entry["created"]), reverse=True)
    pins = sum(entry["pinned"] for entry in listed)
    return {"snapshots": listed[: pins + _LISTED_SNAPSHOTS], "tiers": tiers(loaded)}


async def plan(plan: Plan) -> Json:
    costs, budgets, layout = await plan.observer.costs(), plan.first.budgets, plan.layout
    return {
        "model": plan.model.file.path.name,
        "architecture": plan.model.file.architecture,
        "layers": plan.model.graph.layers,
        "context": plan.capacity.context,
        "trained_context": plan.model.trained_context,
        "largest_context": plan.first.largest_context(_PLANNED_CONTEXTS),
        "draft": _draft(plan.draft),
        "experts": _experts(plan.model, plan.arrangement),
        "snapshots": plan.tier_budgets._asdict(),
        "boundaries": list(layout.boundaries),
        "predicted_tokens_per_second": 1 / costs.cycle(layout, ONE_STREAM),
        "predicted_throughput": MANY_STREAMS.tokens / costs.cycle(layout, MANY_STREAMS),
        "shards": [
            {
                "device": str(budgets.devices[index]),
                **_holding(budgets.footprint, layers, plan.capacity),
                "budget_bytes": budgets.of_shard(index),
                "token_ms": 1000 * costs.stage_seconds(index, layers, ONE_STREAM),
            }
            for index, layers in enumerate(layout.ranges)
        ],
    }


def _draft(draft: Draft | None, speculation: Speculation | None = None) -> Json | None:
    if not draft:
        return None
    device = str(draft.device) if draft.device else None
    report = {"kind": draft.kind, "name": draft.name, "device": device, "bytes": draft.nbytes}
    if not speculation:
        return report
    return report | {"guessed": speculation.guessed, "accepted": speculation.accepted}


def _requests(scheduler: Scheduler) -> list[Json]:
    """Those that run, then the head of the queue."""
    listed, now = [], time.monotonic()
    for sequence in islice(chain(scheduler.running.values(), scheduler.waiting), _LISTED_REQUESTS):
        prompt = len(sequence.request.prompt)
        if sequence in scheduler.admission.restoring:
            state = "restoring"
        elif sequence.id not in scheduler.running:
            state = "waiting"
        else:
            state = "decode" if sequence.is_decoding else "prefill"
        listed.append(
            {
                "id": sequence.id,
                "state": state,
                "prompt_tokens": prompt,
                "cached_tokens": sequence.cached,
                "computed_tokens": max(0, min(sequence.planned, prompt) - sequence.cached),
                "generated_tokens": sequence.generated,
                "seconds": round(now - sequence.arrived, 1),
            }
        )
    return listed


def _experts(model: Model, arrangement: Arrangement) -> Json | None:
    if not (stacks := model.graph.stacks):
        return None
    return {
        "store": public_name(arrangement.store),
        "layers": list(stacks),
        "stored_layers": list(arrangement.slots),
        "total_bytes": sum(stack.nbytes for stack in stacks.values()),
        "cache_bytes": arrangement.first.budgets.footprint.expert_bytes(arrangement.slots),
        "host_bytes": arrangement.host_bytes,
    }


def _expert_use(loaded: Runtime) -> Json:
    hits, misses = int(loaded.supply.usage.hits.sum()), int(loaded.supply.usage.misses.sum())
    return {
        "hits": hits,
        "misses": misses,
        "hit_rate": hits / (hits + misses) if hits + misses else None,
        **loaded.machines.store_statistics()._asdict(),
    }


def _holding(footprint: Footprint, layers: range, capacity: Capacity) -> Json:
    weights, state = footprint.weight_bytes(layers), footprint.state_bytes(layers, capacity)
    return {
        "start": layers.start,
        "end": layers.stop,
        "weight_bytes": weights,
        "expert_bytes": footprint.expert_bytes(layers),
        "state_bytes": state,
        "scratch_bytes": footprint.total_bytes(layers, capacity) - weights - state,
    }
