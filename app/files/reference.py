"""Reads what a person typed as MODEL: a path here, or something on the hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from ..core.errors import ModelError

_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<tag>[^/:]*))?", re.ASCII)
_HUB_PREFIX = re.compile(r"hf://|(https?://)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_IN_REPOSITORY = re.compile(r"(?:tree|blob|resolve|raw)/(refs/pr/\d+|[^/]+)/?(.*)")


@dataclass(frozen=True)
class Local:
    path: Path
    tag: str | None = None
    inside: str = ""  # a file of the folder


@dataclass(frozen=True)
class Remote:
    repo: str
    tag: str | None = None
    revision: str = "main"
    inside: str = ""  # a file or a folder of the repository


def parse_reference(model: str | Path) -> Local | Remote:
    """What exists here wins. A `Path`, or text that looks like one, never goes to the hub."""
    text = str(model) if os.path.lexists(model) else str(model).strip().strip("'\"")
    if not text:
        raise ModelError("The model's name is empty. Pass a .gguf file or org/repo.")
    path = expand(text)
    if os.path.lexists(path):
        if path.suffix == ".safetensors" and path.is_file():  # it stands for its checkpoint
            return Local(path.parent, inside=path.name)
        return Local(path)
    if prefix := _HUB_PREFIX.match(text):
        return _parse_address(text, text[prefix.end() :])
    if "://" in text:
        raise ModelError(f"{text} is not on the Hugging Face hub. Download it and pass its path.")
    folder, _, tag = text.rpartition(":")
    if folder and os.path.isdir(expand(folder)):  # noqa: PTH112 - Path's raises on a long name
        return Local(expand(folder), tag or None)

    name = None if isinstance(model, Path) else _NAME.fullmatch(text)
    if name is None or name["repo"].lower().endswith((".gguf", ".safetensors", ".bin")):
        raise ModelError(f"{path} does not exist. Check the path; a hub model is named org/repo.")
    if os.path.isdir(path.parent) and not name["tag"]:  # noqa: PTH112
        raise ModelError(
            f"{path} does not exist. Check the path, or write hf://{text} for the hub."
        )
    return Remote(name["repo"], name["tag"] or None)


def expand(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's raises on an unknown user


def _parse_address(address: str, rest: str) -> Remote:
    segments = re.split(r"[?#]", rest)[0].strip("/").split("/")
    name = _NAME.fullmatch("/".join(segments[:2]))
    if name is None or segments[0] in ("datasets", "spaces", "collections"):
        raise ModelError(f"{address} names no model. Copy the address of a model's page or file.")
    revision, inside = "main", "/".join(segments[2:])
    if place := _IN_REPOSITORY.fullmatch(inside):
        revision, inside = place.groups()
    return Remote(name["repo"], name["tag"] or None, unquote(revision), unquote(inside))
