"""Chooses one model among the GGUF files of a repository or a folder."""

import logging
import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from ..core.errors import ModelError
from .split import part_names

log = logging.getLogger("layershift")

PREFERRED = ("Q4_K_M", "Q8_0")

# As in llama.cpp, these are lower case: "-MTP-" marks a whole model that has its MTP head.
_SIDE_FILE = re.compile(r"mtp-|dflash-|eagle3-|dspark-|(?i:mmproj|imatrix)")
_PART_AND_SUFFIX = re.compile(r"(-[0-9]{5}-of-[0-9]{5})?\.gguf$", re.IGNORECASE)
_QUANT = re.compile(r"(?<![^-._/])(?:UD-)?(?:[IT]?Q\d|B?F\d\d|(?:MX|NV)?FP\d)\w*", re.IGNORECASE)


def ggufs_among(files: Iterable[str]) -> list[str]:
    """Each GGUF once, by its first part, in the order given."""
    return list(dict.fromkeys(part_names(n)[0] for n in files if n.lower().endswith(".gguf")))


def is_eligible(name: str, tag: str | None, inside: str, as_draft: bool) -> bool:
    """Whether this file may be chosen. A side file must be asked for by its own name."""
    base = PurePosixPath(name).name
    named = PurePosixPath(inside).name, tag or ""
    is_named = any(_stem(base).lower() == _stem(typed).lower() for typed in named)
    return is_named or not is_side_file(name) or (as_draft and "dflash-" in base)


def is_side_file(name: str) -> bool:
    """Whether it only accompanies a model: a draft head, a projector or an importance matrix."""
    return bool(_SIDE_FILE.search(PurePosixPath(name).name))


def tagged(models: list[str], tag: str) -> list[str]:
    """The models that carry the whole tag: Q4_K is not in Q4_K_M, nor F16 in BF16."""
    whole = re.compile(rf"(?<![^-._/]){re.escape(tag)}(?![^-./])", re.IGNORECASE)
    matches = [model for model in models if whole.search(model)]
    # Beside model-Q4_K_M there may be model-UD-Q4_K_M.
    return [model for model in matches if _label(model).lower() == tag.lower()] or matches


def choose(ggufs: list[str], tag: str | None, where: str, first_wins: bool = False) -> str:
    """Where several match, the choice is refused, unless the `first_wins` as in llama.cpp."""
    if tag:
        matches = tagged(ggufs, tag)
    else:
        matches = next(filter(None, (tagged(ggufs, usual) for usual in PREFERRED)), ggufs)
    matches = [name for name in matches if not is_side_file(name)] or matches
    if len(matches) == 1:
        return matches[0]
    offered = matches or ggufs
    labels = [_label(model) for model in offered]
    if len(set(labels)) < len(labels):
        labels = [PurePosixPath(model).name for model in offered]
    remedy = f"{where}:TAG with one of: {', '.join(labels)}."
    if matches and first_wins:
        log.warning(
            "%s has several models, so %s is used. For another, write %s", where, matches[0], remedy
        )
        return matches[0]
    raise ModelError(
        f"{where} {'has several models' if matches else f'has no {tag}'}. Write {remedy}"
    )


def _stem(name: str) -> str:
    return _PART_AND_SUFFIX.sub("", name)


def _label(model: str) -> str:
    found: list[str] = _QUANT.findall(_stem(model))
    return found[-1] if found else PurePosixPath(model).name
