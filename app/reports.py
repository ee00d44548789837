"""What an engine says about itself."""

from __future__ import annotations

from typing import Any

from .core.layout import Layout
from .runtime import Runtime


def properties(loaded: Runtime) -> dict[str, Any]:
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
        "kernels": ", ".join(dict.fromkeys(shard.lane.kernels for shard in loaded.shards)),
        "fallbacks": loaded.fallbacks,
    }


def status(loaded: Runtime, layout: Layout, version: int) -> dict[str, Any]:
    footprint, scheduler = loaded.budgets.footprint, loaded.pipeline.scheduler
    return {
        "version": version,
        "layers": footprint.layers,
        "balancer": {"enabled": False},
        "sequences": {"running": len(scheduler.running), "waiting": len(scheduler.waiting)},
        "shards": [
            {
                "device": str(shard.lane.device),
                "start": layers.start,
                "end": layers.stop,
                "weight_bytes": footprint.weight_bytes(layers),
                "state_bytes": footprint.state_bytes(layers, loaded.capacity),
                "budget_bytes": loaded.budgets.limits[shard.lane.device.memory],
                "utilization": None,
                "busy": shard.lane.meter.busy(),
                "layer_ms": shard.lane.meter.layer_ms() if layers else None,
            }
            for shard, layers in zip(loaded.shards, layout.ranges, strict=True)
        ],
    }
