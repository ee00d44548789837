"""Grammars, calls and stop strings on running models."""

import asyncio
import json
import threading

import jsonschema
import pytest

from benchmarks.models import model_file
from layershift import Engine
from layershift.core.errors import EngineError, RequestError
from layershift.core.request import MAX_STOP_CHARACTERS, Chunk, Request
from layershift.sampling.output import StopFinder
from layershift.text import template_renderer
from layershift.text.grammar import compiler
from tests.support import DATA, pages_in_use, reply_ids
from tests.text.families import bytewise, prepare, processed
from tests.text.test_template_renderer import FOREVER
from tests.text.vocabularies import tokenizer_of

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "dög"]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "The city's name"}},
        "required": ["city"],
    },
}


async def whole(chunks):
    return Chunk.join([chunk async for chunk in chunks])


@pytest.mark.parametrize("model", ["llama", "gemma3"])
async def test_random_models_keep_to_schemas_split_and_among_free_requests(model):
    tools = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
    call = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    settings = {"devices": ["cpu", "cpu"], "boundaries": [1], "parallel": 8, "threads": 1}
    async with Engine.open(DATA / f"{model}.gguf", context=4096, **settings) as engine:
        alone = await reply_ids(engine, "Hello")
        answer_alone = await whole(engine.chat(HELLO, response_format=FORMAT, seed=0))
        free, called, *answers = await asyncio.gather(
            reply_ids(engine, "Hello"),
            whole(engine.chat(HELLO, seed=1, **call)),
            *(whole(engine.chat(HELLO, response_format=FORMAT, seed=seed)) for seed in range(3)),
            whole(engine.complete("Hello", response_format=FORMAT, temperature=0)),
        )
        assert free == alone
        assert answers[0].text == answer_alone.text
        for answer in answers:
            assert answer.finish_reason == "stop"
            jsonschema.validate(json.loads(answer.text), SCHEMA)
        (made,) = called.tool_calls
        assert (called.text, made.name, called.finish_reason) == ("", "add", "tool_calls")
        jsonschema.validate(json.loads(made.arguments), SCHEMA)
        assert pages_in_use(engine) == 0


@pytest.mark.parametrize(
    ("count", "stop", "expected"),
    [(3, (), ("a\ufffd", "length", None)), (9, ("😀b", "x"), ("a", "stop", "😀b"))],
)
def test_a_reply_may_end_inside_a_character_or_at_a_stop_string(count, stop, expected):
    tokenizer = tokenizer_of()
    ids = bytewise(tokenizer, tokenizer.encode("a😀bcde"))[:count]
    joined = Chunk.join(processed(Request((0,), stop=stop), tokenizer, ids, count))
    assert (joined.text, joined.finish_reason, joined.stop) == expected


def test_many_long_stop_strings_that_nearly_match():
    stops = ["a" * (MAX_STOP_CHARACTERS // 16 - 3) + f"{n:03}" for n in range(240, 256)]
    finder = StopFinder(Request((0,), stop=tuple(stops)).stop)
    shown = "".join(map(finder.push, ["aaaa"] * 2000 + ["25", "5b"]))
    assert (shown + finder.found) == "a" * 8000 + "255"
    assert finder.found == stops[-1]
    with pytest.raises(RequestError, match="characters in all"):
        Request((0,), stop=(*stops, "a"))


@pytest.mark.slow
async def test_granite_calls_a_tool_and_uses_its_result(llama_cpp):
    question = [{"role": "user", "content": "What is the weather in Paris right now?"}]
    options = {"tools": [{"type": "function", "function": WEATHER}], "temperature": 0}
    async with Engine.open(
        model_file("granite-1b-a400m:Q4_K_M", llama_cpp), context=2048
    ) as engine:
        for choice in "auto", "required":
            reply = await whole(engine.chat(question, tool_choice=choice, max_tokens=80, **options))
            assert (reply.text, reply.finish_reason) == ("", "tool_calls")
            (call,) = reply.tool_calls
            assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
        made = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        history = [
            *question,
            {"role": "assistant", "content": None, "tool_calls": [made]},
            {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23}'},
        ]
        assert "23" in (await whole(engine.chat(history, max_tokens=60, **options))).text


async def test_a_stream_goes_on_while_a_template_and_a_compiler_are_stuck(tmp_path, monkeypatch):
    file = tmp_path / "endless.jinja"
    file.write_text(FOREVER)
    release = threading.Event()
    monkeypatch.setattr(template_renderer, "RENDER_SECONDS", 600)
    monkeypatch.setattr(compiler, "_precheck", lambda source: release.wait())
    async with Engine.open(DATA / "llama.gguf", devices=["cpu"], chat_template_file=file) as engine:
        works = [prepare(engine.prompts, HELLO), engine.prompts.completions([""], FORMAT)]
        stuck = [asyncio.create_task(work) for work in works]
        try:
            assert len(await reply_ids(engine, "Hello", 200)) == 200
            assert not any(task.done() for task in stuck)
        finally:
            release.set()
        assert await stuck[1]
    with pytest.raises(EngineError, match="closed"):
        await stuck[0]
