import json
import random
import struct
import tempfile
import zlib
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layershift.core.errors import SnapshotError
from layershift.core.protocols import Snapshot
from layershift.stores.snapshots.format import BLOCK, DamagedError, encode, read_index, read_range
from tests.stores.snapshots.support import BINDING, file_of, flip, made_up, put, refused, store_in

EDGES = st.builds(lambda blocks, more: max(0, blocks * BLOCK + more), *[st.integers(-1, 3)] * 2)
HEADER = {"binding": BINDING, "key": "0" * 16, "name": None, "checkpoints": [2], "essential": 1}
HEADER |= {"created": 1.5, "sections": [["a", 3], ["empty", 0]]}


def opened(raw):
    """The snapshot and all of its sections."""
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(raw)
        index = read_index(file.fileno())
        sizes = index.snapshot.sections.items()
        return index.snapshot, {n: read_range(file.fileno(), index, n, 0, s) for n, s in sizes}


def by_hand(header=HEADER, tokens=bytes(8), body=b"abc"):
    """A file as docs/prefix-caching.md describes it, with correct checksums."""
    raw = header if isinstance(header, bytes) else json.dumps(header).encode()
    sums = [zlib.crc32(body[: end + 256 * 1024]) for end in range(0, len(body), 256 * 1024)]
    rest = struct.pack("<III", len(raw), len(tokens), 4 * len(sums)) + raw + tokens
    rest += struct.pack(f"<{len(sums)}I", *sums)
    return b"LSHFSNAP" + struct.pack("<II", 1, zlib.crc32(rest)) + rest + body


@settings(max_examples=40)
@given(
    st.dictionaries(st.text(), EDGES | st.integers(0, 5000), max_size=4),
    st.none() | st.text(),
    st.integers(0, 50),
    st.floats(0, 1e10),
    st.data(),
)
def test_any_snapshot_and_any_range_come_back(sizes, name, count, created, data):
    rng = random.Random(count)
    checkpoints = tuple(data.draw(st.lists(st.integers(0, count), max_size=4)))
    written = Snapshot("f" * 16, rng.randbytes(4 * count), checkpoints, count, sizes, created, name)
    sections = {section: memoryview(rng.randbytes(size)) for section, size in sizes.items()}
    with tempfile.TemporaryDirectory() as folder:
        store_in(Path(folder)).write(written, sections)
        store = store_in(Path(folder))
        (found,) = store.snapshots()
        assert asdict(found) == asdict(written)
        for section, size in sizes.items():
            ends = data.draw(st.lists(EDGES | st.integers(0, size), min_size=2, max_size=2))
            start, stop = sorted(min(end, size) for end in ends)
            assert bytes(store.read(found, section, start, stop)) == sections[section][start:stop]


def test_a_file_made_from_the_description_opens_and_unknown_fields_are_passed_over():
    body = random.Random(1).randbytes(2 * BLOCK + 5)
    header = HEADER | {"sections": [["a", len(body)]], "later": {"x": 1}}
    snapshot, sections = opened(by_hand(header, body=body))
    assert (snapshot.token_count, snapshot.checkpoints, bytes(sections["a"])) == (2, (2,), body)


def test_every_flipped_byte_and_every_other_length_is_noticed():
    snapshot, sections = made_up(1, "pin", {"a": 40, "empty": 0, "b": 9})
    raw = encode(BINDING, "origin", snapshot, sections) + b"".join(sections.values())
    assert opened(raw)[1] == sections
    harmed = [raw + b"\0", *(raw[:length] for length in range(len(raw)))]
    for mask in (0x01, 0x80, 0xFF):
        harmed += [raw[:at] + bytes([raw[at] ^ mask]) + raw[at + 1 :] for at in range(len(raw))]
    for wrong in harmed:
        with pytest.raises(SnapshotError):
            opened(wrong)


@pytest.mark.parametrize(
    "parts",
    [
        {"header": b"[" * 100_000},
        {"header": b'{"x":' + b"[" * 100_000},
        {"header": b'{"key": "\xff"}'},
        {"header": {}},
        {"header": HEADER | {"checkpoints": [3]}},
        {"header": HEADER | {"checkpoints": [-1]}},
        {"header": HEADER | {"name": 5}},
        {"header": HEADER | {"sections": [["a", 3], ["a", 0]]}},
        {"header": HEADER | {"sections": [["a", 5], ["b", -2]]}},
        {"header": HEADER | {"sections": [["a", 1 << 60]]}},
        {"header": HEADER | {"sections": [["a", 2]]}},
        {"tokens": bytes(9)},
    ],
)
def test_nonsense_under_a_right_checksum_is_refused(parts):
    with pytest.raises(DamagedError):
        opened(by_hand(**parts))


@given(st.binary(max_size=80))
def test_anything_after_the_version_is_refused(rest):
    with pytest.raises(DamagedError):
        opened(by_hand()[:12] + rest)


@pytest.mark.parametrize(
    "change", [{"name": "\ud800"}, {"created": float("nan")}, {"checkpoints": (21,)}, {"key": ".."}]
)
def test_what_would_not_open_is_not_written(change, tmp_path):
    snapshot, sections = made_up(1)
    with refused():
        store_in(tmp_path).write(replace(snapshot, **change), sections)
    assert not list(tmp_path.iterdir())


def test_a_read_verifies_only_its_own_blocks(tmp_path):
    store, sizes = store_in(tmp_path), {"a": 3 * BLOCK}
    snapshot, whole = put(store, 1, sizes=sizes), made_up(1, sizes=sizes)[1]["a"]
    flip(file_of(tmp_path, 1), -BLOCK - 1)
    for start, stop in ((0, BLOCK), (2 * BLOCK, 3 * BLOCK)):
        assert store.read(snapshot, "a", start, stop) == whole[start:stop]
    with refused("checksum"):
        store.read(snapshot, "a", BLOCK, BLOCK + 1)
