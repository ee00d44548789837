"""A repository's model files without their weights, to check a model before it is downloaded."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.progress import Progress
from .cursor import MAX_HEADER_BYTES
from .header import read_header
from .source import Source

if TYPE_CHECKING:
    from .hub import Repository

_LEAST_BYTES, _MOST_BYTES = 32 << 10, 4 << 20  # of one ranged read


class Preview:
    """A `Source` whose model files are sparse: they have their true size, but only their header.

    Everything that opens a GGUF or a checkpoint therefore works on it unchanged.
    """

    has_weights = False

    def __init__(self, repository: Repository, folder: Path) -> None:
        self.name, self.title = repository.name, repository.title
        self.files, self.version = repository.files, repository.version
        self._repository, self._folder = repository, folder / repository.name

    def fetch(self, names: Sequence[str], progress: Progress) -> Path:
        for name in names:
            if (path := self._folder / name).exists():
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if holds_weights(name) and not self._repository.has([name]):
                self._copy_header(name, path)
            else:
                path.symlink_to((self._repository.fetch([name], progress) / name).absolute())
        return self._folder

    def has(self, names: Sequence[str]) -> bool:
        return True

    def preview(self, folder: Path) -> Source:
        return self

    def _copy_header(self, name: str, path: Path) -> None:
        start = bytearray()
        with self._repository.reading(name) as remote:

            def read(offset: int, count: int) -> bytes:
                """Each request is larger than the last, since a header's size is unknown."""
                if len(start) < (stop := min(offset + count, remote.size)):
                    ahead = len(start) + min(max(3 * len(start), _LEAST_BYTES), _MOST_BYTES)
                    start.extend(remote.read(len(start), min(max(stop, ahead), remote.size)))
                return bytes(start[offset:])

            if name.endswith(".safetensors"):
                read(8, min(int.from_bytes(read(0, 8)[:8], "little"), MAX_HEADER_BYTES))
            else:
                read_header(read, remote.size, remote.name)
        with path.open("wb") as file:
            file.write(start)
            file.truncate(remote.size)


def holds_weights(name: str) -> bool:
    return name.lower().endswith((".gguf", ".safetensors"))
