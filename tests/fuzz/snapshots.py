"""Whatever lies in the snapshot folder, the store lists and reads it, or says why not.

An input is a header, tokens and sections, separated by a marker. Lengths and checksums are computed
so that the input passes those checks. An optional fourth part then corrupts single bytes.
"""

import struct
import zlib
from contextlib import suppress

from tests.fuzz.runner import fuzz

MARKER = b"\n--\n"
BINDING, KEY, BLOCK = "ab" * 8, "0" * 16, 16


def sealed(header, tokens, body, sizes):
    sums, start = [], 0
    for size in sizes:
        section, start = body[start : start + size], start + size
        sums += [zlib.crc32(section[: at + BLOCK]) for at in range(0, len(section), BLOCK)]
    parts = header, tokens, struct.pack(f"<{len(sums)}I", *sums)
    checked = struct.pack("<III", *map(len, parts)) + b"".join(parts)
    return b"LSHFSNAP" + struct.pack("<II", 1, zlib.crc32(checked)) + checked + body


def load(folder):
    import msgspec

    from layershift import status
    from layershift.core.errors import SnapshotError
    from layershift.core.kv_spec import SLOTS
    from layershift.scheduler.kv.prefix_cache import covers
    from layershift.stores.snapshots import format
    from layershift.stores.snapshots.disk import DiskSnapshotStore

    format.BLOCK = BLOCK  # so that a small section has several
    (folder := folder / "snapshots").mkdir()

    def target(data):
        header, tokens, body, harm = [*data.split(MARKER), b"", b"", b""][:4]
        sizes, suffix = {}, "snapshot"
        with suppress(ValueError, RecursionError, msgspec.DecodeError):
            fields = msgspec.json.decode(header, type=format.SnapshotHeader)
            sizes, suffix = dict(fields.sections), suffix if fields.name is None else "pinned"
        body = (body * 64).ljust(4096, b"x")[: sum(sizes.values())]
        raw = bytearray(sealed(header, tokens, body, sizes.values()))
        for place, bits in zip(harm[::2], harm[1::2], strict=False):
            raw[place * len(raw) // 256] ^= bits
        (path := folder / f"{BINDING}-{KEY}.{suffix}").write_bytes(raw)

        store = DiskSnapshotStore(folder, 1 << 20, BINDING)
        for snapshot in store.snapshots():
            msgspec.json.encode(status.snapshot(snapshot, "disk"))
            covers([SLOTS], snapshot, snapshot)
            start = 0
            for name, size in snapshot.sections.items():
                with suppress(SnapshotError):
                    found = store.read(snapshot, name, size // 3, size)
                    assert found == body[start + size // 3 : start + size]
                start += size
        path.unlink(missing_ok=True)

    def seed(name, *harm):
        sections = [("layer.0.0", 40), ("layer.1.0@2", 0), ("layer.1.0@3", 16)]
        header = format.SnapshotHeader(BINDING, KEY, name, (2, 3), 2, 1.5, sections)
        return MARKER.join([msgspec.json.encode(header), bytes(12), b"state", *harm])

    return target, [seed(None), seed("pin"), seed(None, b"\xf0\x01")]


if __name__ == "__main__":
    fuzz(load, max_length=1024)
