"""The two ways to get a GGUF: by MODEL's name, and by converting a checkpoint."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ..core.progress import Progress, silent
from ..files.conversion import convert_source, parse_type
from ..files.gguf_file import GGUFFile
from ..files.locate import Choice, locate, with_source
from ..files.reference import expand, parse_reference
from .recipes import RECIPES


def choose_model(
    model: str | Path | None, cache_dir: Path, progress: Progress, as_draft: bool = False
) -> Choice:
    """The GGUF that MODEL names. Blocks, but downloads nothing yet."""
    return locate(model, cache_dir, progress, partial(convert_source, RECIPES), as_draft)


def open_without_downloading(choice: Choice) -> GGUFFile:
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
