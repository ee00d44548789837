"""Damaged files, failing disks and killed writers."""

import errno
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.stores.snapshots.support import (
    BINDING,
    contents,
    file_of,
    files_limited_to,
    flip,
    intact,
    make_newer,
    put,
    refused,
    seeds,
    store_in,
    truncate,
)

WRITER = """
import itertools, os, pathlib, signal, sys
from tests.stores.snapshots.support import put, store_in

store, first = store_in(pathlib.Path(sys.argv[1]), 5 << 20), int(sys.argv[2])
if sys.argv[3:]:
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGSTOP)
for seed in itertools.count(first):
    put(store, seed, None if seed % 2 else "pin", {"a": 700_000, "b": 300_000})
    print(seed, flush=True)
"""


@contextmanager
def writer(*arguments):
    """A process that saves until the block ends, and is then killed."""
    command = [sys.executable, "-c", WRITER, *map(str, arguments)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE) as child:
        try:
            yield child
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL


@pytest.mark.parametrize("name", [None, "pin"])
@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (truncate, "bytes instead of"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: flip(path, 40), "checksum"),
        (make_newer, "format 3"),
    ],
)
def test_a_bad_file_is_skipped_with_one_line(harm, cause, name, tmp_path, caplog):
    for seed in (1, 2, 3):
        put(store_in(tmp_path), seed, name if seed == 2 else None)
    harm(path := file_of(tmp_path, 2))
    store = store_in(tmp_path)
    assert intact(store) == [1, 3]
    put(store, 4)
    assert intact(store) == [1, 3, 4]
    (line,) = caplog.messages
    assert cause in line and path.name in line and "\n" not in line
    assert path.exists() == (name is not None or harm is make_newer)


@pytest.mark.parametrize("name", [None, "pin"])
@pytest.mark.parametrize("harm", [truncate, lambda path: flip(path, -1)])
def test_damage_that_a_read_finds_ends_its_listing_until_it_is_written_again(harm, name, tmp_path):
    store = store_in(tmp_path)
    snapshot, _ = put(store, 1, name), put(store, 2)
    assert seeds(store) == [1, 2]
    harm(file_of(tmp_path, 1))
    with refused("damaged", snapshot.key):
        contents(store, snapshot)
    assert intact(store) == [2]
    put(store, 1, name)
    assert intact(store) == [2, 1]


def test_files_under_a_wrong_name_are_skipped_and_left_alone(tmp_path, caplog):
    put(store_in(tmp_path, binding=BINDING[:-1] + "0"), 1)
    put(store_in(tmp_path), 2)
    file_of(tmp_path, 2).rename(file_of(tmp_path, 2).with_suffix(".pinned"))
    os.mkfifo(tmp_path / f"{BINDING[:16]}-{3:016x}.snapshot")
    assert (seeds(store_in(tmp_path)), len(list(tmp_path.iterdir()))) == ([], 3)
    another, renamed = caplog.messages
    assert "another model" in another and "renamed" in renamed


def test_a_write_that_fails_midway_leaves_the_older_pin_and_nothing_else(tmp_path):
    put(store := store_in(tmp_path), 1, "pin")
    with refused(tmp_path, "--cache-dir"), files_limited_to(5000):
        put(store, 2, "pin")
    assert (intact(store), list(tmp_path.iterdir())) == ([1], [file_of(tmp_path, 1)])


@pytest.mark.parametrize(
    ("call", "number", "cause"),
    [
        ("fsync", errno.ENOSPC, "disk is full"),
        ("fsync", errno.EDQUOT, "disk is full"),
        ("replace", errno.EROFS, "Read-only"),
    ],
)
def test_a_failing_disk_is_named_and_may_recover(call, number, cause, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    put(store := store_in(tmp_path), 1, "pin")
    with refused(cause, "--cache-dir"), monkeypatch.context() as patch:
        patch.setattr(os, call, fail)
        put(store, 2, "pin")
    assert (intact(store), len(list(tmp_path.iterdir()))) == ([1], 1)
    put(store, 3, "pin")
    assert intact(store) == [3]


@pytest.mark.skipif(os.geteuid() == 0, reason="root writes anywhere")
def test_a_read_only_folder_still_serves(tmp_path):
    snapshot = put(store := store_in(tmp_path), 1)
    tmp_path.chmod(0o500)
    with refused("Permission denied"):
        put(store, 2)
    with refused("Permission denied"):
        store.remove(snapshot)
    assert intact(store) == [1]


@pytest.mark.parametrize("below", ["", "snapshots"])
def test_a_file_in_the_folders_place_is_one_line_and_an_error(below, tmp_path, caplog):
    (tmp_path / "file").write_text("mine")
    store = store_in(tmp_path / "file" / below)
    assert (seeds(store), seeds(store), len(caplog.messages)) == ([], [], 1)
    with refused("Not a directory", "--cache-dir"):
        put(store, 1)
    assert (tmp_path / "file").read_text() == "mine"


def test_a_live_writers_temporary_file_stays_and_a_dead_ones_goes(tmp_path):
    put(store := store_in(tmp_path), 1)
    with writer(tmp_path, 2, "stop before the rename") as child:
        os.waitpid(child.pid, os.WUNTRACED)
        (temp,) = tmp_path.glob("*.partial")
        assert intact(store) == [1]
        put(store, 3)  # the suspended writer holds up nobody
        assert temp.exists()
    put(store, 5)
    assert (temp.exists(), intact(store)) == (False, [1, 3, 5])


@pytest.mark.parametrize("kills", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_a_writer_killed_at_random_leaves_only_whole_snapshots(kills, tmp_path, caplog):
    rng = random.Random(kills)
    for kill in range(kills):
        with writer(tmp_path, 10_000 * kill) as child:
            acknowledged = int(child.stdout.readline())
            time.sleep(rng.uniform(0, 0.05))
        (pin,) = [seed for seed in intact(store_in(tmp_path)) if seed % 2 == 0]
        assert pin >= acknowledged
        # An empty one may be a live writer's, just before it locks it. Those go after an hour.
        assert not [temp for temp in tmp_path.glob("*.partial") if temp.stat().st_size]
    assert caplog.messages == []
