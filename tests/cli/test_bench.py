import asyncio
import json
import random
import socket

from layershift.cli.bench import ReplyTiming, connect, natural_text
from tests.cli.harness import failure, run
from tests.web.harness import run_server


def test_the_first_token_counts_as_the_prompts():
    timed = ReplyTiming(prompt_tokens=100, tokens=11, first=0.5, last=2.5)
    assert (timed.prefill, timed.decode) == (200, 5)


def test_prompts_are_prose_and_differ_from_their_start(monkeypatch):
    monkeypatch.setattr("layershift.cli.bench.random", random.Random(0))
    prompts = [natural_text(2000).split() for _ in range(10)]
    assert len({tuple(words[:4]) for words in prompts}) == 10
    for words in prompts:
        assert len(words) == 2000 and len(set(words)) > 400 and words.count("the") > 50


async def test_a_prompt_has_about_the_length_asked_for(monkeypatch):
    monkeypatch.setattr("layershift.cli.bench.random", random.Random(0))
    async with run_server() as server, connect(f"127.0.0.1:{server.port}/v1/") as bench:
        timed = await bench.complete(1000, 5)
    assert timed.tokens == 5
    assert 650 < timed.prompt_tokens < 1350


async def test_it_prints_a_table_or_json_and_passes_on_a_refusal():
    async with run_server() as server:
        flags = "bench", "--url", server.url, "-n", 200, "-r", 2, "--streams", 3
        table = await asyncio.to_thread(run, *flags)
        found = json.loads((await asyncio.to_thread(run, *flags, "--json")).stdout)
        refused = await asyncio.to_thread(run, *flags, "-p", 20_000)
    assert "3 streams together" in table.stdout
    assert len(found["rounds"]) == 2
    assert min(found["prefill"], found["concurrent"], found["first_token_ms"]) > 0
    assert "> 4096 maximum" in failure(refused, 1)


def test_a_server_that_is_not_there_is_one_line():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = run("bench", "--url", f"http://127.0.0.1:{unheard.getsockname()[1]}")
    assert "Check --url" in failure(result, 1)
