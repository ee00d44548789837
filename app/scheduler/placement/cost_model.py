"""The cost model: a batch's predicted time, from each layer's work and each device's speed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...core.batch import BatchLoad
from ...core.devices import DeviceSpeed, LinkCost
from ...core.layout import LayerWork, Layout
from .miss_costs import MissCosts

Table = NDArray[np.float64]

_DRAFTED_STEPS = 1, 2, 4, 8, 16, 32, 64  # tokens


@dataclass(frozen=True)
class CostModel:
    """A roofline model of every layer on every shard.

    *Traffic* is the load of all batches in flight together.
    """

    work: Sequence[LayerWork]  # of each layer
    speeds: Sequence[DeviceSpeed]  # of each shard
    slowness: Sequence[float]  # of each shard, as a factor on its probed time
    links: Mapping[int, LinkCost] = field(default_factory=dict)  # of the shards on other machines
    hidden_bytes: Sequence[int] = ()
    misses: MissCosts | None = None  # if experts come from a store

    @cached_property
    def _columns(self) -> LayerWork:
        return LayerWork(*np.array(self.work, np.float64).T)

    def layer_seconds(self, shard: int, load: BatchLoad) -> Table:
        """Each layer's seconds on a shard, for a batch of this size that misses no expert."""
        w, speed = self._columns, self.speeds[shard]
        seen = np.minimum(load.context, w.window)
        experts = 1 - (1 - w.expert_share) ** load.tokens
        read = (
            w.step_bytes
            + w.output_bytes * min(1, load.outputs)
            + w.expert_bytes * experts
            + load.sequences * (w.slot_bytes + seen * w.kv_bytes)
        )
        products = load.tokens * (w.token_products + seen * w.kv_products)
        products += load.outputs * w.output_products
        both = speed.seconds(read, products)
        return np.asarray(self.slowness[shard] * (both + w.ops * speed.op_seconds))

    def link_seconds(self, shard: int, load: BatchLoad) -> Table:
        """[start, end]: the seconds to send a remote shard its hidden states, and to fetch its
        own."""
        edges = len(self.work) + 1
        if not (link := self.links.get(shard)):
            return np.zeros((edges, edges))
        crossing = np.add.outer(self.hidden_bytes, self.hidden_bytes) * load.tokens
        return np.triu(link.seconds + crossing * link.byte_seconds, 1)

    def table(self, load: BatchLoad) -> Table:
        """[shard, start, end]: a batch's seconds there, with the link but without the host's
        hop."""
        shards = range(len(self.speeds))
        return np.stack([self._all_stages(i, load) + self.link_seconds(i, load) for i in shards])

    def stage_seconds(self, shard: int, layers: range, load: BatchLoad) -> float:
        if self.misses:
            return self.misses.of_stage(shard, layers, self._with_misses(shard, load)[0])
        return float(self.layer_seconds(shard, load)[layers.start : layers.stop].sum())

    def stages(self, layout: Layout, traffic: BatchLoad, hops: bool = True) -> list[float]:
        """The seconds of each shard with layers, for one of the batches that share the traffic."""
        load = traffic.shared(steps_in_flight(layout.depth, traffic))
        return [
            self.stage_seconds(shard, layers, load)
            + float(self.link_seconds(shard, load)[layers.start, layers.stop])
            + hops * self.speeds[shard].hop_seconds
            for shard, layers in enumerate(layout.ranges)
            if layers
        ]

    def cycle(self, layout: Layout, traffic: BatchLoad, hops: bool = True) -> float:
        """The seconds in which all the traffic advances by one step.

        For one stream that is the sum of the stages, and for many the slowest stage decides. But
        each batch in flight reads the weights again, so one more shard is not always faster.
        The CPU computes the misses of all shards, so their sum is a bound too.
        """
        stages = self.stages(layout, traffic, hops)
        batches, on_cpu = steps_in_flight(layout.depth, traffic), 0.0
        if self.misses:
            for shard, layers in enumerate(layout.ranges):
                _, seconds = self._with_misses(shard, traffic.shared(batches))
                on_cpu += self.misses.of_stage(shard, layers, seconds)
        return float(max(sum(stages), batches * max(*stages, on_cpu)))

    def growth(self, layout: Layout, context: float) -> dict[int, float]:
        """For some counts of one sequence's tokens: their step's time, as a multiple of one
        token's. It includes the further experts that they read, and those that a cache misses."""
        shards, seconds = [pair for pair in enumerate(layout.ranges) if pair[1]], {}
        for tokens in _DRAFTED_STEPS:
            load = BatchLoad(tokens, 1, tokens, context)
            seconds[tokens] = sum(self.stage_seconds(i, layers, load) for i, layers in shards)
        return {tokens: own / seconds[1] for tokens, own in seconds.items()}

    def _all_stages(self, shard: int, load: BatchLoad) -> Table:
        if self.misses:
            return self.misses.of_all_stages(shard, self._with_misses(shard, load)[0])
        before = np.pad(self.layer_seconds(shard, load).cumsum(), (1, 0))
        return np.asarray(before[None, :] - before[:, None])

    def _with_misses(self, shard: int, load: BatchLoad) -> tuple[Table, Table]:
        assert self.misses
        resident, speed = self.layer_seconds(shard, load), self.speeds[shard]
        # A node cannot reach this machine's CPU and memory, so it reads its misses.
        misses = replace(self.misses, cpu=None) if shard in self.links else self.misses
        return misses.layer_seconds(resident, self._columns, speed, self.slowness[shard], load)


def steps_in_flight(depth: int, traffic: BatchLoad) -> float:
    return max(1, min(depth, traffic.tokens))
