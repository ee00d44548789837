"""What every store checks of the sections that it is given or asked for."""

from collections.abc import Mapping

from ...core.errors import SnapshotError
from ...core.snapshot import Snapshot


def as_bytes(snapshot: Snapshot, sections: Mapping[str, memoryview]) -> dict[str, memoryview]:
    """Flat views of the same memory, in the snapshot's order."""
    if {name: view.nbytes for name, view in sections.items()} != dict(snapshot.sections):
        raise SnapshotError(f"Snapshot {snapshot.key} was given other sections than it declares.")
    return {
        name: sections[name].cast("B") if nbytes else memoryview(b"")  # no cast of an empty shape
        for name, nbytes in snapshot.sections.items()
    }


def check_range(snapshot: Snapshot, section: str, start: int, stop: int) -> None:
    if not 0 <= start <= stop <= snapshot.sections.get(section, -1):
        raise SnapshotError(
            f"Snapshot {snapshot.key} has no bytes {start} to {stop} of {section!r:.80}."
        )
