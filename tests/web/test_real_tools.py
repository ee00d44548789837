"""A real model calls a tool and uses its result, through each official package."""

import json

import anthropic
import openai
import pytest

from benchmarks.models import model_file
from tests.web.harness import run_server

QUESTION = [{"role": "user", "content": "What is the temperature in Paris right now?"}]
RESULT = '{"city": "Paris", "celsius": 23}'
ABOUT = {"name": "get_temperature", "description": "Get the current temperature in a city."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}


async def over_chat(client):
    async def ask(messages):
        tools = [{"type": "function", "function": ABOUT | {"parameters": SCHEMA}}]
        options = {"messages": messages, "tools": tools, "max_tokens": 100}
        async with client.chat.completions.stream(**options, **GREEDY) as stream:
            return (await stream.get_final_completion()).choices[0].message

    message = await ask(QUESTION)
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    answer = await ask([*QUESTION, message, result])
    return call.function.name, json.loads(call.function.arguments), answer.content


async def over_messages(client):
    async def ask(messages):
        options = {"messages": messages, "tools": [ABOUT | {"input_schema": SCHEMA}]}
        async with client.messages.stream(**options, max_tokens=100, **GREEDY) as stream:
            return (await stream.get_final_message()).content

    (call,) = await ask(QUESTION)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    (answer,) = await ask(QUESTION + turns)
    return call.name, call.input, answer.text


async def over_responses(client):
    async def ask(items):
        options = {"input": items, "tools": [ABOUT | {"type": "function", "parameters": SCHEMA}]}
        async with client.responses.stream(**options, max_output_tokens=100, **GREEDY) as stream:
            return await stream.get_final_response()

    (call,) = (await ask(QUESTION)).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    answer = await ask([*QUESTION, call, result])
    return call.name, json.loads(call.arguments), answer.output_text


@pytest.mark.slow
async def test_granite_makes_the_same_round_trip_on_every_route(llama_cpp):
    granite = model_file("granite-1b-a400m:Q4_K_M", llama_cpp)
    async with (
        run_server(model=granite, devices=["cpu"], boundaries=None, context=2048) as server,
        openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0) as client,
        anthropic.AsyncAnthropic(base_url=server.url, api_key="-", max_retries=0) as claude,
    ):
        name, arguments, answer = trip = await over_chat(client)
        assert (name, arguments) == ("get_temperature", {"city": "Paris"})
        assert "23" in answer
        assert await over_messages(claude) == trip
        assert await over_responses(client) == trip
