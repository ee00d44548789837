"""`layershift bench`."""

import asyncio
import json
from statistics import median
from typing import Annotated, Any

import typer

from . import flags
from .settings import key_of


def count(*names: str, help: str, least: int = 1) -> Any:
    return typer.Option(*names, metavar="N", help=help, min=least)


def bench(
    url: Annotated[
        str, typer.Option(help="Any OpenAI-compatible server.")
    ] = "http://127.0.0.1:8080",
    model: Annotated[str | None, typer.Option(help="Default: the first that it lists.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar=["LAYERSHIFT_API_KEY", "LLAMA_API_KEY"])
    ] = None,
    prompt_tokens: Annotated[int, count("--prompt-tokens", "-p", help="For prefill.")] = 512,
    tokens: Annotated[int, count("--tokens", "-n", help="In each reply.", least=2)] = 64,
    streams: Annotated[int, count("--streams", help="Replies at once.")] = 8,
    rounds: Annotated[int, count("--rounds", "-r", help="How often to measure.")] = 3,
    as_json: flags.AsJson = False,
) -> None:
    """Measure a server's prefill, decode and concurrent speed, by the client's clock."""
    from .stopwatch import connect

    key = key_of("--api-key", api_key)

    async def measure() -> list[dict[str, float | None]]:
        async with connect(url, model, key) as stopwatch:
            return [await stopwatch.round(prompt_tokens, tokens, streams) for _ in range(rounds)]

    results = asyncio.run(measure())
    figures = {name: [x for result in results if (x := result[name])] for name in results[0]}
    medians = {name: median(found) if found else None for name, found in figures.items()}
    if as_json:
        print(json.dumps({**medians, "rounds": results}, indent=2))
        return
    for name, label, unit in (
        ("prefill", f"Prefill of {prompt_tokens} tokens", "tokens/s"),
        ("decode", "Decode, one stream", "tokens/s"),
        ("decode_after_prompt", f"Decode after {prompt_tokens} tokens", "tokens/s"),
        ("concurrent", f"{streams} streams together", "tokens/s"),
        ("first_token_ms", "First token, short prompt", "ms"),
        ("first_token_after_prompt_ms", f"First token after {prompt_tokens} tokens", "ms"),
    ):
        if found := figures[name]:
            spread = f"({min(found):.1f} to {max(found):.1f})"
            print(f"{label:<32}{median(found):>10.1f} {unit:<9}{spread}")
        else:
            print(f"{label:<32}   unknown: the reply came in one piece")
