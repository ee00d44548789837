"""Parses the MODEL argument, and defines a `Source`: a folder or repository of model files."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote

from ..core.errors import ModelError
from ..core.protocols import Progress

_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<tag>[^/:]*))?", re.ASCII)
_HUB_PREFIX = re.compile(r"hf://|(https?://)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_IN_REPOSITORY = re.compile(r"(?:tree|blob|resolve|raw)/(refs/pr/\d+|[^/]+)/?(.*)")


@dataclass(frozen=True)
class LocalReference:
    path: Path
    tag: str | None = None
    inside: str = ""  # a file of the folder


@dataclass(frozen=True)
class HubReference:
    repo: str
    tag: str | None = None
    revision: str = "main"
    inside: str = ""  # a file or a folder of the repository


Reference = LocalReference | HubReference


def parse_reference(model: str | Path) -> Reference:
    """Parse MODEL. A path that exists wins, and what looks like a path never goes to the hub."""
    text = str(model) if os.path.lexists(model) else str(model).strip().strip("'\"")
    if not text:
        raise ModelError("The model's name is empty. Pass a .gguf file or org/repo.")
    path = expand(text)
    if os.path.lexists(path):
        if path.suffix == ".safetensors" and path.is_file():  # it stands for its checkpoint
            return LocalReference(path.parent, inside=path.name)
        return LocalReference(path)
    if prefix := _HUB_PREFIX.match(text):
        return _parse_address(text, text[prefix.end() :])
    if "://" in text:
        raise ModelError(f"{text} is not on the Hugging Face hub. Download it and pass its path.")
    folder, _, tag = text.rpartition(":")
    if folder and os.path.isdir(expand(folder)):  # noqa: PTH112 - Path's raises on a long name
        return LocalReference(expand(folder), tag or None)

    name = None if isinstance(model, Path) else _NAME.fullmatch(text)
    if name is None or name["repo"].lower().endswith((".gguf", ".safetensors", ".bin")):
        raise ModelError(f"{path} does not exist. Check the path; a hub model is named org/repo.")
    if os.path.isdir(path.parent) and not name["tag"]:  # noqa: PTH112
        raise ModelError(
            f"{path} does not exist. Check the path, or write hf://{text} for the hub."
        )
    return HubReference(name["repo"], name["tag"] or None)


def expand(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's raises on an unknown user


def _parse_address(address: str, rest: str) -> HubReference:
    segments = re.split(r"[?#]", rest)[0].strip("/").split("/")
    name = _NAME.fullmatch("/".join(segments[:2]))
    if name is None or segments[0] in ("datasets", "spaces", "collections"):
        raise ModelError(f"{address} names no model. Copy the address of a model's page or file.")
    revision, inside = "main", "/".join(segments[2:])
    if place := _IN_REPOSITORY.fullmatch(inside):
        revision, inside = place.groups()
    return HubReference(name["repo"], name["tag"] or None, unquote(revision), unquote(inside))


class Source(Protocol):
    """A place that holds a model's files: a local folder or a repository on the hub."""

    name: str  # for messages
    title: str  # the model's name
    files: list[str]  # relative, with forward slashes
    version: str  # changes whenever the files do
    has_weights: bool  # False if its weight files hold only their headers

    def fetch(self, names: Sequence[str], progress: Progress) -> Path:
        """Make these files local, and return the folder that their names start from."""

    def has(self, names: Sequence[str]) -> bool:
        """Whether these files are local already."""

    def preview(self, folder: Path) -> Source:
        """Return the same source, with only the headers of weight files that are not local."""


class LocalSource:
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
        # Cached conversions are found by this text, so it may never change.
        self.version = digest(f"(PosixPath({str(path.resolve())!r}), {stamps})")

    def fetch(self, names: Sequence[str], progress: Progress) -> Path:
        return self._path

    def has(self, names: Sequence[str]) -> bool:
        return True

    def preview(self, folder: Path) -> Source:
        return self


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _title(path: Path) -> str:
    """The folder's name, or the repository's if the folder is a commit in the hub's cache."""
    if path.parent.name == "snapshots":
        return path.parent.parent.name.rpartition("--")[2]
    return path.name
