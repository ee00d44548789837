"""Anthropic's Messages, through its own package."""

import json

import anthropic
import pydantic
import pytest

from layershift.core.errors import EngineError
from layershift.web import generation
from tests.web.harness import GREEDY, HELLO, Gate
from tests.web.scripted import (
    CITIES,
    CITY,
    FUNCTION,
    TOOL,
    TWO_CALLS,
    TWO_CALLS_TURN,
    outline,
    read_events,
)

ROUTE = "/v1/messages"
WEATHER = {"name": "weather", "description": FUNCTION["description"], "input_schema": CITY}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
THINK = {"type": "enabled", "budget_tokens": 1024}
ASK = {"model": "any", "messages": HELLO, "max_tokens": 300}
EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)


@pytest.fixture
def server(scripted_server):
    return scripted_server


@pytest.fixture
async def claude(server):
    async with anthropic.AsyncAnthropic(base_url=server.url, api_key="-", max_retries=0) as client:
        yield client


def gist(message):
    blocks = [
        b.model_dump(exclude={"id", "parsed_output"}, exclude_none=True) for b in message.content
    ]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


async def both_ways(claude, **options):
    whole = await claude.messages.create(**ASK | options)
    anthropic.types.Message.model_validate(whole.to_dict())
    async with claude.messages.stream(**ASK | options) as stream:
        assert gist(await stream.get_final_message()) == gist(whole)
    return whole


@pytest.mark.parametrize("bytewise", [False, True])
async def test_thinking_text_and_two_calls(claude, script, bytewise):
    script.reply, script.bytewise = TWO_CALLS, bytewise
    message = await both_ways(claude, tools=[WEATHER], thinking=THINK)
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text) == ("Two cities.", "Looking.")
    assert [(call.name, call.input) for call in calls] == [("weather", city) for city in CITIES]
    assert message.stop_reason == "tool_use"


async def test_the_events_of_a_stream(server, script):
    script.reply = TWO_CALLS
    sent = await read_events(server, ROUTE, ASK | {"tools": [WEATHER], "thinking": THINK})
    sent = [event for event in sent if event["type"] != "ping"]
    for event in sent:
        EVENT.validate_python(event)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert outline(sent) == ["message_start", *block * 4, "message_delta", "message_stop"]


