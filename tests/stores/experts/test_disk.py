import errno
import itertools
import os
import shutil
import threading
from contextlib import closing

import gguf
import pytest

from layershift.core.errors import ExpertStoreError
from layershift.expert_stores import ExpertKey, open_store
from layershift.stores.experts import local
from tests.models.edits import ModelCopy
from tests.stores.experts.support import GRANITE, experts_of, fetch


@pytest.fixture
def store(model):
    with closing(open_store("disk", model)) as store:
        yield store


@pytest.fixture
def system(monkeypatch):
    """A fake `preadv`. It notes whether each read was on the caller's thread."""
    real, caller = os.preadv, threading.current_thread()

    def preadv(descriptor, buffers, offset, flags=0):
        if flags and preadv.refusal:
            raise OSError(preadv.refusal, "refused")
        preadv.inline.append(threading.current_thread() is caller)
        return real(descriptor, [buffers[0][: preadv.cached] if flags else buffers[0]], offset)

    preadv.refusal, preadv.cached, preadv.inline = None, None, []
    monkeypatch.setattr(os, "preadv", preadv)
    return preadv


def test_an_expert_is_its_three_matrices_whether_or_not_the_file_joins_two(model, tmp_path):
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(GRANITE).tensors}
    matrices = [tensors[f"blk.1.ffn_{kind}_exps.weight"][3] for kind in ("gate", "up", "down")]
    assert model.read(ExpertKey(1, 3)) == b"".join(matrix.tobytes() for matrix in matrices)
    copy = ModelCopy.of(GRANITE)
    copy.fuse(["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps", axis=1)
    with experts_of(copy.write(tmp_path / "joined.gguf")) as joined:
        floats = b"".join(matrix.astype("f4").tobytes() for matrix in matrices)
        assert joined.read(ExpertKey(1, 3)) == floats


def test_cached_bytes_need_no_thread_and_no_new_buffer(store, model, system):
    buffers = []
    for key in model.keys()[:3]:
        (read,) = store.lease([key])
        assert read.done()
        buffers.append(read.result().obj)
        store.release([key])
    assert system.inline == [True] * 9
    assert buffers[0] is buffers[1] is buffers[2]


@pytest.mark.parametrize(("refusal", "cached"), [(errno.EAGAIN, None), (None, 100)])
def test_what_is_not_all_cached_is_read_by_a_thread(store, model, system, refusal, cached):
    key, system.refusal, system.cached = model.keys()[5], refusal, cached
    data = fetch(store, key)
    assert system.inline[-3:] == [False] * 3
    assert data == model.read(key)
    assert model.file.parts[0].supports_nowait


def test_where_the_system_cannot_tell_the_last_read_decides(store, model, system, monkeypatch):
    system.refusal, places = errno.EOPNOTSUPP, []
    for seconds in 0, 0, 1, 1, 0, 0:
        monkeypatch.setattr(local, "perf_counter", itertools.count(0, seconds).__next__)
        fetch(store, model.keys()[0])
        places.append(system.inline[-1])
    assert places == [False, True, True, False, False, True]


def test_a_hint_reaches_the_system_and_reads_nothing(store, model, monkeypatch):
    key, advised, done = model.keys()[7], [], threading.Semaphore(0)
    monkeypatch.setattr(
        os, "posix_fadvise", lambda _, *rest: (advised.append(rest), done.release())
    )
    store.prefetch([key])
    for _ in range(3):
        done.acquire()
    assert advised == [(r.offset, r.nbytes, os.POSIX_FADV_WILLNEED) for r in model.ranges(key)]
    assert store.statistics() == (0, 0)


@pytest.mark.parametrize("change", [lambda p: os.truncate(p, 5000), lambda p: os.utime(p, (1, 1))])
def test_a_changed_file_is_an_error_but_a_deleted_one_is_not(tmp_path, change):
    path = shutil.copy(GRANITE, tmp_path / "a.gguf")
    os.link(path, other := tmp_path / "b.gguf")
    with experts_of(path) as model, closing(open_store("disk", model)) as store:
        key = model.keys()[-1]
        path.unlink()
        assert fetch(store, key) == model.read(key)
        change(other)
        with pytest.raises(ExpertStoreError, match=r"a\.gguf has changed"):
            fetch(store, key)
