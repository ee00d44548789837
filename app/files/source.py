"""A place that holds a model's files: a folder here, or a repository on the hub."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from ..core.errors import ModelError
from ..core.progress import Progress


class Source(Protocol):
    name: str  # for messages
    title: str  # the model's name
    files: list[str]  # relative, with forward slashes
    version: str  # changes whenever the files do
    has_weights: bool  # or only the headers of the files that hold them

    def fetch(self, names: Sequence[str], progress: Progress) -> Path:
        """Make these files local, and return the folder that their names start from."""

    def has(self, names: Sequence[str]) -> bool:
        """Whether these files are local already."""

    def preview(self, folder: Path) -> Source:
        """The same files, where those that would be a large download are only their headers."""


class Folder:
    has_weights = True

    def __init__(self, path: Path) -> None:
        self._path = path
        self.name = str(path)
        self.title = _title(path.resolve())
        try:
            # One level down too: repositories keep each split quantization in a folder.
            found = sorted([*path.iterdir(), *path.glob("*/*.gguf")])
            statuses = {
                file.relative_to(path).as_posix(): file.stat()
                for file in found
                if file.is_file() and not file.name.startswith(".")
            }
        except OSError as error:
            raise ModelError(
                f"{path} cannot be read: {error.strerror}. Check its permissions."
            ) from None
        self.files = list(statuses)
        stamps = [(name, status.st_size, status.st_mtime_ns) for name, status in statuses.items()]
        self.version = digest(repr((path.resolve(), stamps)))

    def fetch(self, names: Sequence[str], progress: Progress) -> Path:
        return self._path

    def has(self, names: Sequence[str]) -> bool:
        return True

    def preview(self, folder: Path) -> Source:
        return self


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _title(path: Path) -> str:
    """The folder's name, unless that is a commit in the hub's cache."""
    if path.parent.name == "snapshots":
        return path.parent.parent.name.rpartition("--")[2]
    return path.name