async def test_an_agents_request_makes_the_prompt_of_the_same_chat(server, claude, script):
    script.reply = TWO_CALLS
    first = await claude.messages.create(**ASK, tools=[WEATHER], thinking=THINK)
    ids = [block.id for block in first.content[2:]]
    cache = {"cache_control": {"type": "ephemeral"}}
    results = [
        {
            "type": "tool_result",
            "tool_use_id": ids[0],
            "content": [{"type": "text", "text": "Sun"}],
        },
        {"type": "tool_result", "tool_use_id": ids[1], "content": "No", "is_error": True},
        {"type": "text", "text": "Go on.", **cache},
    ]
    script.reply = "Done."
    usages = []
    for turn in range(2):
        billing = f"x-anthropic-billing-header: cc_version=2; cch={turn};"
        reply = await claude.beta.messages.create(
            model="claude",
            max_tokens=32000,
            timeout=600,
            betas=["interleaved-thinking-2025-05-14"],
            system=[{"type": "text", "text": text, **cache} for text in (billing, "One.", "Two.")],
            messages=[
                *HELLO,
                {"role": "assistant", "content": first.content},
                {"role": "user", "content": results},
                {"role": "system", "content": "Be brief."},
            ],
            tools=[WEATHER | cache, SEARCH],
            thinking={"type": "adaptive"},
            metadata={"user_id": "me"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )
        usages.append(reply.usage)
    calls = [
        {"id": id, "function": {"name": "weather", "arguments": city}}
        for id, city in zip(ids, CITIES, strict=True)
    ]
    chat = [
        {"role": "system", "content": "One.\n\nTwo."},
        *HELLO,
        TWO_CALLS_TURN | {"tool_calls": calls},
        {"role": "tool", "content": "Sun"},
        {"role": "tool", "content": "Error: No"},
        {"role": "user", "content": "Go on.\n\nBe brief."},
    ]
    _, expected = await server.post("/apply-template", {"messages": chat, "tools": [TOOL]})
    assert script.prompt.removeprefix("<bos>") == expected["prompt"]
    length = len(script.requests[-1].prompt)
    assert (usages[1].input_tokens, usages[1].cache_read_input_tokens) == (1, length - 1)


async def test_a_stream_and_the_count_agree_on_the_prompt(claude, script):
    script.reply = "Hi."
    asked = {"model": "any", "messages": HELLO, "system": "Be brief.", "tools": [WEATHER]}
    count = (await claude.messages.count_tokens(**asked)).input_tokens
    for cached in (0, count - 1):
        async with claude.messages.stream(**asked, max_tokens=9) as stream:
            usage = (await stream.get_final_message()).usage
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (count - cached, cached)


async def test_a_prompt_over_the_context_can_be_counted(claude):
    messages = [{"role": "user", "content": "~" * 70_000}]
    assert (
        await claude.messages.count_tokens(model="any", messages=messages)
    ).input_tokens > 70_000


async def test_each_way_to_end(claude, script):
    script.reply, script.bytewise = "One, two.", True
    for options, expected in (
        ({}, ("One, two.", "end_turn", None)),
        ({"stop_sequences": ["x", ", t"]}, ("One", "stop_sequence", ", t")),
        ({"stop_sequences": ["One"]}, ("", "stop_sequence", "One")),
        ({"max_tokens": 2}, ("On", "max_tokens", None)),
    ):
        message = await both_ways(claude, **options)
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


async def test_a_call_that_is_cut_short_is_not_one_to_run(claude, script):
    script.reply, script.bytewise = TWO_CALLS, True
    limit = TWO_CALLS.index("slo")
    message = await both_ways(claude, tools=[WEATHER], thinking=THINK, max_tokens=limit)
    assert message.stop_reason == "max_tokens"


async def test_a_prefill_is_continued(claude, script):
    script.reply = " time."
    message = await both_ways(claude, messages=[*HELLO, {"role": "assistant", "content": "Once a"}])
    assert script.prompt.endswith("Once a")
    assert message.content[0].text == " time."


async def test_random_weights_keep_to_a_forced_tool_and_a_format(claude):
    greedy = {"extra_body": {"temperature": 0}}
    for choice in ({"type": "any"}, {"type": "tool", "name": "weather"}):
        choice["disable_parallel_tool_use"] = True
        (call,) = (await both_ways(claude, tools=[WEATHER], tool_choice=choice, **greedy)).content
        assert call.input in CITIES
    config = {"format": {"type": "json_schema", "schema": CITY}}
    (text,) = (await both_ways(claude, output_config=config, **greedy)).content
    assert json.loads(text.text) in CITIES


async def test_refusals_name_their_cause_in_anthropics_envelope(server, claude):
    def said(*blocks):
        return {"messages": [{"role": "user", "content": list(blocks)}]}

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    for fields, named in (
        (said(image), "image"),
        (said({"type": "tool_result", "tool_use_id": "lost"}), "lost"),
        (said({"type": "tool_use", "id": "a", "name": "f"}), "misplaced"),
        (said(), "empty"),
        ({"tools": [SEARCH]}, "web_search"),
        ({"tools": [WEATHER, SEARCH], "tool_choice": SEARCH | {"type": "tool"}}, "built-in"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "other"),
        ({"stop_sequences": [1]}, "stop_sequences"),
        ({"extra_body": {"mcp_servers": [{}]}}, "mcp_servers"),
    ):
        with pytest.raises(anthropic.BadRequestError, match=named) as refusal:
            await claude.messages.create(**ASK | fields)
        assert refusal.value.body["type"] == "error"
        assert refusal.value.body["error"].keys() == {"message", "type", "code"}
    assert (await server.get(ROUTE))[1]["type"] == "error"


async def test_a_failure_midway_reaches_the_client(server, claude):
    gate = Gate(server.engine)
    gate.failure = EngineError("The step failed.")
    gate.opened.set()
    with pytest.raises(anthropic.APIStatusError, match=r"The step failed.*api_error"):
        async with claude.messages.stream(**ASK) as stream:
            await stream.until_done()


@pytest.mark.parametrize(
    ("route", "sign"),
    [
        (ROUTE, b"event: ping\n"),
        ("/v1/responses", b"event: response.in_progress\n"),
        ("/v1/chat/completions", b":\n"),
    ],
)
async def test_a_silent_stream_sends_keepalives(server, monkeypatch, route, sign):
    monkeypatch.setattr(generation, "KEEPALIVE_SECONDS", 0.01)
    gate = Gate(server.engine)
    body = {"messages": HELLO, "input": "Hi", "max_output_tokens": 24, "stream": True, **GREEDY}
    async with server.http.post(route, json=body) as response:
        for _ in range(2):
            while (line := await response.content.readline()) != sign:
                assert line
        gate.opened.set()
        await response.read()
    assert (gate.finished, gate.abandoned) == (1, 0)
