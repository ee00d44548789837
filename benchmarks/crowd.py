"""The soak's clients: what each kind of request does, and what it must get."""

import asyncio
import io
import json
import random
import socket
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from layershift import Engine

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
WORDS = ("the", "of", "and", "layer", "moves", "shard", "page", "é", "日本", "<|im_end|>", "\n")
STALL_SECONDS = 3
BAD = [
    (400, b"{"),
    (400, b"[" * 100_000),
    (400, b'{"prompt": "\xff"}'),
    (400, b'{"prompt": "a", "temperature": -1}'),
    (400, b'{"prompt": [99999]}'),
    (400, json.dumps({"prompt": [7] * 5000}).encode()),
    (400, json.dumps({"prompt": "a", "stop": ["x" * 10_000]}).encode()),
]
HUGE = [
    (400, json.dumps({"prompt": "many words " * 400_000}).encode()),
    (400, json.dumps({"prompt": [[]] * 1_000_000}).encode()),
    (413, b" " * (17 << 20)),
]


class QueueFullError(Exception):
    pass


@dataclass(frozen=True)
class Case:
    messages: list[dict[str, str]]
    tokens: list[int]
    options: dict[str, Any]
    answer: str


async def make_cases(model: Path, count: int) -> list[Case]:
    """The answers come from an engine of one shard, asked one at a time with no cache."""
    rng, cases = random.Random(0), []
    async with Engine.open(model, devices="cpu", threads=1, snapshot_disk=0) as engine:
        for seed in range(count):
            words = rng.choices(WORDS, k=rng.choice([3, 3, 10, 10, 30, 100]))
            messages = [{"role": "user", "content": f"{seed % 7} " + " ".join(words)}]
            options = {"seed": seed, "max_tokens": rng.randint(4, 24), "ignore_eos": True}
            chunks = engine.chat(messages, cache_prompt=False, **options)
            answer = "".join([chunk.text async for chunk in chunks])
            cases.append(Case(messages, await engine.encode_chat(messages), options, answer))
    return cases


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"expected {wanted!r:.200}, got {found!r:.200}")


async def check_status(response: aiohttp.ClientResponse, wanted: int = 200) -> None:
    if response.status == 429 and "Retry-After" in response.headers:
        raise QueueFullError
    expect(response.status, wanted)
    if wanted != 200:
        expect((await response.json())["error"]["code"], wanted)


async def streamed_text(response: aiohttp.ClientResponse) -> str:
    *events, done = (await response.read()).removesuffix(b"\n\n").split(b"\n\n")
    expect(done, b"data: [DONE]")
    events = [event for event in events if not event.startswith(b":")]  # signs of life
    deltas = (json.loads(event[6:])["choices"][0]["delta"] for event in events)
    return "".join(delta.get("content") or "" for delta in deltas)


class Crowd:
    def __init__(self, url: str, http: aiohttp.ClientSession, cases: list[Case]) -> None:
        self._url, self._http, self._cases = url, http, cases
        self._rng = random.Random(1)
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self._shares = {
            self.whole: 25,
            self.streamed: 25,
            self.choices: 10,
            self.over_a_socket: 10,
            self.leaving: 10,
            self.stalling: 3,
            self.never_reading: 0.2,
            self.bad: 10,
            self.huge: 0.3,
            self.resizing: 1.5,
            self.polling: 5,
        }

    async def run(self, requests: int, clients: int) -> None:
        kinds = iter(self._rng.choices(list(self._shares), list(self._shares.values()), k=requests))

        async def client() -> None:
            for kind in kinds:
                try:
                    await kind(self._rng.choice(self._cases))
                except QueueFullError:
                    self.outcomes["refused with 429"] += 1
                    await asyncio.sleep(1)
                except Exception as error:
                    self.faults[f"{kind.__name__}: {error!r}"] += 1
                else:
                    self.outcomes[kind.__name__] += 1

        await asyncio.gather(*(client() for _ in range(clients)))

    def _chat(self, case: Case, **fields: object) -> Any:
        return self._http.post(CHAT, json={"messages": case.messages, **case.options, **fields})

    async def whole(self, case: Case) -> None:
        async with self._chat(case) as response:
            await check_status(response)
            expect((await response.json())["choices"][0]["message"]["content"] or "", case.answer)

    async def streamed(self, case: Case, stall: float = 0) -> None:
        async with self._chat(case, stream=True) as response:
            await check_status(response)
            await asyncio.sleep(stall)
            expect(await streamed_text(response), case.answer)

    async def stalling(self, case: Case) -> None:
        await self.streamed(case, STALL_SECONDS)

    async def never_reading(self, case: Case) -> None:
        """It asks for more than the sockets' buffers hold."""
        fields = {"prompt": case.tokens, **case.options, "max_tokens": 200, "logprobs": 500}
        body = json.dumps(fields | {"stream": True}).encode()
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        loop = asyncio.get_running_loop()
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.setblocking(False)
            await loop.sock_connect(connection, ("127.0.0.1", urlsplit(self._url).port))
            await loop.sock_sendall(connection, head.encode() + b"\r\n\r\n" + body)
            await asyncio.sleep(2 * STALL_SECONDS)

    async def choices(self, case: Case) -> None:
        body = {"prompt": [case.tokens] * 2, "logprobs": 2, **case.options}
        async with self._http.post(COMPLETIONS, json=body) as response:
            await check_status(response)
            expect([each["text"] for each in (await response.json())["choices"]], [case.answer] * 2)

    async def over_a_socket(self, case: Case) -> None:
        async with self._http.ws_connect("/ws/chat") as chat:
            await chat.send_json({"type": "message", "messages": case.messages, **case.options})
            if cancels := self._rng.random() < 0.3:
                await chat.send_json({"type": "cancel"})
            text = ""
            while (frame := await chat.receive_json())["type"] == "token":
                text += frame["text"]
        if frame.get("code") == 429:
            raise QueueFullError
        expect((frame["type"], text), ("done", case.answer[: len(text) if cancels else None]))

    async def leaving(self, case: Case) -> None:
        """While it waits, in its prompt, or in its reply."""
        async with self._chat(case, stream=True, max_tokens=2000) as response:
            await check_status(response)
            if self._rng.random() < 0.5:
                await response.content.readline()
            else:
                await asyncio.sleep(self._rng.random() / 5)
            response.close()

    async def bad(self, case: Case, among: list[tuple[int, bytes]] = BAD) -> None:
        status, body = self._rng.choice(among)
        async with self._http.post(COMPLETIONS, data=io.BytesIO(body)) as response:
            await check_status(response, status)

    async def huge(self, case: Case) -> None:
        await self.bad(case, HUGE)

    async def resizing(self, case: Case) -> None:
        end = self._rng.randint(0, 6)
        async with self._http.post("/admin/resize", json={"boundaries": [end]}) as response:
            await check_status(response)
            expect((await response.json())["shards"][0]["end"], end)

    async def polling(self, case: Case) -> None:
        route = self._rng.choice(["/health", "/metrics", "/admin/shards", "/v1/models"])
        async with self._http.get(route) as response:
            await check_status(response)
            await response.read()
