"""The balancer: deciding when a better layout is worth a move. It only decides, and has no
clock."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ...core.batch import BatchLoad
from ...core.layout import Layout
from ...core.request import Json
from .cost_model import CostModel, Table
from .profiler import ShardSample, SlowdownEstimator
from .solver import MANY_STREAMS, ONE_STREAM, MemoryLimits, place

_DEAD_BAND = 0.02  # a loss this small is never worth a move
_TOLERATED_LOSS = 1.2  # seconds of lost work before a move, beyond what the move costs
_REVERSAL_SECONDS = 60  # a move that is reversed this soon triples the tolerated loss
_FLAPPING_SECONDS = 600  # for which that lasts
_DISCOUNT_SECONDS = 600  # for which a move that was undone discounts similar ones
_DRIFT = 0.03  # of the estimates, before the best layout is worked out again
_LOPSIDED = 0.15  # how uneven a layout may stay while that costs the traffic nothing
_EVALUATION_SAMPLES = 8
_HARM = 0.95  # a move that achieves less than this is taken back
_TRAFFIC_SAMPLES = 9


@dataclass
class Decision:
    """A proposed move, with its reason, its predicted gain and its outcome."""

    time: float
    start: Layout
    target: Layout
    reason: str
    traffic: BatchLoad
    predicted_gain: float  # speed after over speed before
    predicted_tokens_per_second: float
    is_forced: bool = True  # by a memory limit, or to undo a harmful move
    achieved_gain: float | None = None
    outcome: str = "not measured"  # or "measuring", "kept", "taken back", "failed: ..."


@dataclass
class _MoveEvaluation:
    """The measurements from before a move, to compare with those after it."""

    decision: Decision
    cycle_before: float
    contention: list[float]
    samples: int = 0


class Balancer:
    """Decides when to move layers, and judges each move afterwards.

    It adds up the time that the current layout loses against the best one, and moves once that
    exceeds the cost of moving. A large loss is thus mended in seconds and a small one in minutes,
    and a disturbance that passes sooner costs no move.
    """

    def __init__(self, names: Sequence[str], objective: str) -> None:
        self.objective = objective
        self.estimates = SlowdownEstimator(len(names))
        self.decisions: deque[Decision] = deque(maxlen=32)
        self.move_bytes_per_second = 1e9
        self._names = names
        self._loads: deque[BatchLoad] = deque(maxlen=_TRAFFIC_SAMPLES)
        self._lost_seconds = 0.0
        self._last_look: float | None = None
        self._evaluation: _MoveEvaluation | None = None
        self._placed: tuple[Table, object, Layout | None] | None = None

    def observe(self, samples: Sequence[ShardSample], in_flight: BatchLoad | None) -> None:
        usual = self.recent_traffic()
        is_steady = not in_flight or 0.5 < in_flight.tokens / usual.tokens < 2
        self.estimates.observe(samples, is_steady)
        if in_flight:
            self._loads.append(in_flight)
        if self._evaluation and any(sample.predicted for sample in samples):
            self._evaluation.samples += 1

    def recent_traffic(self) -> BatchLoad:
        return sorted(self._loads)[(len(self._loads) - 1) // 2] if self._loads else ONE_STREAM

    def traffic(self) -> BatchLoad:
        """The load to place for: the recent median, unless the objective overrules it."""
        typical = self.recent_traffic()
        if self.objective == "latency":
            return ONE_STREAM._replace(context=typical.context)
        if self.objective == "throughput" and typical.tokens < len(self._names):
            return MANY_STREAMS._replace(context=typical.context)
        return typical

    def adjusted(self, probed: CostModel) -> CostModel:
        return replace(probed, slowness=self.estimates.slowness())

    def decide(
        self, now: float, layout: Layout, probed: CostModel, memory: MemoryLimits
    ) -> Decision | None:
        """Return the move to make now, if there is one."""
        elapsed, self._last_look = min(1.0, now - (self._last_look or now)), now
        costs, traffic = self.adjusted(probed), self.traffic()
        if not (best := self._best(costs, memory, traffic)):
            return None
        if over := memory.exceeded(layout):
            return self.propose(
                now, layout, best, probed, f"Another program needs memory on {over.name}"
            )
        if self._evaluation and self._judge(self._evaluation, probed):
            failed = self._evaluation.decision
            if not memory.exceeded(failed.start):
                return self.propose(now, layout, failed.start, probed, "The last move did not help")

        loss = 1 - (1 - _loss(costs, traffic, layout, best)) / self._discount(now, layout, best)
        loss = max(0.0, loss)
        self._lost_seconds = max(0.0, self._lost_seconds + (loss - _DEAD_BAND) * elapsed)
        recent = (old for old in self.decisions if old.time > now - _FLAPPING_SECONDS)
        pairs = pairwise(old for old in recent if not old.is_forced)
        reversals = sum(b.time - a.time < _REVERSAL_SECONDS and _undoes(b, a) for a, b in pairs)
        moving = layout.moved_layers(best) / layout.boundaries[-1] * memory.sizes[0, -1]
        price = _TOLERATED_LOSS * 3**reversals + moving / self.move_bytes_per_second
        if loss <= _DEAD_BAND or self._lost_seconds < price:
            return None
        decision = self.propose(now, layout, best, probed, self._reason(layout, best, traffic))
        decision.is_forced = False
        if before := self._measured_cycle(layout, probed, traffic):
            self._evaluation = _MoveEvaluation(
                decision, before, [s.contention for s in self.estimates.shards]
            )
            decision.outcome = "measuring"
        return decision

    def propose(
        self, now: float, start: Layout, target: Layout, probed: CostModel, reason: str
    ) -> Decision:
        """Record a move, with its predicted gain."""
        self.end_evaluation()
        costs, traffic = self.adjusted(probed), self.traffic()
        before, after = costs.cycle(start, traffic), costs.cycle(target, traffic)
        decision = Decision(
            now, start, target, f"{reason}.", traffic, before / after, traffic.tokens / after
        )
        self.decisions.append(decision)
        return decision

    def moved(self) -> None:
        """Start afresh after any move or failed move, whoever asked for it."""
        self._lost_seconds = 0.0
        self.estimates.forget_ratios()

    def withdraw(self, decision: Decision) -> None:
        """Forget a decision that was not carried out."""
        self.decisions.remove(decision)
        self.end_evaluation()

    def status(self) -> Json:
        clock_offset = time.time() - time.monotonic()
        return {
            "objective": self.objective,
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
                for decision in list(self.decisions)
            ],
        }

    def end_evaluation(self) -> None:
        if self._evaluation and self._evaluation.decision.outcome == "measuring":
            self._evaluation.decision.outcome = "not measured"
        self._evaluation = None

    def _best(self, costs: CostModel, memory: MemoryLimits, traffic: BatchLoad) -> Layout | None:
        """The best layout. It is solved again only once the estimates or the limits have
        changed."""
        slowness = np.log(costs.slowness)
        sizes = np.log([traffic.tokens, 1 + traffic.outputs, 256 + traffic.context])
        links = np.log([costs.link_seconds(shard, traffic).max() for shard in costs.links])
        miss_rates = costs.misses.used(1)[1].mean(axis=1) if costs.misses else []
        basis = np.concatenate([slowness - slowness.mean(), sizes / 4, links / 4, miss_rates])
        last, exact = self._placed, (memory.limits, costs.speeds)
        if not last or last[1] != exact or np.abs(basis - last[0]).max() > _DRIFT:
            last = self._placed = basis, exact, place(costs, memory, traffic)
        return last[2]

    def _discount(self, now: float, layout: Layout, best: Layout) -> float:
        """The share of its predicted gain that a similar move achieved, if one was lately
        undone."""
        for old in reversed(self.decisions):
            if (
                old.outcome == "taken back"
                and old.achieved_gain
                and now < old.time + _DISCOUNT_SECONDS
            ):
                ends = (np.array(x.boundaries) for x in (old.start, old.target, layout, best))
                before, after, present, proposed = ends
                if (after - before) @ (proposed - present) > 0:
                    return old.achieved_gain / old.predicted_gain
        return 1.0

    def _judge(self, evaluation: _MoveEvaluation, probed: CostModel) -> bool:
        """Record what a move achieved, once enough samples are in. Returns whether to undo it."""
        decision = evaluation.decision
        if decision.outcome != "measuring" or evaluation.samples < _EVALUATION_SAMPLES:
            return False
        after = self._measured_cycle(decision.target, probed, decision.traffic)
        pairs = zip(self.estimates.shards, evaluation.contention, strict=True)
        changes = [shard.contention / before for shard, before in pairs if shard.ratio]
        changes.append((self.traffic().tokens / decision.traffic.tokens) ** 0.5)
        if not after or not all(0.7 < change < 1.4 for change in changes):
            decision.outcome = "not measured"  # before and after cannot be compared
            return False
        decision.achieved_gain = evaluation.cycle_before / after
        decision.outcome = "taken back" if decision.achieved_gain < _HARM else "kept"
        return decision.outcome == "taken back"

    def _measured_cycle(
        self, layout: Layout, probed: CostModel, traffic: BatchLoad
    ) -> float | None:
        measured = self.estimates.measured()
        if not all(ratio for ratio, layers in zip(measured, layout.ranges, strict=True) if layers):
            return None
        return replace(probed, slowness=[ratio or 1 for ratio in measured]).cycle(layout, traffic)

    def _reason(self, layout: Layout, best: Layout, traffic: BatchLoad) -> str:
        changes = [len(new) - len(old) for old, new in zip(layout.ranges, best.ranges, strict=True)]
        for name, shard, change in zip(self._names, self.estimates.shards, changes, strict=True):
            if change < 0 and (cause := shard.cause()):
                return f"{name} {cause}"
        gainer = self._names[changes.index(max(changes))]
        return (
            f"{gainer} can take more for {'one stream' if traffic.tokens < 2 else 'this traffic'}"
        )


def _undoes(later: Decision, earlier: Decision) -> bool:
    """Whether the later move takes the boundaries mostly the opposite way."""
    a, b = (np.subtract(x.target.boundaries, x.start.boundaries) for x in (later, earlier))
    return bool(a @ b < -0.5 * np.linalg.norm(a) * np.linalg.norm(b))


def _loss(costs: CostModel, traffic: BatchLoad, layout: Layout, best: Layout) -> float:
    """The share of time that `layout` wastes against `best`."""
    now, then = (costs.cycle(each, traffic, hops=False) for each in (layout, best))
    loss = 1 - costs.cycle(best, traffic) / costs.cycle(layout, traffic)
    if then >= 1.02 * now:
        return loss
    # A few streams may do as well either way. Count half of what more of them would lose.
    slowest = [max(costs.stages(each, traffic, hops=False)) for each in (layout, best)]
    uneven = 1 - slowest[1] / slowest[0]
    return max(1 - then / now if traffic.tokens < 2 else loss, uneven / 2 * (uneven > _LOPSIDED))
