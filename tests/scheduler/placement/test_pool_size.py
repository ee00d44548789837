"""The pool's size, on made-up models with 1 KiB of KV a token in each layer."""

import random

import pytest

from layershift.core.config import Settings
from layershift.core.devices import Device
from layershift.core.errors import ConflictError
from layershift.core.layout import Layout
from layershift.scheduler.kv.demand import Demand
from layershift.scheduler.placement.budget import Budgets
from layershift.scheduler.placement.expert_offload import plan_expert_offload
from layershift.scheduler.placement.initial import InitialPlacement
from layershift.scheduler.placement.pool_size import Claim
from layershift.scheduler.placement.transition import plan_transition
from tests.scheduler.placement.machines import MIB, make_footprint
from tests.scheduler.placement.test_offload import EXPERT, GIB, Machine

TRAINED = 262_144


def planned(free, sizes=(100,) * 16, **flags):
    """The budgets and the sizer. `free` has each device's MiB."""
    devices, settings = [Device.parse(name) for name in free], Settings(**flags)
    available = {device.memory: free[str(device)] * MIB for device in devices}
    budgets = Budgets.from_settings(make_footprint(sizes), devices, available, settings)
    offload = plan_expert_offload(InitialPlacement(budgets, settings, TRAINED))
    return budgets, offload.pool_sizer(offload.capacity())


def at_rest(budgets, sizer, boundaries, may_move=False):
    """The context and the longest sequence, in units of 1,024 tokens."""
    room = sizer.room(budgets, Layout(boundaries), may_move=may_move)
    return round(sizer.context(room, Claim()) / 1024), round(room.longest / 1024)


@pytest.mark.parametrize(
    ("free", "flags", "expected"),
    [
        ({"cuda:0": 24_000}, {}, (256, 256)),
        ({"cuda:0": 3200}, {}, (100, 100)),
        ({"cuda:0": 1760}, {}, (10, 10)),
        ({"cpu": 64_000}, {}, (256, 256)),
        ({"cpu": 1600 + 512 + 2048}, {}, (32 + 32, 32 + 96)),  # a quarter, and three quarters
        ({"cpu": 64_000}, {"memory": "3200M"}, (100, 100)),
    ],
)
def test_the_pool_takes_the_trained_length_as_far_as_memory_allows(free, flags, expected):
    assert at_rest(*planned(free, **flags), (16,)) == expected


def test_layers_may_move_between_gpus_for_a_long_sequence_but_not_to_the_cpu():
    budgets, sizer = planned({"cuda:0": 2240, "cuda:1": 2240, "cpu": 64_000})
    assert at_rest(budgets, sizer, (16, 16, 16)) == (40, 40)
    assert at_rest(budgets, sizer, (16, 16, 16), may_move=True) == (40, 180)
    assert at_rest(budgets, sizer, (7, 14, 16), may_move=True) == (220, 256)
    claim = Claim(None, demand := Demand(50_000, 51_000, 51_000), sizer.wish(demand))
    assert sizer.roomier(budgets, Layout((16, 16, 16)), claim) == Layout((13, 16, 16))


def test_a_smaller_budget_takes_the_pool_then_layers_and_then_the_rest_of_the_pool():
    budgets, sizer = planned({"cuda:0": 2000, "cuda:1": 2000})
    halves = Layout((8, 16))

    def under(first, second, claim=Claim()):  # noqa: B008
        capped = budgets.with_cap(0, first * MIB).with_cap(1, second * MIB)
        if layout := sizer.nearest(capped, halves, claim, sizer.least(claim)):
            context = sizer.context(sizer.room(capped, layout), claim)
            return layout.boundaries[0], round(context / 1024)
        return None

    assert under(2000, 840) == (8, 5)
    assert under(2000, 840, Claim(demand=Demand(6000, 7000, 7000))) == (9, 20)
    assert under(2000, 820) == (9, 17)
    assert under(816, 816) == (8, 2)
    assert under(816, 816, Claim(demand=Demand(3000, 4000, 4000))) is None
    assert under(802, 802) is None


def test_the_expert_cache_comes_before_a_pool_that_no_sequence_needs():
    machine, layout = Machine(4), Layout((24,))
    sizer, caches = machine.plan.pool_sizer(machine.capacity), machine.plan.caches
    room = sizer.room(machine.budgets, layout)
    assert (sizer.context(room, Claim(), present=50_000), room.longest) == (8192, 65_536)
    assert sizer.context(room, Claim(wish=40_000)) == 40_000

    for small, kept in (
        (Machine(2.5), 2 * 64 * EXPERT),
        (Machine(3, expert_cache="1536M"), 1.5 * GIB),
    ):
        sizer, caches = small.plan.pool_sizer(small.capacity), small.plan.caches
        longest = sizer.room(small.budgets, layout).longest
        (slots,) = caches.slots(small.budgets, sizer.sized(longest), layout)
        assert longest > 20_000 and caches.nbytes(slots) == kept


@pytest.mark.parametrize("seed", range(60))
def test_every_stage_of_a_transition_fits_and_the_pool_lends_no_more_than_it_must(seed):
    choose = random.Random(seed)
    sizes = [choose.randint(5, 20) for _ in range(choose.randint(2, 6))]
    names = choose.choice([("cuda:0", "cuda:1", "cuda:2"), ("cpu:0", "cpu:1", "cuda:0")])
    free = {name: int(sum(sizes) * choose.uniform(1.05, 2)) + 4 for name in names}
    budgets, sizer = planned(free, sizes)
    start, target = (
        Layout((*sorted(choose.choices(range(len(sizes) + 1), k=2)), len(sizes))) for _ in range(2)
    )
    present = sizer.largest(budgets, start, TRAINED)
    claim = Claim(demand=Demand(*[choose.randint(0, present)] * 3))
    try:
        way = plan_transition(sizer, budgets, claim, start, present, target)
    except ConflictError:  # then the least context does not fit even for the one move
        assert not budgets.fits_move(sizer.sized(sizer.least(claim)), start, target)
        return
    assert claim.demand.least <= way.during <= min(present, way.after)
    assert budgets.fits(sizer.sized(way.after), target) and [start, *way.layouts][-1] == target
    for before, after in zip([start, *way.layouts], way.layouts, strict=False):
        assert budgets.fits_move(sizer.sized(way.during), before, after)
    if way.during < min(present, way.after):
        assert not budgets.fits_move(sizer.sized(way.during + 1), start, target)
