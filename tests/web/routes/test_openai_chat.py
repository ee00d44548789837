import json

import openai
import pytest

from layershift.core.errors import EngineError
from tests.web.harness import GREEDY, HELLO, run_server

ROUTE = "/v1/chat/completions"


async def create(client, **options):
    options = {"temperature": 0, "max_tokens": 24, "extra_body": {"ignore_eos": True}} | options
    return await client.chat.completions.create(model="any", messages=HELLO, **options)


async def test_a_reply_is_the_engines(server, client):
    reply = await create(client)
    expected = "".join([chunk.text async for chunk in server.engine.chat(HELLO, **GREEDY)])
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected)
    assert (choice.finish_reason, choice.logprobs) == ("length", None)
    assert (reply.object, reply.model) == ("chat.completion", "tiny")
    assert reply.usage.prompt_tokens == len(await server.engine.encode_chat(HELLO))
    assert reply.usage.total_tokens - reply.usage.prompt_tokens == 24
    assert reply.usage.prompt_tokens_details.cached_tokens == 0
    assert reply.timings["predicted_n"] == 24
    assert reply.timings["prompt_n"] == reply.usage.prompt_tokens


async def test_the_stream_helper_rebuilds_the_whole_reply(client):
    options = {"n": 3, "seed": 5, "temperature": 1, "logprobs": True, "top_logprobs": 2}
    whole = await create(client, **options)
    async with client.chat.completions.stream(
        model="any",
        messages=HELLO,
        max_tokens=24,
        extra_body={"ignore_eos": True},
        stream_options={"include_usage": True},
        **options,
    ) as stream:
        async for _ in stream:
            pass
        rebuilt = stream.current_completion_snapshot
    assert len({choice.message.content for choice in whole.choices}) == 3
    for ours, theirs in zip(whole.choices, rebuilt.choices, strict=True):
        assert (ours.index, ours.message.content) == (theirs.index, theirs.message.content)
        assert ours.logprobs.content == theirs.logprobs.content
    assert rebuilt.usage.completion_tokens == whole.usage.completion_tokens == 3 * 24
    assert whole.usage.prompt_tokens == (await create(client)).usage.prompt_tokens


async def test_the_events_of_a_stream(server):
    body = {"messages": HELLO, "stream": True, **GREEDY}
    async with server.http.post(ROUTE, json=body) as response:
        assert response.content_type == "text/event-stream"
        *events, done, rest = (await response.text()).split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert all(len(chunk["choices"]) == 1 for chunk in chunks)
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert chunks[-1]["timings"]["predicted_n"] == 24


async def test_logprobs_spell_the_reply(client):
    (choice,) = (await create(client, logprobs=True, top_logprobs=3)).choices
    entries = choice.logprobs.content
    assert len(entries) == 24
    spelled = b"".join(
        bytes(entry.bytes) for entry in entries if entry.id > 5
    )  # not special tokens
    assert spelled.decode(errors="replace") == choice.message.content
    for entry in entries:
        ranked = [top.logprob for top in entry.top_logprobs]
        assert len(ranked) == 3 and ranked == sorted(ranked, reverse=True)
        assert entry.logprob in ranked


@pytest.mark.parametrize("as_list", [False, True])
async def test_no_part_of_a_stop_string_is_streamed(client, as_list):
    text = (await create(client)).choices[0].message.content
    stop = text[10:14]
    chunks = [c async for c in await create(client, stream=True, stop=[stop] if as_list else stop)]
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == text[: text.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"


@pytest.mark.parametrize("field", [{"top_k": 1}, {"top_p": 0.0001}, {"min_p": 1}])
async def test_a_sampling_field_can_make_a_hot_reply_greedy(server, field):
    _, greedy = await server.post(ROUTE, {"messages": HELLO, **GREEDY})
    _, hot = await server.post(ROUTE, {"messages": HELLO, **GREEDY, "temperature": 5, **field})
    assert hot["choices"] == greedy["choices"]


async def test_logit_bias_in_both_forms(server):
    (letter,) = server.engine.tokenizer.encode("z")
    for bias in ({str(letter): 100}, [[letter, 100], [9, False]]):
        _, reply = await server.post(ROUTE, {"messages": HELLO, **GREEDY, "logit_bias": bias})
        assert reply["choices"][0]["message"]["content"] == "z" * 24


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
async def test_each_name_for_the_length(server, name):
    _, reply = await server.post(ROUTE, {"messages": HELLO, "ignore_eos": True, name: 3})
    assert reply["usage"]["completion_tokens"] == 3


async def test_the_servers_defaults_and_template_variables(tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{{ greeting }}")
    async with run_server(sampling={"temperature": 0}, chat_template_file=template) as server:
        body = {"messages": HELLO, "max_tokens": 8, "chat_template_kwargs": {"greeting": "Hi you"}}
        _, chat = await server.post(ROUTE, body)
        _, plain = await server.post(
            "/v1/completions", {"prompt": "Hi you", "max_tokens": 8, "temperature": 0}
        )
    assert chat["choices"][0]["message"]["content"] == plain["choices"][0]["text"]


async def test_a_failure_midway_reaches_the_client(client, gate):
    gate.failure = EngineError("The step failed.")
    gate.opened.set()
    with pytest.raises(openai.InternalServerError, match="The step failed"):
        await create(client)
    with pytest.raises(openai.APIError, match="The step failed"):
        [chunk async for chunk in await create(client, stream=True)]
    gate.failure = None
    assert (await create(client)).usage.completion_tokens == 24
