"""The `layershift` command. Commands import torch only once they run, so `--help` is quick."""

import sys
from typing import Annotated, NoReturn

import typer

from ..core.errors import LayershiftError
from .bench import bench
from .chat import chat
from .check_store import check_store
from .convert import convert
from .doctor import doctor
from .llama_cpp_flags import LlamaCppCommand
from .plan import plan
from .serve import serve

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(
    cls=LlamaCppCommand,
    epilog="Each flag can also be set in the environment: --cache-dir as LAYERSHIFT_CACHE_DIR.",
)(serve)
app.command()(chat)
app.command(cls=LlamaCppCommand)(plan)
app.command()(convert)
app.command()(bench)
app.command()(doctor)
app.command()(check_store)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("layershift", version("layershift"))
        raise typer.Exit


@app.callback()
def layershift(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Serve a GGUF model across mismatched devices, and move its layers while it runs."""


def _fail(message: str, status: int) -> NoReturn:
    print("layershift:", *message.splitlines(), file=sys.stderr)
    sys.exit(status)


def main() -> NoReturn:
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="layershift", standalone_mode=False)
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except (LayershiftError, OSError) as error:
        _fail(str(error), 1)
    sys.exit(status)


if __name__ == "__main__":
    main()
