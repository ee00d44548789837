"""The balancer in virtual time, on devices whose true speeds it is never told."""

import numpy as np
import pytest

from layershift.core.batch import BatchLoad
from layershift.core.config import Settings
from layershift.core.devices import Device
from layershift.core.layout import Layout
from layershift.scheduler.placement.balancer import Balancer
from layershift.scheduler.placement.budget import Budgets, make_capacity
from layershift.scheduler.placement.profiler import ShardSample
from layershift.scheduler.placement.solver import least_max, place
from tests.scheduler.placement.machines import make_costs, make_footprint

TICK = 0.5


class World:
    def __init__(self, sizes, speeds, traffic, noise=0.1, misjudged=0.0, seed=0):
        self.random, self.noise, self.traffic = np.random.default_rng(seed), noise, traffic
        footprint, count = make_footprint(sizes), len(speeds)
        devices = [Device.parse(f"cuda:{n}") for n in range(count)]
        budgets = Budgets(footprint, devices, {device.memory: 10**13 for device in devices})
        self.memory = budgets.memory_limits(make_capacity(footprint, Settings(), 16, 16))
        self.probed = make_costs(footprint, speeds)
        # The cost model is off for each device, and again for each layer on it.
        self.error = self.random.uniform(1 - misjudged, 1 + misjudged, (count, len(sizes)))
        self.error *= self.random.uniform(1 - 2 * misjudged, 1 + 2 * misjudged, (count, 1))
        self.external_load, self.throttle = np.zeros(count), np.ones(count)
        self.balancer = Balancer([str(device) for device in devices], "auto")
        self.layout = place(self.probed, self.memory, traffic or BatchLoad())
        self.now, self.moves = 1.0, []

    def true_table(self, depth):
        load = (self.traffic or BatchLoad()).shared(
            min(depth, (self.traffic or BatchLoad()).tokens)
        )
        layers = np.stack([self.probed.layer_seconds(s, load) for s in range(len(self.error))])
        layers *= self.error * (self.throttle * (1 + self.external_load))[:, None]
        before = np.pad(layers.cumsum(axis=1), ((0, 0), (1, 0)))
        return before[:, None] - before[..., None], self.probed.table(load)

    def slowest(self, layout):
        table, _ = self.true_table(len(layout.ranges))
        return max(table[shard, r.start, r.stop] for shard, r in enumerate(layout.ranges))

    def against_the_best(self):
        best = least_max(self.true_table(len(self.error))[0], self.memory)
        return self.slowest(self.layout) / self.slowest(best)

    def run(self, seconds):
        """Returns when each move came, from the start of this stretch."""
        began, before = self.now, len(self.moves)
        while self.now < began + seconds:
            self.now += TICK
            table, predicted = self.true_table(self.layout.depth)
            samples = []
            for shard, layers in enumerate(self.layout.ranges):
                stage = shard, layers.start, layers.stop
                wall = table[stage] * self.random.lognormal(0, self.noise)
                running = ShardSample(
                    wall, wall / (1 + self.external_load[shard]), predicted[stage]
                )
                samples.append(
                    running
                    if layers and self.traffic
                    else ShardSample(external_load=self.external_load[shard])
                )
            self.balancer.observe(samples, self.traffic)
            if decision := self.balancer.decide(self.now, self.layout, self.probed, self.memory):
                self.layout = decision.target
                self.balancer.moved()
                self.moves.append(self.now)
        return [time - began for time in self.moves[before:]]


def two_equal(traffic=BatchLoad(64, 64, 64), **options):  # noqa: B008
    return World([10] * 32, [1, 1], traffic, **options)


@pytest.mark.parametrize("seed", range(3))
def test_eight_unequal_devices_come_within_5_percent_after_each_disturbance(seed):
    random = np.random.default_rng(seed)
    sizes, speeds = random.integers(40, 200, 80).tolist(), random.uniform(0.4, 1.5, 8)
    world = World(sizes, speeds, BatchLoad(512, 512, 512), misjudged=0.05, seed=seed)
    for disturbed, shard, to in (
        (world.external_load, 0, 0),
        (world.external_load, 2, 1),
        (world.throttle, 5, 2.5),
        (world.external_load, 2, 0),
        (world.throttle, 5, 1),
    ):
        disturbed[shard] = to
        world.run(120)
        assert world.against_the_best() <= 1.05
    assert len(world.moves) <= 10


def test_a_rival_is_answered_in_seconds_and_the_layers_return_after_it():
    world = two_equal()
    assert not world.run(30)
    world.external_load[1] = 1
    assert len(world.run(20)) == 1
    assert world.layout.boundaries[0] in (21, 22)
    assert not world.run(300)
    (decision,) = world.balancer.decisions
    assert decision.reason == "cuda:1 is shared with another program."
    assert decision.outcome == "kept"
    assert decision.achieved_gain == pytest.approx(decision.predicted_gain, rel=0.2)
    world.external_load[1] = 0
    assert len(world.run(20)) == 1
    assert world.layout == Layout((16, 32))


@pytest.mark.parametrize("seed", range(5))
def test_noise_moves_nothing(seed):
    assert not two_equal(noise=0.25, seed=seed).run(600)


@pytest.mark.parametrize("period", [1, 5, 15])
def test_a_rival_that_comes_and_goes_does_not_make_it_oscillate(period):
    world = two_equal()
    for turn in range(300 // period):
        world.external_load[1] = turn % 2
        world.run(period)
    assert len(world.moves) <= 5


def test_it_acts_on_others_load_while_idle():
    world = two_equal(traffic=None)
    world.external_load[0] = 1
    world.run(10)
    assert world.layout == Layout((0, 32))
    world.external_load[0] = 0
    world.run(15)
    assert world.layout == Layout((16, 32))


def test_auto_follows_the_traffic():
    world = World([10] * 32, [1, 0.5], BatchLoad())
    assert not world.run(30)
    assert world.layout == Layout((32, 32))
    world.traffic = BatchLoad(64, 64, 64)
    world.run(20)
    assert world.layout.boundaries[0] in (21, 22)
    world.traffic = BatchLoad()
    world.run(30)
    assert world.layout == Layout((32, 32))


def test_a_move_that_does_harm_is_taken_back_and_not_tried_again():
    world = two_equal(noise=0.02)
    world.error[0, 16:] = 8  # nothing shows this until those layers get there
    world.run(10)
    world.external_load[1] = 1
    world.run(12)
    first, second = world.balancer.decisions
    assert (first.outcome, second.reason) == ("taken back", "The last move did not help.")
    assert first.achieved_gain < 1 < first.predicted_gain
    assert world.layout == Layout((16, 32))
    assert not world.run(300)


def test_a_shard_that_runs_alone_and_slows_down_hands_over():
    world = World([10] * 32, [1, 0.7], BatchLoad())
    assert not world.run(60)
    world.throttle[0] = 3
    assert len(world.run(60)) == 1
    assert world.layout == Layout((0, 32))
