"""Made-up snapshots, and ways to harm their files."""

import errno
import os
import random
import resource
from contextlib import contextmanager
from functools import partial

from layershift.core.errors import SnapshotError
from layershift.core.protocols import Origin, Snapshot
from layershift.stores.snapshots.disk import DiskSnapshotStore
from tests.support import one_line

BINDING, OTHER_BINDING = "ab" * 32, "cd" * 32


def made_up(seed, name=None, sizes=None):
    """A snapshot and its sections, which follow from the seed. The seed is also its key."""
    rng, sizes = random.Random(seed), sizes or {"layer.0.0": 10_000, "layer.1.0@16": 0}
    snapshot = Snapshot(f"{seed:016x}", rng.randbytes(4 * 20), (16, 20), 16, sizes, seed, name)
    return snapshot, {section: memoryview(rng.randbytes(size)) for section, size in sizes.items()}


def store_in(folder, budget=1 << 30, binding=BINDING):
    store = DiskSnapshotStore(folder, budget, binding)
    store.identify(Origin("ef" * 32, 0))
    return store


def put(store, seed, name=None, sizes=None):
    snapshot, sections = made_up(seed, name, sizes)
    store.write(snapshot, sections)
    return snapshot


def seeds(store):
    return [int(snapshot.key, 16) for snapshot in store.snapshots()]


def contents(store, snapshot):
    return {name: store.read(snapshot, name, 0, size) for name, size in snapshot.sections.items()}


def intact(store):
    """The seeds of all that it lists, once each has been read back and compared."""
    found = list(store.snapshots())
    for snapshot in found:
        wanted, sections = made_up(int(snapshot.key, 16), snapshot.name, snapshot.sections)
        assert (snapshot.tokens, contents(store, snapshot)) == (wanted.tokens, sections)
    return [int(snapshot.key, 16) for snapshot in found]


def file_of(folder, seed):
    (path,) = folder.glob(f"*-{seed:016x}.*")
    return path


def flip(path, at):
    raw = bytearray(path.read_bytes())
    raw[at] ^= 0x10
    path.write_bytes(raw)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def make_newer(path):
    raw = path.read_bytes()
    path.write_bytes(raw[:8] + (3).to_bytes(4, "little") + raw[12:])


def disk_full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextmanager
def files_limited_to(nbytes):
    """The kernel fails a write in mid-file, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


refused = partial(one_line, SnapshotError)
