"""`layershift convert`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from .llama_cpp_flags import UsageError

TYPES = ("f16", "bf16", "q8_0")


def convert(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="A folder of safetensors, or org/repo on the Hugging Face hub."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "--outfile", "-o", metavar="FILE", help="The GGUF to write.")
    ],
    weight_type: Annotated[
        str,
        typer.Option("--type", "--outtype", metavar="|".join(TYPES), help="The matrices' type."),
    ] = "q8_0",
) -> None:
    """Convert safetensors to a GGUF that llama.cpp also opens."""
    if weight_type.lower() not in TYPES:
        raise UsageError(f"--type must be one of {', '.join(TYPES)}, not {weight_type!r}.")

    from ..model_io import resolve
    from .terminal import Terminal

    # SIGTERM unwinds as Ctrl-C does, so that the half-written file is removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    output = output.expanduser()
    with Terminal() as terminal:
        resolve.convert(source, output, type=weight_type.lower(), progress=terminal.progress)
        terminal.clear_bars()
        terminal.say(f"Wrote {output} ({output.stat().st_size / 2**20:,.1f} MiB)")
