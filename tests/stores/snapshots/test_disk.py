"""The folder: its budget, its pins, and sharing it."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from layershift.stores.snapshots import folder
from tests.stores.snapshots.support import (
    OTHER_BINDING,
    file_of,
    intact,
    made_up,
    put,
    refused,
    seeds,
    store_in,
)

THREE = 33_000  # a budget for that many made-up snapshots


def test_nothing_is_made_before_the_first_write(tmp_path, caplog):
    store = store_in(tmp_path / "cache" / "snapshots")
    assert (store.snapshots(), list(tmp_path.iterdir()), caplog.messages) == ([], [], [])


@pytest.mark.parametrize("umask", [0, 0o022, 0o277])
def test_only_the_owner_may_read_from_the_first_byte(umask, tmp_path, monkeypatch):
    path, modes, chmod = tmp_path / "snapshots", [], os.chmod

    def watched(target, *arguments, **options):
        modes.append(os.stat(target).st_mode & 0o077)  # noqa: PTH116
        chmod(target, *arguments, **options)

    monkeypatch.setattr(os, "chmod", watched)
    before = os.umask(umask)
    try:
        put(store_in(path), 1)
    finally:
        os.umask(before)
    assert modes == [0, 0]
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, *path.iterdir())] == [0o700, 0o600]


def test_a_folder_that_was_open_to_others_is_closed(tmp_path):
    tmp_path.chmod(0o755)
    put(store_in(tmp_path), 1)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


def test_a_name_never_reaches_a_path(tmp_path):
    names = ["../up", str(tmp_path / "absolute"), ".", "a\0b", "é" * 200, "x.snapshot"]
    for seed, name in enumerate(names):
        put(store_in(tmp_path / "in"), seed, name)
    assert [snapshot.name for snapshot in store_in(tmp_path / "in").snapshots()] == names
    files = {f"abababababababab-{seed:016x}.pinned" for seed in range(len(names))}
    assert {path.name for path in tmp_path.rglob("*")} == {"in", *files}


def test_the_least_recently_used_of_any_model_go_and_pins_stay(tmp_path):
    ours, theirs = store_in(tmp_path, THREE), store_in(tmp_path, THREE, OTHER_BINDING)
    (tmp_path / "notes.txt").write_bytes(bytes(THREE))
    _, read, _ = put(theirs, 1, "pin"), put(ours, 2), put(theirs, 3)
    ours.read(read, "layer.0.0", 0, 1)
    put(ours, 4)
    assert (seeds(ours), seeds(theirs)) == ([2, 4], [1])
    put(theirs, 5), put(theirs, 6)
    assert (intact(ours), intact(theirs)) == ([], [1, 5, 6])
    assert (tmp_path / "notes.txt").exists()


def test_what_cannot_fit_evicts_nothing(tmp_path):
    store = store_in(tmp_path, THREE)
    put(store, 1), put(store, 2, "a"), put(store, 3, "b")
    with refused("pinned", "--snapshot-disk"):
        put(store, 4, sizes={"a": 15_000})
    with refused("larger", "--snapshot-disk"):
        put(store, 5, "a", sizes={"a": THREE})
    assert intact(store) == [1, 2, 3]


def test_automatic_files_are_capped(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "MAX_AUTOMATIC", 3)
    store = store_in(tmp_path)
    for seed in range(7):
        put(store, seed, f"pin {seed}" if seed in (0, 6) else None)
    assert seeds(store) == [0, 3, 4, 5, 6]


def test_a_pin_is_replaced_within_a_full_budget_and_for_its_own_model_only(tmp_path):
    theirs = store_in(tmp_path, THREE, OTHER_BINDING)
    put(theirs, 1, "a"), put(store_in(tmp_path), 9, "a"), put(store_in(tmp_path), 3, "b")
    put(store := store_in(tmp_path, THREE), 4, "a")
    assert (intact(store), intact(theirs), len(list(tmp_path.iterdir()))) == ([3, 4], [1], 3)


def test_a_crash_between_two_pins_of_one_name_shows_one_and_removes_both(tmp_path):
    put(store_in(tmp_path), 1, "a")
    path, raw = file_of(tmp_path, 1), file_of(tmp_path, 1).read_bytes()
    put(store_in(tmp_path), 2, "a")
    path.write_bytes(raw)
    store = store_in(tmp_path)
    assert intact(store) == [2]
    store.remove(*store.snapshots())
    assert not list(tmp_path.iterdir())


def test_polling_a_quiet_folder_lists_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "SETTLED_NS", -1)
    put(store_in(tmp_path), 1)
    store = store_in(tmp_path)
    first = store.snapshots()
    monkeypatch.delattr(folder.SnapshotFolder, "files")
    assert store.snapshots() == first != []


def test_two_servers_see_each_others_changes(tmp_path):
    one, two = store_in(tmp_path), store_in(tmp_path)
    assert seeds(two) == []
    put(one, 1), put(one, 2, "pin")
    first, pin = two.snapshots()
    one.read(made_up(1)[0], "layer.0.0", 0, 1)
    assert two.snapshots() == [pin, first]
    two.remove(pin)
    assert intact(one) == [1]
    one.remove(first)
    with refused("gone", "replaced or evicted"):
        two.read(first, "layer.0.0", 0, 1)
    assert seeds(two) == []


def test_a_pin_that_another_server_replaced_is_not_called_damaged(tmp_path):
    one, two = store_in(tmp_path), store_in(tmp_path)
    put(one, 1, "pin")
    (old,) = two.snapshots()
    put(one, 2, "pin")
    for _ in "before it looks again", "after":
        with refused("gone", "replaced or evicted"):
            two.read(old, "layer.0.0", 0, 1)
        assert seeds(two) == [2]


def test_racing_servers_keep_the_budget_and_one_pin_of_a_name(tmp_path, caplog):
    def serve(first):
        store = store_in(tmp_path, 2 * THREE)  # pins that are being written count too
        for seed in range(first, first + 20):
            put(store, seed, "pin" if seed % 2 else None)
            assert [snapshot.name for snapshot in store.snapshots()].count("pin") <= 1

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(serve, (100, 200, 300)))
    count = len(intact(store_in(tmp_path)))
    assert 2 <= count <= 6
    assert sorted(p.suffix for p in tmp_path.iterdir()) == [".pinned", *[".snapshot"] * (count - 1)]
    assert caplog.messages == []
