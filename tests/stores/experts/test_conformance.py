"""The built-in stores pass the suite, and stores that break a rule fail it."""

import threading
from concurrent.futures import Future

import pytest

from layershift.core.errors import ModelError
from layershift.expert_stores import StoreStatistics, check_store
from layershift.stores.experts import conformance
from tests.cli.harness import failure, run
from tests.stores.experts.support import GRANITE, faults_in
from tests.support import DATA


@pytest.mark.parametrize("name", ["granitemoe", "gemma4-moe", "gpt-oss", "deepseek4"])
@pytest.mark.parametrize("store", ["disk", "host"])
def test_a_built_in_store_conforms(store, name):
    assert faults_in(check_store(store, DATA / f"{name}.gguf")) == {}


def test_resident_and_urls_conform(files):
    for store in "resident", files.url(), f"file://{GRANITE}":
        assert faults_in(check_store(store, GRANITE)) == {}


def test_a_dense_model_is_refused():
    with pytest.raises(ModelError, match="has no experts"):
        check_store("disk", DATA / "llama.gguf")


def test_the_command_prints_each_rule_or_one_failure():
    result = run("check-store", "disk", GRANITE, "--expert-option", "threads=2")
    assert result.returncode == 0, result.stderr
    assert [line[:2] for line in result.stdout.splitlines()] == ["ok"] * len(conformance.CHECKS)
    assert "'thread'" in failure(run("check-store", "disk", GRANITE, "--expert-option=thread=2"), 1)


class Conforming:
    """The protocol with no help from ReadingStore: it reads each expert once, and keeps it."""

    def __init__(self, model):
        self.model, self.reads, self.counts, self.lock = model, {}, [], threading.Lock()

    def lease(self, keys):
        with self.lock:
            return [self.reads.get(key) or self.start(key) for key in keys]

    def start(self, key):
        read = self.reads[key] = Future()
        try:
            read.set_result(self.read(key))
            self.counts.append(len(read.result()))
        except Exception as error:
            read.set_exception(error)
        return read

    def read(self, key):
        return self.model.read(key)

    def release(self, keys):
        pass

    def prefetch(self, keys):
        pass

    def statistics(self):
        return StoreStatistics(len(self.counts), sum(self.counts))

    def close(self):
        pass


class Short(Conforming):
    def read(self, key):
        return super().read(key)[:-1]


class Sorting(Conforming):
    def lease(self, keys):
        return super().lease(sorted(keys))


class WithoutFutures(Conforming):
    def lease(self, keys):
        return [read.result() for read in super().lease(keys)]


class Evicting(Conforming):
    """Wipes the oldest of eight, held or not."""

    def start(self, key):
        if len(self.reads) == 8:
            self.reads.pop(next(iter(self.reads))).result()[:64] = bytes(64)
        return super().start(key)


class WithoutRefcounts(Conforming):
    def release(self, keys):
        for key in self.reads.keys() & keys:
            self.reads.pop(key).result()[:64] = bytes(64)


class Rereading(Conforming):
    def lease(self, keys):
        return [self.start(key) for key in keys]


class Uncounted(Conforming):
    def statistics(self):
        return StoreStatistics(0, 0)


class Misprefetching(Conforming):
    def prefetch(self, keys):
        self.reads.update(zip(keys, self.lease(keys[::-1]), strict=True))


class Raising(Conforming):
    def lease(self, keys):
        for key in keys:
            self.model.nbytes(key)
        return super().lease(keys)


class Inventing(Conforming):
    def read(self, key):
        return super().read(key._replace(layer=min(key.layer, max(self.model.tensors))))


class OneThread(Conforming):
    first = None

    def lease(self, keys):
        self.first = self.first or threading.current_thread()
        if self.first is not threading.current_thread():
            raise RuntimeError("made in another thread")
        return super().lease(keys)


class Abandoning(Conforming):
    """Reads only when someone waits."""

    def lease(self, keys):
        lazy = [Future() for _ in keys]
        for outer, read in zip(lazy, super().lease(keys), strict=True):
            outer.result, outer.exception = read.result, read.exception
        return lazy


class ClosingOnce(Conforming):
    def close(self):
        del self.reads


def test_a_store_needs_no_base_class(model):
    assert faults_in(dict(conformance.run_checks(lambda: Conforming(model), model, 600))) == {}


BROKEN = [
    (Short, conformance._bytes, "as the GGUF has them"),
    (Sorting, conformance._bytes, "as the GGUF has them"),
    (WithoutFutures, conformance._bytes, "Future for each key"),
    (Evicting, conformance._holding, "as the GGUF has them"),
    (Rereading, conformance._sharing, "16 reads for 4 keys"),
    (WithoutRefcounts, conformance._early_release, "as the GGUF has them"),
    (Uncounted, conformance._statistics, "reads=0"),
    (Misprefetching, conformance._prefetch, "as the GGUF has them"),
    (Raising, conformance._failure, "it raised"),
    (Inventing, conformance._failure, "which the model lacks"),
    (OneThread, conformance._threads, "another thread"),
    (Abandoning, conformance._closing, "no outcome"),
    (ClosingOnce, conformance._closing, "AttributeError"),
]


@pytest.mark.parametrize(("kind", "check", "said"), BROKEN)
def test_a_broken_store_fails(model, kind, check, said, monkeypatch):
    monkeypatch.setattr(conformance, "_GRACE_SECONDS", 0)
    assert said in dict(conformance.run_checks(lambda: kind(model), model, 600))[check.__doc__]


def test_every_check_has_a_store_that_fails_it():
    assert {check for _, check, _ in BROKEN} == set(conformance.CHECKS)


def test_a_store_that_hangs_ends_the_checks(model):
    store, over = Conforming(model), threading.Event()
    store.read = lambda key: over.wait()
    try:
        ((_, fault),) = conformance.run_checks(lambda: store, model, 0)
    finally:
        over.set()
    assert "did not finish" in fault
