"""`layershift bench`: time any OpenAI-compatible server from the client's side."""

import asyncio
import json
import random
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import aiohttp

from ..core.errors import LayershiftError
from .args import BenchFlags
from .values import parse_key, parse_url

_SHORT_PROMPT = 8
_SAMPLE_WORDS = 128


def run(flags: BenchFlags) -> None:
    key = parse_key("--api-key", flags.api_key)
    prompt_tokens, tokens, streams = flags.prompt_tokens, flags.tokens, flags.streams

    async def measure() -> list[dict[str, float | None]]:
        async with connect(flags.url, flags.model, key) as bench:
            return [await bench.round(prompt_tokens, tokens, streams) for _ in range(flags.rounds)]

    results = asyncio.run(measure())
    figures = {name: [x for result in results if (x := result[name])] for name in results[0]}
    medians = {name: median(found) if found else None for name, found in figures.items()}
    if flags.as_json:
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


@cache
def _prose() -> list[str]:
    """The words of Python's language reference, which every install has, without code or tables."""
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    sentences = (part for part in paragraphs if re.fullmatch(r"[A-Z][^|]{150,}\.", part))
    return re.sub(r'["*“”]', "", " ".join(sentences)).split()


def natural_text(words: int) -> str:
    """Prose from a random place, so that no prefix cache has it.

    Random words would use fewer of a mixture's experts, and so overstate its prefill.
    """
    prose = _prose()
    start = random.randrange(len(prose))
    return " ".join(prose[(start + index) % len(prose)] for index in range(words))


@dataclass(frozen=True)
class ReplyTiming:
    prompt_tokens: int
    tokens: int
    first: float  # seconds from sending to the first token
    last: float

    @property
    def prefill(self) -> float:
        return self.prompt_tokens / self.first

    @property
    def decode(self) -> float | None:
        """Tokens a second after the first token, or None if the reply came in one piece."""
        return (self.tokens - 1) / (self.last - self.first) if self.last > self.first else None


class Benchmark:
    """Times streamed completions of natural text, with the prefix cache off."""

    def __init__(self, http: aiohttp.ClientSession, url: str, model: str) -> None:
        self._http, self._url, self._model = http, url, model
        self._tokens_per_word = 1.0

    async def warm_up(self) -> None:
        """Send a first request, and learn from it how many tokens a word takes."""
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

    async def complete(self, prompt_tokens: int, tokens: int) -> ReplyTiming:
        words = max(1, round((prompt_tokens - 1) / self._tokens_per_word))
        body = {
            "model": self._model,
            "prompt": natural_text(words),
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
            usage.get("prompt_tokens", words),
            usage.get("completion_tokens", len(arrivals)),
        )
        return ReplyTiming(*counts, arrivals[0], arrivals[-1])


@asynccontextmanager
async def connect(
    url: str, model: str | None = None, key: str | None = None
) -> AsyncIterator[Benchmark]:
    url = f"{parse_url(url)}/v1"
    try:
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
        ) as http:
            bench = Benchmark(http, url, model or await _first_model(http, url))
            await bench.warm_up()
            yield bench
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
