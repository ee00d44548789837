"""The conformance checks that every expert store must pass. They need no test framework."""

from __future__ import annotations

import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from threading import Barrier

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


def check_store(
    name: str,
    model: str | os.PathLike[str],
    options: Mapping[str, str] | None = None,
    timeout: float = 120,
) -> dict[str, str | None]:
    """Test a store on a GGUF, and map each rule of the protocol to its violation or None.

    `timeout` is in seconds, for each rule.
    """
    registry.lookup(name)
    with GGUFFile.open(model) as file:
        experts = _all_experts(file)
        return dict(
            run_checks(lambda: registry.open_store(name, experts, options), experts, timeout)
        )


def run_checks(
    open_store: Callable[[], ExpertStore], model: ExpertModel, timeout: float
) -> Iterator[tuple[str, str | None]]:
    """Yield each rule with its violation or None. Each check gets a newly opened store."""

    def run_one(check: Callable[[_ConformanceRun], None], store: ExpertStore) -> None:
        try:
            check(_ConformanceRun(store, model))
        finally:
            store.close()

    for check in CHECKS:
        outcome, rule = _POOL.submit(partial(run_one, check, open_store())), str(check.__doc__)
        if not wait([outcome], timeout).done:
            yield rule, f"it did not finish in {timeout:g} s"
            return  # the others would only hang too
        if (error := outcome.exception()) is None:
            yield rule, None
        else:
            yield rule, str(error) if isinstance(error, _RuleViolation) else f"it raised {error!r}"


def _all_experts(file: GGUFFile) -> ExpertModel:
    model = trace_model(file)
    if not model.graph.stacks:
        raise ModelError(f"{file.path} has no experts. Pass a mixture-of-experts model.")
    return ExpertModel(file, model.expert_tensors(model.graph.stacks))


class _RuleViolation(Exception):
    pass


class _ConformanceRun:
    """One check's store, a sample of the model's experts, and helpers that verify reads."""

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
                raise _RuleViolation("lease must give one concurrent.futures.Future for each key")
            yield reads
        finally:
            self.store.release(keys)

    def verify(self, keys: Sequence[ExpertKey], reads: Sequence[Future[memoryview]]) -> None:
        for key, read in zip(keys, reads, strict=True):
            if memoryview(read.result()).tobytes() != self.model.read(key):
                raise _RuleViolation(
                    f"{key} is not its gate, up and down matrices as the GGUF has them"
                )

    def fetch(self, keys: Sequence[ExpertKey]) -> None:
        for start in range(0, len(keys), _BATCH):
            with self.leased(batch := keys[start : start + _BATCH]) as reads:
                self.verify(batch, reads)


# Each check's docstring is the rule that `check_store` reports, with the store as its subject.
def _bytes(run: _ConformanceRun) -> None:
    """gives each key's bytes, in the order asked for"""
    with run.leased([]):
        run.fetch(run.keys[::-1])


def _holding(run: _ConformanceRun) -> None:
    """keeps leased bytes as they are until the last holder releases them"""
    with run.leased(run.few) as reads:
        run.verify(run.few, reads)
        run.fetch(run.keys)
        run.fetch(run.keys[len(run.few) :])
        run.verify(run.few, reads)


def _sharing(run: _ConformanceRun) -> None:
    """reads a key once for leases that overlap"""
    before = run.store.statistics().reads
    with run.leased(run.few) as first, run.leased(run.few * 2) as second:
        run.verify(run.few * 3, [*first, *second])
        run.fetch(run.few)
        if (count := run.store.statistics().reads - before) > len(run.few):
            raise _RuleViolation(f"it made {count} reads for {len(run.few)} keys")


def _early_release(run: _ConformanceRun) -> None:
    """takes a release before the read has ended, and leases the key again"""
    with run.leased(run.few) as reads:
        with run.leased(run.few):
            pass
        run.verify(run.few, reads)
    for key in run.keys:
        with run.leased([key]):
            pass
    run.fetch(run.keys)


def _statistics(run: _ConformanceRun) -> None:
    """counts its reads and their bytes"""
    before = run.store.statistics()
    run.fetch(run.keys)
    after = run.store.statistics()
    if not all(type(number) is int for number in (after.reads, after.bytes_read)):
        raise _RuleViolation(f"{after} must hold plain integers")
    # A store may have read everything when it opened, or hold experts compressed.
    min_reads, min_bytes = max(before.reads, len(run.keys)), max(before.bytes_read, after.reads)
    if after.reads < min_reads or after.bytes_read < min_bytes:
        raise _RuleViolation(
            f"it reports {after} after {len(run.keys)} experts, and {before} before"
        )


def _prefetch(run: _ConformanceRun) -> None:
    """gives the same bytes after hints, followed or not"""
    for keys in ([], run.keys, run.few):
        run.store.prefetch(keys)
    run.fetch(run.few)


def _failure(run: _ConformanceRun) -> None:
    """reports a failed read through its future, and works on"""
    absent = ExpertKey(max(run.model.tensors) + 1, 0)
    with run.leased([absent, *run.few]) as (failed, *reads):
        if failed.exception() is None:
            raise _RuleViolation(f"it gave bytes for {absent}, which the model lacks")
        run.verify(run.few, reads)
    run.fetch(run.few)


def _threads(run: _ConformanceRun) -> None:
    """serves several threads at once"""

    together = Barrier(_THREADS)  # or one thread might do all the work

    def work(rng: random.Random) -> None:
        together.wait()
        for _ in range(_ROUNDS):
            run.fetch(rng.sample(run.keys, len(run.few)))

    workers = [_POOL.submit(partial(work, random.Random(seed))) for seed in range(_THREADS)]
    wait(workers)
    for worker in workers:
        worker.result()


def _closing(run: _ConformanceRun) -> None:
    """leaves no future waiting once it is closed, and may be closed again"""
    reads = run.store.lease(run.few)
    run.store.close()
    wait(reads, _GRACE_SECONDS)
    if not all(read.done() for read in reads):
        raise _RuleViolation("a future has no outcome")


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
