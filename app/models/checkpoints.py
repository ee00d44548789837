"""The two ways to get a GGUF: by MODEL's name, and by converting a checkpoint."""

from functools import partial
from pathlib import Path

from ..core.progress import Progress, silent
from ..files.conversion import convert_source, parse_type
from ..files.locate import locate, with_source
from ..files.reference import expand, parse_reference
from .recipes import RECIPES


def find_model(model: str | Path | None, cache_dir: Path, progress: Progress) -> Path:
    """The GGUF that MODEL names, downloaded and converted if need be. Blocks."""
    return locate(model, cache_dir, progress, partial(convert_source, RECIPES))


def convert(source: str, output: Path, type: str = "q8_0", progress: Progress = silent) -> None:
    """Write a hub repository or a folder of safetensors as a GGUF. Blocks."""
    type, output = parse_type(type), expand(output)
    with_source(
        parse_reference(source),
        lambda found: convert_source(RECIPES, found, output, type, progress),
    )
