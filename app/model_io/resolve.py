"""Chooses one model among the GGUF files of a repository or a folder.

Resolves MODEL to a GGUF file on this machine, downloading and converting as needed.

The two ways to get a GGUF: by MODEL's name, and by converting a checkpoint.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import NamedTuple, TypeVar

from ..core.errors import ModelError
from ..core.protocols import Progress, silent
from .atomic import atomically
from .convert.converter import TYPES, convert_source, is_checkpoint, not_a_checkpoint, parse_type
from .convert.recipes import RECIPES
from .gguf_reader import GGUFFile, part_names
from .sources import (
    HubReference,
    LocalReference,
    LocalSource,
    Source,
    digest,
    expand,
    parse_reference,
)

log = logging.getLogger("layershift")

PREFERRED = ("Q4_K_M", "Q8_0")

# As in llama.cpp, these are lower case: "-MTP-" marks a whole model that has its MTP head.
_SIDE_FILE = re.compile(r"mtp-|dflash-|eagle3-|dspark-|(?i:mmproj|imatrix)")
_PART_AND_SUFFIX = re.compile(r"(-[0-9]{5}-of-[0-9]{5})?\.gguf$", re.IGNORECASE)
_QUANT = re.compile(r"(?<![^-._/])(?:UD-)?(?:[IT]?Q\d|B?F\d\d|(?:MX|NV)?FP\d)\w*", re.IGNORECASE)
DEFAULT_MODEL = HubReference("HuggingFaceTB/SmolLM2-135M-Instruct", "Q8_0")
DEFAULT_TYPE = "q8_0"
CONVERSION_VERSION = 1  # raise it when cached conversions must be made again

# Source, output, type, progress. It is passed in, since the recipes belong to the architectures.
Convert = Callable[[Source, Path, str, Progress], None]
T = TypeVar("T")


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


class ResolvedModel(NamedTuple):
    """A model that has been chosen, and can be opened before it is downloaded."""

    fetch: Callable[[], Path]  # downloads and converts as needed, and gives the first part
    preview: Callable[[Path], Path] | None = None  # writes its headers there; None if it is at hand


def locate(
    model: str | Path | None,
    cache_dir: Path,
    progress: Progress,
    convert: Convert,
    as_draft: bool = False,
) -> ResolvedModel:
    """Choose the file that MODEL names. Blocks, as the result's functions do."""
    reference = DEFAULT_MODEL if model is None else parse_reference(model)
    cache = expand(cache_dir).absolute() / "models"
    may_choose = partial(is_eligible, tag=reference.tag, inside=reference.inside, as_draft=as_draft)

    def resolve(source: Source) -> ResolvedModel:
        if names := _pick_gguf(source, reference, may_choose):
            return _choose_gguf(source, names, progress)
        type = _conversion_type(source, reference.tag)
        version = f"{source.version}-v{CONVERSION_VERSION}"
        output = cache / version / f"{source.title}-{type.upper()}.gguf"
        return _choose_conversion(source, output, lambda of, to: convert(of, to, type, progress))

    if isinstance(reference, LocalReference):
        path = reference.path
        return with_source(reference, resolve) if path.is_dir() else ResolvedModel(lambda: path)

    # A name keeps the file that it first gave, so later starts never wait on the network.
    pin = cache / "pins" / _pin_name(reference)
    if (pinned := _read_pin(pin)) and (pinned.is_relative_to(cache) or may_choose(pinned.name)):
        return ResolvedModel(lambda: pinned)
    chosen = with_source(reference, resolve)

    def fetch_and_pin() -> Path:
        path = chosen.fetch()
        with suppress(ModelError), atomically(pin) as draft:  # a read-only cache costs a request
            draft.write_bytes(os.fsencode(path.absolute()))
        return path

    return chosen._replace(fetch=fetch_and_pin)


def _pin_name(reference: HubReference) -> str:
    """The name of the file that records a reference's choice. Users have these, so it is fixed."""
    repo, tag, revision, inside = (
        reference.repo,
        reference.tag,
        reference.revision,
        reference.inside,
    )
    text = f"Remote({repo=}, {tag=}, {revision=}, {inside=}){CONVERSION_VERSION}"
    return f"{repo.replace('/', '--')}-{digest(text.lower())}"


