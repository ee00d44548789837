"""`layershift chat`."""

from typing import Annotated

import typer

from .settings import key_of


def chat(
    url: Annotated[
        str, typer.Option(help="A running layershift server.")
    ] = "http://127.0.0.1:8080",
    api_key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            envvar=["LAYERSHIFT_API_KEY", "LLAMA_API_KEY"],
            help="The API key, or the admin key for /resize and /balance.",
        ),
    ] = None,
) -> None:
    """Chat with a running server. Ctrl-C stops a reply, and Ctrl-D leaves."""
    from .talk import talk

    talk(url, key_of("--api-key", api_key))
