"""`layershift bench`.

Timing an OpenAI-compatible server from outside.
"""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from statistics import median
from typing import Annotated, Any

import aiohttp
import typer

from ..core.errors import LayershiftError
from . import args
from .args import key_of, url_of

_WORDS = (
    *("the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "was", "with", "be", "by"),
    *("on", "not", "he", "this", "are", "or", "his", "from", "at", "which", "but", "have", "an"),
)
_SHORT_PROMPT = 8
_SAMPLE_WORDS = 32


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
    as_json: args.AsJson = False,
) -> None:
    """Measure a server's prefill, decode and concurrent speed, by the client's clock."""
    pass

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


@dataclass(frozen=True)
class Timed:
    prompt_tokens: int
    tokens: int
    first: float  # seconds from sending to the first token
    last: float

    @property
    def prefill(self) -> float:
        return self.prompt_tokens / self.first

    @property
    def decode(self) -> float | None:
        """None if the reply came in one piece."""
        return (self.tokens - 1) / (self.last - self.first) if self.last > self.first else None


class Benchmark:
    def __init__(self, http: aiohttp.ClientSession, url: str, model: str) -> None:
        self._http, self._url, self._model = http, url, model
        self._tokens_per_word = 1.0

    async def warm_up(self) -> None:
        """It also learns how many words make a token."""
        timed = await self.complete(_SAMPLE_WORDS, 4)
        self._tokens_per_word = max(1, timed.prompt_tokens - 1) / (_SAMPLE_WORDS - 1)

    async def round(self, prompt_tokens: int, tokens: int, streams: int) -> dict[str, float | None]:
        short = await self.complete(_SHORT_PROMPT, tokens)
        long = await self.complete(prompt_tokens, tokens)
        return {
            "prefill": long.prefill,
            "decode": short.decode,
            "decode_after_prompt": long.decode,
            "concurrent": await self.concurrent(streams, tokens),
            "first_token_ms": 1000 * short.first,
            "first_token_after_prompt_ms": 1000 * long.first,
        }

    async def concurrent(self, streams: int, tokens: int) -> float:
        started = time.perf_counter()
        replies = await asyncio.gather(
            *(self.complete(_SHORT_PROMPT, tokens) for _ in range(streams))
        )
        return sum(reply.tokens for reply in replies) / (time.perf_counter() - started)

    async def complete(self, prompt_tokens: int, tokens: int) -> Timed:
        words = random.choices(_WORDS, k=max(1, round((prompt_tokens - 1) / self._tokens_per_word)))
        body = {
            "model": self._model,
            "prompt": " ".join(words),
            "max_tokens": tokens,
            "stream": True,
        }
        body |= {"temperature": 0, "ignore_eos": True, "cache_prompt": False}
        body |= {"stream_options": {"include_usage": True}}
        usage: dict[str, int] = {}
        started, arrivals = time.perf_counter(), []
        async with self._http.post(f"{self._url}/completions", json=body) as response:
            await _check(response)
            async for line in response.content:
                if line.startswith(b"data:") and b"[DONE]" not in line[:13]:
                    event = json.loads(line[5:])
                    if event.get("error"):
                        raise LayershiftError(f"{response.url} failed midway: {event['error']}")
                    if event.get("choices"):
                        arrivals.append(time.perf_counter() - started)
                    usage = event.get("usage") or usage
        if not arrivals:
            raise LayershiftError(f"{response.url} streamed no tokens. Is it OpenAI-compatible?")
        # Without usage, a word and an event each count as a token.
        counts = (
            usage.get("prompt_tokens", len(words)),
            usage.get("completion_tokens", len(arrivals)),
        )
        return Timed(*counts, arrivals[0], arrivals[-1])


@asynccontextmanager
async def connect(
    url: str, model: str | None = None, key: str | None = None
) -> AsyncIterator[Benchmark]:
    url = f"{url_of(url)}/v1"
    try:
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
        ) as http:
            stopwatch = Benchmark(http, url, model or await _first_model(http, url))
            await stopwatch.warm_up()
            yield stopwatch
    except (aiohttp.ClientError, ValueError) as error:
        raise LayershiftError(
            f"No OpenAI-compatible answer from {url} ({error}). Check --url."
        ) from error


async def _first_model(http: aiohttp.ClientSession, url: str) -> Any:
    async with http.get(f"{url}/models") as response:
        await _check(response)
        match await response.json(content_type=None):
            case {"data": [{"id": name}, *_]}:
                return name
    raise LayershiftError(f"{url} lists no model. Name one with --model.")


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise LayershiftError(
            f"{response.url} answered {response.status}: {await response.text():.300}"
        )