def _choose_gguf(source: Source, names: list[str], progress: Progress) -> ResolvedModel:
    def preview(folder: Path) -> Path:
        return source.preview(folder).fetch(names, progress) / names[0]

    return ResolvedModel(
        lambda: source.fetch(names, progress) / names[0], None if source.has(names) else preview
    )


def _choose_conversion(
    source: Source, output: Path, convert: Callable[[Source, Path], None]
) -> ResolvedModel:
    def fetch() -> Path:
        if not output.is_file():
            convert(source, output)
        return output

    def preview(folder: Path) -> Path:
        path = folder / source.name / output.name
        convert(source.preview(folder), path)
        return path

    return ResolvedModel(fetch, None if output.is_file() or source.has(source.files) else preview)


def with_source(reference: LocalReference | HubReference, use: Callable[[Source], T]) -> T:
    """Call `use` on the folder or repository; without a network, on what is cached of it."""
    if isinstance(reference, LocalReference):
        path = reference.path
        if not path.is_dir():
            raise ModelError(f"{path} is no checkpoint. Pass a folder of safetensors, or org/repo.")
        return use(LocalSource(path))

    from . import hub  # slow to import, and a start from the cache does without it

    try:
        repository = hub.Repository.open(reference)
    except hub.UnreachableError as unreachable:
        if (cached := hub.cached_repository(reference)) is None:
            raise
        try:
            return use(cached)
        except ModelError as error:
            raise ModelError(f"{unreachable} Its cached copy did not do: {error}") from error
    return use(repository)


def _pick_gguf(
    source: Source, reference: LocalReference | HubReference, may_choose: Callable[[str], bool]
) -> list[str]:
    """All parts of the GGUF that is asked for; none if a checkpoint is to be converted instead."""
    tag, inside = reference.tag, reference.inside
    files = [name for name in source.files if not inside or f"{name}/".startswith(f"{inside}/")]
    if inside and not files:
        raise ModelError(f"{source.name} has no {inside}. Check the address.")
    models = list(filter(may_choose, ggufs_among(files)))
    convertible = not models or (tag and tag.lower() in TYPES and not tagged(models, tag))
    if convertible and is_checkpoint(files):
        return []
    if not models:
        if side_files := ggufs_among(files):
            raise ModelError(
                f"{source.name} offers only side files there, such as {side_files[0]}: a draft "
                "head, a vision projector or an imatrix. Pass the GGUF of the model itself."
            )
        raise not_a_checkpoint(f"{source.name}/{inside}".removesuffix("/"), files)
    names = part_names(
        choose(models, tag, source.name, first_wins=isinstance(reference, HubReference))
    )
    if missing := [name for name in names if name not in source.files]:
        raise ModelError(f"{source.name} lacks the part {missing[0]}. Get all parts of the model.")
    return names


def _conversion_type(source: Source, tag: str | None) -> str:
    if tag and tag.lower() not in TYPES:
        raise ModelError(
            f"{source.name} holds safetensors, which convert to {', '.join(TYPES).upper()} but "
            f"not to {tag}. Ask for one of those, or name a GGUF repository."
        )
    return (tag or DEFAULT_TYPE).lower()


def _read_pin(pin: Path) -> Path | None:
    with suppress(OSError):
        path = Path(os.fsdecode(pin.read_bytes()))
        if all((path.parent / name).is_file() for name in part_names(path.name)):
            return path
    return None


def choose_model(
    model: str | Path | None, cache_dir: Path, progress: Progress, as_draft: bool = False
) -> ResolvedModel:
    """The GGUF that MODEL names. Blocks, but downloads nothing yet."""
    return locate(model, cache_dir, progress, partial(convert_source, RECIPES), as_draft)


def open_without_downloading(choice: ResolvedModel) -> GGUFFile:
    """The file if it is at hand, or else a preview that has only its header. Blocks."""
    if not choice.preview:
        return GGUFFile.open(choice.fetch())
    with TemporaryDirectory(prefix="layershift-") as folder:
        file = GGUFFile.open(choice.preview(Path(folder)))
    file.path, file.has_weights = file.path.relative_to(folder), False
    return file


def convert(source: str, output: Path, type: str = "q8_0", progress: Progress = silent) -> None:
    """Write a hub repository or a folder of safetensors as a GGUF. Blocks."""
    type, output = parse_type(type), expand(output)
    with_source(
        parse_reference(source),
        lambda found: convert_source(RECIPES, found, output, type, progress),
    )
