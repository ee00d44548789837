"""Tools, reasoning and constrained replies on OpenAI's chat and completions, and on the socket."""

import json

import jsonschema
import pytest

from tests.web.harness import GREEDY, HELLO, Gate, run_server
from tests.web.scripted import CITIES, CITY, TOOL, TWO_CALLS, thought

CHAT = "/v1/chat/completions"
ASK = {"model": "any", "messages": HELLO}


@pytest.fixture
def server(scripted_server):
    return scripted_server


async def both_ways(client, **options):
    """The whole reply's choice, after checking that the stream helper rebuilds it."""
    (whole,) = (await client.chat.completions.create(**ASK | options)).choices
    async with client.chat.completions.stream(**ASK | options) as stream:
        async for _ in stream:
            pass
        (streamed,) = stream.current_completion_snapshot.choices
    assert gist(streamed) == gist(whole)
    assert [call.index for call in streamed.message.tool_calls or []] == [
        *range(len(whole.message.tool_calls or []))
    ]
    return whole


def gist(choice):
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []]
    reasoning = getattr(message, "reasoning_content", "")
    return reasoning, message.content or "", calls, choice.finish_reason


@pytest.mark.parametrize("bytewise", [False, True])
async def test_two_calls_in_one_reply(client, script, bytewise):
    script.reply, script.bytewise = TWO_CALLS, bytewise
    choice = await both_ways(client, tools=[TOOL])
    calls = [("weather", city) for city in CITIES]
    assert gist(choice) == ("Two cities.", "Looking.", calls, "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == 2


@pytest.mark.parametrize("bytewise", [False, True])
async def test_a_tool_tag_inside_reasoning_is_only_a_mention(client, script, bytewise):
    script.reply, script.bytewise = thought("No <tool_call> needed.") + "Hi.", bytewise
    choice = await both_ways(client, tools=[TOOL])
    assert gist(choice) == ("No <tool_call> needed.", "Hi.", [], "stop")


async def test_a_stop_string_cut_at_every_byte_does_not_leak(client, script):
    script.reply, script.bytewise = "Sø far, søn. Never.", True
    assert gist(await both_ways(client, stop="søn")) == ("", "Sø far, ", [], "stop")


async def test_the_limit_may_fall_inside_a_character(client, script):
    script.reply, script.bytewise = "a語b", True
    texts = [(await both_ways(client, max_tokens=n)).message.content for n in range(1, 6)]
    assert texts == ["a", "a\ufffd", "a\ufffd", "a語", "a語b"]


async def test_reasoning_is_counted_and_can_be_turned_off(client, script):
    script.reply = thought("Hm, well.") + "Hi."
    usage = (await client.chat.completions.create(**ASK)).usage
    assert 0 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens
    assert script.prompt.endswith("assistant\n")
    await client.chat.completions.create(**ASK, reasoning_effort="none")
    assert script.prompt.endswith("</think>\n\n")


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
async def test_random_weights_make_a_valid_call_when_they_must(client, choice):
    options = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
    reply = await both_ways(client, tools=[TOOL], temperature=0, max_tokens=300, **options)
    _, _, ((name, arguments),), reason = gist(reply)
    assert (name, reason) == ("weather", "tool_calls")
    assert arguments in CITIES


@pytest.mark.parametrize("route", [CHAT, "/v1/completions"])
async def test_each_way_to_constrain_a_reply(server, route):
    async def texts(**fields):
        body = {"messages": HELLO, "prompt": "Hi", "reasoning_effort": "none", "n": 2, "seed": 1}
        status, reply = await server.post(route, body | {"max_tokens": 300} | fields)
        assert status == 200, reply
        return [c["message"]["content"] if route == CHAT else c["text"] for c in reply["choices"]]

    named = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    for text in await texts(response_format=named) + await texts(json_schema=CITY):
        jsonschema.validate(json.loads(text), CITY)
    assert set(await texts(grammar='root ::= "yes" | "no"')) <= {"yes", "no"}


async def test_a_final_message_can_be_continued(client, script):
    script.reply = " time."
    messages = [*HELLO, {"role": "assistant", "content": "Once upon a"}]
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    choice = await both_ways(client, messages=messages, extra_body=extra)
    assert script.prompt.endswith("Once upon a")
    assert choice.message.content == " time."


async def test_the_socket_sends_reasoning_and_remembers_it(chat, script):
    script.reply = thought("Hm, well.") + "Hi."
    for _ in range(2):
        await chat.send_json({"type": "message", "content": "Hello"})
        heard = {"reasoning": "", "token": ""}
        while (frame := await chat.receive_json())["type"] != "done":
            heard[frame["type"]] += frame["text"]
        assert heard == {"reasoning": "Hm, well.", "token": "Hi."}
    assert script.reply in script.prompt
    await chat.send_json({"type": "message", "content": "Hello", "tools": [TOOL]})
    assert "`tools`" in (await chat.receive_json())["message"]


async def test_a_cancelled_reply_reports_what_it_reused(server, chat):
    _, first = await server.post(CHAT, {"messages": HELLO, **GREEDY})
    Gate(server.engine)
    await chat.send_json({"type": "message", "messages": HELLO, **GREEDY})
    await chat.receive_json()
    await chat.send_json({"type": "cancel"})
    while (done := await chat.receive_json())["type"] != "done":
        pass
    assert done["finish_reason"] == "cancelled"
    assert done["timings"]["cache_n"] == first["usage"]["prompt_tokens"] - 1


async def test_a_pin_has_the_instruction_that_stands_in_for_a_templates_tools(tmp_path):
    system = [{"role": "system", "content": "Be brief."}]
    async with run_server(cache_dir=tmp_path) as server:
        assert "tools" not in server.engine.prompts.template.source
        _, bare = await server.post("/admin/snapshots", {"name": "a", "messages": system})
        body = {"name": "a", "messages": system, "tools": [TOOL]}
        _, pinned = await server.post("/admin/snapshots", body)
    async with run_server(cache_dir=tmp_path) as server:
        body = {"messages": system + HELLO, "tools": [TOOL], "max_tokens": 1}
        _, reply = await server.post(CHAT, body)
    assert reply["timings"]["cache_n"] == pinned["tokens"] > bare["tokens"]
