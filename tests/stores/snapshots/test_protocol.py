"""What both stores promise."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from layershift.stores.snapshots.memory import MemorySnapshotStore
from tests.stores.snapshots.support import contents, intact, made_up, put, refused, seeds, store_in


@pytest.fixture(params=["memory", "disk"])
def store(request, tmp_path):
    return (
        MemorySnapshotStore(1 << 30)
        if request.param == "memory"
        else store_in(tmp_path / "snapshots")
    )


def test_it_lists_the_objects_written_with_the_least_recently_used_first(store):
    first, second, third = (put(store, seed) for seed in (3, 1, 2))
    assert store.snapshots() == [first, second, third]
    store.read(first, "layer.0.0", 5, 6)
    assert store.snapshots() == [second, third, first]
    assert intact(store) == [1, 2, 3]


def test_a_removed_one_is_gone_and_can_be_written_again(store):
    store.remove(made_up(9, "never written")[0])
    snapshot, _ = put(store, 1), put(store, 2)
    store.remove(snapshot)
    store.remove(snapshot)
    with refused(snapshot.key):
        store.read(snapshot, "layer.0.0", 0, 1)
    assert seeds(store) == [2]
    put(store, 1), put(store, 1)
    assert intact(store) == [2, 1]


@pytest.mark.parametrize(
    "asked", [("draft", 0, 0), ("layer.0.0", -1, 5), ("layer.0.0", 6, 5), ("layer.0.0", 0, 10_001)]
)
def test_bytes_that_it_never_had_are_refused(store, asked):
    with refused("has no bytes"):
        store.read(put(store, 1), *asked)
    assert intact(store) == [1]


def test_sections_must_be_as_declared(store):
    snapshot, sections = made_up(1)
    for wrong in ({}, sections | {"layer.0.0": memoryview(b"short")}):
        with refused("other sections"):
            store.write(snapshot, wrong)
    assert seeds(store) == []


def test_views_of_any_shape_and_type_are_bytes(store):
    arrays = {"rows": np.arange(24, dtype=np.float32).reshape(2, 3, 4), "none": np.zeros((0, 4))}
    snapshot = replace(made_up(1)[0], sections={"none": 0, "rows": 96})
    store.write(snapshot, {name: array.data for name, array in arrays.items()})
    assert contents(store, snapshot) == {name: array.tobytes() for name, array in arrays.items()}


def test_threads_may_share_it(store):
    def work(seed):
        snapshot = put(store, seed)
        assert snapshot in store.snapshots()
        assert contents(store, snapshot) == made_up(seed)[1]
        if seed % 2:
            store.remove(snapshot)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(40)))
    assert sorted(intact(store)) == list(range(0, 40, 2))


def test_memory_neither_copies_nor_drops():
    store, (snapshot, sections) = MemorySnapshotStore(budget=1), made_up(1)
    store.write(snapshot, sections)
    put(store, 2)
    assert store.read(snapshot, "layer.0.0", 3, 9).obj is sections["layer.0.0"].obj
    assert intact(store) == [2, 1]
