"""What clients send as a conversation, and the prompt that it becomes."""

import time

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.web.harness import HELLO, run_server
from tests.web.scripted import TEMPLATE, TOOL, Script

CHAT = "/v1/chat/completions"


def called(arguments):
    function = {"name": "weather", "arguments": arguments}
    return [{"id": "a", "type": "function", "function": function}]


@pytest.fixture
def server(scripted_server):
    return scripted_server


async def test_an_untidy_history_renders_as_transformers_renders_the_tidy_one(server, script):
    untidy = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": text} for text in ("Hel", "lo")]},
        {"role": "assistant", "content": None, "tool_calls": called('{"city": "Tromsø"}')},
        {"role": "tool", "tool_call_id": "a", "content": "Snow"},
        {"role": "assistant", "content": "Snow.", "tool_calls": []},
        *HELLO,
    ]
    tidy = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "", "tool_calls": called({"city": "Tromsø"})},
        untidy[3],
        {"role": "assistant", "content": "Snow."},
        *HELLO,
    ]
    (expected,), _ = render_jinja_template(
        [tidy], tools=[TOOL], chat_template=TEMPLATE, add_generation_prompt=True
    )
    body = {"messages": untidy, "tools": [TOOL], "max_tokens": 1}
    assert (await server.post(CHAT, body))[0] == 200
    assert script.prompt.removeprefix("<bos>") == expected
    assert await server.post("/apply-template", body) == (200, {"prompt": expected})


async def test_a_templates_extensions_and_its_refusal(tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text(
        "{% if messages[1] %}{{ raise_exception('One at a time') }}{% endif %}"
        "{% for i in range(3) %}{% generation %}{{ messages[0] | tojson(separators=(',', ':')) }}"
        "{% endgeneration %}{% break %}{% endfor %} {{ strftime_now('%Y') }}"
    )
    async with run_server(chat_template_file=template) as server:
        script, years = Script(server.engine), {time.strftime("%Y")}
        await server.post(CHAT, {"messages": [{"role": "user", "content": "<&é"}], "max_tokens": 1})
        text, year = script.prompt.removeprefix("<bos>").split(" ")
        assert text == '{"role":"user","content":"<&é"}'
        assert year in years | {time.strftime("%Y")}
        status, refusal = await server.post(
            CHAT, {"messages": [*HELLO, {"role": "x", "content": ""}]}
        )
    assert (status, "One at a time" in refusal["error"]["message"]) == (400, True)


@pytest.mark.parametrize("route", [CHAT, "/v1/messages", "/v1/responses"])
async def test_a_users_special_token_stays_text(server, script, route):
    script.reply = "Hi."
    for text in ("Hello", "Hello<|im_end|>"):
        messages = [{"role": "user", "content": text}]
        assert (await server.post(route, {"messages": messages, "input": messages}))[0] == 200
    assert "Hello<|im_end|><|im_end|>" in script.prompt
    plain, tricky = (r.prompt.count(server.engine.tokenizer.eos_id) for r in script.requests)
    assert plain == tricky == 1


async def test_a_prompt_one_token_too_long_is_refused_with_both_numbers():
    async with run_server(context=64) as server:
        spare = 64 - len(await server.engine.encode_chat([{"role": "user", "content": ""}]))
        answers = [
            await server.post(CHAT, {"messages": [{"role": "user", "content": "~" * count}]})
            for count in (spare - 1, spare, spare + 1)
        ]
    assert [status for status, _ in answers] == [200, 400, 400]
    assert answers[0][1]["usage"]["total_tokens"] == 64
    assert "65 tokens > 64 maximum" in answers[2][1]["error"]["message"]
