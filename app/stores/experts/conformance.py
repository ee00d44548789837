"""The checks that every store must pass. They need a model, and no test framework."""

from __future__ import annotations

import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial

from ...core.concurrency import ThreadPool
from ...core.errors import ModelError
from ...core.protocols import ExpertKey, ExpertStore
from ...model_io.gguf_reader import GGUFFile
from ...models.loader import trace_model
from . import registry
from .base import ExpertModel

_KEYS, _BATCH = 24, 4  # enough for every check, and little memory with any model
_THREADS, _ROUNDS = 4, 8
_GRACE_SECONDS = 1.0
_POOL = ThreadPool("check-store", 1024)  # a store that hangs keeps its threads


class _Broken(Exception):
    pass


class _ConformanceRun:
    def __init__(self, store: ExpertStore, model: ExpertModel) -> None:
        self.store, self.model, keys = store, model, model.keys()
        spread = (index * (len(keys) - 1) // (_KEYS - 1) for index in range(_KEYS))
        self.keys = [keys[at] for at in dict.fromkeys(spread)]
        self.few = self.keys[: min(_BATCH, (len(self.keys) + 1) // 2)]

    @contextmanager
    def leased(self, keys: Sequence[ExpertKey]) -> Iterator[Sequence[Future[memoryview]]]:
        reads = self.store.lease(keys)
        try:
            if len(reads) != len(keys) or not all(isinstance(read, Future) for read in reads):
                raise _Broken("lease must give one concurrent.futures.Future for each key")
            yield reads
        finally:
            self.store.release(keys)

    def verify(self, keys: Sequence[ExpertKey], reads: Sequence[Future[memoryview]]) -> None:
        for key, read in zip(keys, reads, strict=True):
            if memoryview(read.result()).tobytes() != self.model.read(key):
                raise _Broken(f"{key} is not its gate, up and down matrices as the GGUF has them")

    def fetch(self, keys: Sequence[ExpertKey]) -> None:
        for start in range(0, len(keys), _BATCH):
            with self.leased(batch := keys[start : start + _BATCH]) as reads:
                self.verify(batch, reads)


def _bytes(trial: _ConformanceRun) -> None:
    """gives each key's bytes, in the order asked for"""
    with trial.leased([]):
        trial.fetch(trial.keys[::-1])


def _holding(trial: _ConformanceRun) -> None:
    """keeps leased bytes as they are until the last holder releases them"""
    with trial.leased(trial.few) as reads:
        trial.verify(trial.few, reads)
        trial.fetch(trial.keys)
        trial.fetch(trial.keys[len(trial.few) :])
        trial.verify(trial.few, reads)


def _sharing(trial: _ConformanceRun) -> None:
    """reads a key once for leases that overlap"""
    before = trial.store.statistics().reads
    with trial.leased(trial.few) as first, trial.leased(trial.few * 2) as second:
        trial.verify(trial.few * 3, [*first, *second])
        trial.fetch(trial.few)
        if (count := trial.store.statistics().reads - before) > len(trial.few):
            raise _Broken(f"it made {count} reads for {len(trial.few)} keys")


def _early_release(trial: _ConformanceRun) -> None:
    """takes a release before the read has ended, and leases the key again"""
    with trial.leased(trial.few) as reads:
        with trial.leased(trial.few):
            pass
        trial.verify(trial.few, reads)
    for key in trial.keys:
        with trial.leased([key]):
            pass
    trial.fetch(trial.keys)


def _statistics(trial: _ConformanceRun) -> None:
    """counts its reads and their bytes"""
    before = trial.store.statistics()
    trial.fetch(trial.keys)
    after = trial.store.statistics()
    if not all(type(number) is int for number in (after.reads, after.bytes_read)):
        raise _Broken(f"{after} must hold plain integers")
    # A store may have read everything when it opened, or hold experts compressed.
    if after.reads < max(before.reads, len(trial.keys)) or after.bytes_read < max(
        before.bytes_read, after.reads
    ):
        raise _Broken(f"it reports {after} after {len(trial.keys)} experts, and {before} before")


def _prefetch(trial: _ConformanceRun) -> None:
    """gives the same bytes after hints, followed or not"""
    for keys in ([], trial.keys, trial.few):
        trial.store.prefetch(keys)
    trial.fetch(trial.few)


def _failure(trial: _ConformanceRun) -> None:
    """reports a failed read through its future, and works on"""
    absent = ExpertKey(max(trial.model.tensors) + 1, 0)
    with trial.leased([absent, *trial.few]) as (failed, *reads):
        if failed.exception() is None:
            raise _Broken(f"it gave bytes for {absent}, which the model lacks")
        trial.verify(trial.few, reads)
    trial.fetch(trial.few)


def _threads(trial: _ConformanceRun) -> None:
    """serves several threads at once"""

    def work(chance: random.Random) -> None:
        for _ in range(_ROUNDS):
            trial.fetch(chance.sample(trial.keys, len(trial.few)))

    workers = [_POOL.submit(partial(work, random.Random(seed))) for seed in range(_THREADS)]
    wait(workers)
    for worker in workers:
        worker.result()


def _closing(trial: _ConformanceRun) -> None:
    """leaves no future waiting once it is closed, and may be closed again"""
    reads = trial.store.lease(trial.few)
    trial.store.close()
    wait(reads, _GRACE_SECONDS)
    if not all(read.done() for read in reads):
        raise _Broken("a future has no outcome")


CHECKS = (
    _bytes,
    _holding,
    _sharing,
    _early_release,
    _statistics,
    _prefetch,
    _failure,
    _threads,
    _closing,
)


def check_store(
    name: str,
    model: str | os.PathLike[str],
    options: Mapping[str, str] | None = None,
    timeout: float = 120,
) -> dict[str, str | None]:
    """Test a store on a GGUF. Returns each rule of the protocol, with how it was broken or None.

    `timeout` is in seconds, for each rule.
    """
    registry.lookup(name)
    with GGUFFile.open(model) as file:
        experts = _all_experts(file)
        return dict(
            run_checks(lambda: registry.open_store(name, experts, options), experts, timeout)
        )


def _all_experts(file: GGUFFile) -> ExpertModel:
    model = trace_model(file)
    if not model.graph.stacks:
        raise ModelError(f"{file.path} has no experts. Pass a mixture-of-experts model.")
    return ExpertModel(file, model.expert_tensors(model.graph.stacks))


def run_checks(
    open_store: Callable[[], ExpertStore], model: ExpertModel, timeout: float
) -> Iterator[tuple[str, str | None]]:
    """Each rule, and how the store breaks it, if it does. Each gets a newly opened store."""

    def run(check: Callable[[_ConformanceRun], None], store: ExpertStore) -> None:
        try:
            check(_ConformanceRun(store, model))
        finally:
            store.close()

    for check in CHECKS:
        outcome, rule = _POOL.submit(partial(run, check, open_store())), str(check.__doc__)
        if not wait([outcome], timeout).done:
            yield rule, f"it did not finish in {timeout:g} s"
            return  # the others would only hang too
        if (error := outcome.exception()) is None:
            yield rule, None
        else:
            yield rule, str(error) if isinstance(error, _Broken) else f"it raised {error!r}"
