import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from layershift.core.errors import ExpertStoreError, SettingError
from layershift.expert_stores import ReadingStore, open_store
from tests.stores.experts.support import fetch


class Gated(ReadingStore):
    """One thread, whose reads wait for `opened`."""

    def __init__(self, model):
        super().__init__(model, {"threads": "1"})
        self.begun, self.opened = threading.Event(), threading.Event()
        self.asked, self.recycled, self.failures = [], [], []

    def read(self, key):
        self.asked.append(key)
        self.begun.set()
        self.opened.wait()
        if self.failures:
            raise self.failures.pop()
        return self.model.read(key)

    def _recycle(self, data):
        self.recycled.append(bytes(data))


@pytest.fixture
def store(model):
    with closing(Gated(model)) as store:
        yield store
        store.opened.set()


def test_leases_that_overlap_share_a_read_and_later_ones_do_not(store, model):
    a, b = model.keys()[:2]
    first, second = store.lease([a]), store.lease([b, a])
    assert not any(read.done() for read in first + second)
    store.release([a])
    store.opened.set()
    assert [read.result() for read in second] == [model.read(b), model.read(a)]
    assert (store.asked, store.recycled) == ([a, b], [])
    store.release([a, b])
    fetch(store, a)
    assert store.statistics() == (3, 3 * model.nbytes(a))


def test_a_read_that_nobody_wants_is_dropped_unless_it_has_begun(store, model):
    a, b, c = model.keys()[:3]
    store.lease([a, b])
    store.begun.wait()
    store.release([a, b])
    assert store.recycled == []  # it is still being written to
    store.opened.set()
    (read,) = store.lease([c])
    read.result()
    assert (store.asked, store.recycled) == ([a, c], [model.read(a)])


def test_a_failure_is_not_handed_to_a_later_lease(store, model):
    key = model.keys()[0]
    store.failures.append(OSError("once"))
    store.opened.set()
    (failed,) = store.lease([key])
    assert isinstance(failed.exception(), OSError)
    assert fetch(store, key) == model.read(key)
    store.release([key])
    assert store.statistics().reads == 1


def test_a_closed_store_fails_its_leases(store, model):
    store.close()
    with pytest.raises(ExpertStoreError, match="closed"):
        fetch(store, model.keys()[0])


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"treads": "2"}, "'treads'.*takes: deadline, threads"),
        ({"threads": "0"}, "threads takes a number from 1"),
        ({"threads": "many"}, "'many'"),
        ({"threads": "nan"}, "'nan'"),
    ],
)
def test_a_wrong_option_is_named(model, options, said):
    with pytest.raises(SettingError, match=said):
        open_store("disk", model, options)


@pytest.mark.parametrize("is_cached", [True, False])
def test_threads_never_see_a_buffer_that_was_recycled(model, is_cached, monkeypatch):
    if not is_cached:
        monkeypatch.setattr(model.file.parts[0], "read_cached", lambda *_: False)
    expected = {key: bytes(model.read(key)) for key in model.keys()[:10]}

    def work(seed):
        rng, wrong = random.Random(seed), 0
        for _ in range(100):
            keys = rng.choices(list(expected), k=3)
            reads = store.lease(keys)
            if rng.random() < 0.7:
                wrong += [bytes(read.result()) for read in reads] != [expected[k] for k in keys]
            store.release(keys)
        return wrong

    with closing(open_store("disk", model)) as store, ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(work, range(6))) == 0
