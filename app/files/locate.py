"""Resolves MODEL to a GGUF file on this machine, downloading and converting as needed."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..core.errors import ModelError
from ..core.progress import Progress
from .atomic import atomically
from .choice import choose, ggufs_among, is_eligible, tagged
from .conversion import TYPES, is_checkpoint, not_a_checkpoint
from .reference import Local, Remote, expand, parse_reference
from .source import Folder, Source, digest
from .split import part_names

DEFAULT_MODEL = Remote("HuggingFaceTB/SmolLM2-135M-Instruct", "Q8_0")
DEFAULT_TYPE = "q8_0"
CONVERSION_VERSION = 1  # raise it when cached conversions must be made again

# Source, output, type, progress. It is passed in, since the recipes belong to the architectures.
Convert = Callable[[Source, Path, str, Progress], None]
T = TypeVar("T")


class Choice(NamedTuple):
    """A model that has been chosen, and can be opened before it is downloaded."""

    fetch: Callable[[], Path]  # downloads and converts as needed, and gives the first part
    preview: Callable[[Path], Path] | None = None  # writes its headers there; None if it is at hand


def locate(
    model: str | Path | None,
    cache_dir: Path,
    progress: Progress,
    convert: Convert,
    as_draft: bool = False,
) -> Choice:
    """Choose the file that MODEL names. Blocks, as the result's functions do."""
    reference = DEFAULT_MODEL if model is None else parse_reference(model)
    cache = expand(cache_dir).absolute() / "models"
    may_choose = partial(is_eligible, tag=reference.tag, inside=reference.inside, as_draft=as_draft)

    def resolve(source: Source) -> Choice:
        if names := _pick_gguf(source, reference, may_choose):
            return _choose_gguf(source, names, progress)
        type = _conversion_type(source, reference.tag)
        version = f"{source.version}-v{CONVERSION_VERSION}"
        output = cache / version / f"{source.title}-{type.upper()}.gguf"
        return _choose_conversion(source, output, lambda of, to: convert(of, to, type, progress))

    if isinstance(reference, Local):
        path = reference.path
        return with_source(reference, resolve) if path.is_dir() else Choice(lambda: path)

    # A name keeps the file that it first gave, so later starts never wait on the network.
    key = digest(f"{reference}{CONVERSION_VERSION}".lower())
    pin = cache / "pins" / f"{reference.repo.replace('/', '--')}-{key}"
    if (pinned := _read_pin(pin)) and (pinned.is_relative_to(cache) or may_choose(pinned.name)):
        return Choice(lambda: pinned)
    chosen = with_source(reference, resolve)

    def fetch_and_pin() -> Path:
        path = chosen.fetch()
        with suppress(ModelError), atomically(pin) as draft:  # a read-only cache costs a request
            draft.write_bytes(os.fsencode(path.absolute()))
        return path

    return chosen._replace(fetch=fetch_and_pin)


def _choose_gguf(source: Source, names: list[str], progress: Progress) -> Choice:
    def preview(folder: Path) -> Path:
        return source.preview(folder).fetch(names, progress) / names[0]

    return Choice(
        lambda: source.fetch(names, progress) / names[0], None if source.has(names) else preview
    )


def _choose_conversion(
    source: Source, output: Path, convert: Callable[[Source, Path], None]
) -> Choice:
    def fetch() -> Path:
        if not output.is_file():
            convert(source, output)
        return output

    def preview(folder: Path) -> Path:
        path = folder / source.name / output.name
        convert(source.preview(folder), path)
        return path

    return Choice(fetch, None if output.is_file() or source.has(source.files) else preview)


def with_source(reference: Local | Remote, use: Callable[[Source], T]) -> T:
    """Call `use` on the folder or repository; without a network, on what is cached of it."""
    if isinstance(reference, Local):
        path = reference.path
        if not path.is_dir():
            raise ModelError(f"{path} is no checkpoint. Pass a folder of safetensors, or org/repo.")
        return use(Folder(path))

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
    source: Source, reference: Local | Remote, may_choose: Callable[[str], bool]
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
    names = part_names(choose(models, tag, source.name, first_wins=isinstance(reference, Remote)))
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
