"""Ordinary conversations render whole, whatever the template insists on."""

import json
import re
from urllib.error import HTTPError

import pytest

from layershift.core.errors import RequestError
from layershift.text.tool_parsers.json_calls import HermesParser
from tests.peer import llama_server
from tests.support import DATA
from tests.text.conversations import CONVERSATIONS, USER, tools
from tests.text.families import FAMILIES, outcome, parsed, prepare

HERMES = FAMILIES["hermes"].source
CHATML = FAMILIES["generic"].source


def refusing(condition, source=HERMES):
    check = "{{ raise_exception('no') if " + condition + " }}"
    return "{% for m in messages %}" + check + "{% endfor %}" + source


EFFORT = (
    "{% set effort = reasoning_effort | default('xhigh') %}"
    "{{ raise_exception('no') if effort not in ('xhigh', 'medium', 'low') }}[{{ effort }}]"
)
OUT_OF_TURN = "(m.role == 'user') == (loop.index0 % 2)"
AFTER_A_RESULT = "not loop.first and loop.previtem.role == 'tool'"
SCHEMAS = (
    "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}"
    "{{ p.type + p.description }}{% endfor %}{% endfor %}"
)
STRICT = {
    "no system role": refusing(f"m.role == 'system' or {OUT_OF_TURN}", CHATML),
    "one system message": refusing("m.role in ('system', 'developer') and not loop.first"),
    "no text after a result": refusing(f"m.role == 'user' and {AFTER_A_RESULT}"),
    "loops over tools": "{% for tool in tools %}{% endfor %}" + HERMES,
    "prints schemas": SCHEMAS + HERMES,
    "three efforts": EFFORT + HERMES,
    "drops system messages": CHATML.replace("in messages", "in messages if m.role != 'system'"),
}


async def render(template, body):
    variables = body.get("chat_template_kwargs")
    return template.render(body["messages"], tools=body.get("tools"), variables=variables)


def words_of(text):
    return set(re.findall(r"zz[a-z]+\d?", text))


@pytest.mark.parametrize("name", STRICT)
async def test_a_strict_template_gets_every_word(chat_of, name):
    for title, body in CONVERSATIONS.items():
        text = await render(chat_of(STRICT[name]).template, body)
        assert words_of(text) == words_of(json.dumps(body)), title


@pytest.mark.parametrize(
    ("source", "asked", "given"),
    [
        *((EFFORT, asked, "xhigh") for asked in ("high", "xhigh", "max", "auto")),
        (EFFORT, "minimal", "low"),
        (EFFORT, "medium", "medium"),
        ("[{{ reasoning_effort }}]", "xhigh", "high"),
    ],
)
async def test_an_effort_becomes_the_nearest_that_the_template_knows(chat_of, source, asked, given):
    template = chat_of(source + CHATML).template
    text = template.render([USER], variables={"reasoning_effort": asked})
    assert text.startswith(f"[{given}]")


@pytest.mark.parametrize(
    "source",
    [
        HERMES.replace('{"name": "{{ f.name }}", "arguments":', "<invoke {{ f.name }}>"),
        "{# <tool_call> <function= <parameter= #}" + CHATML,
        "{# <tool_call> <arg_key> #}" + HERMES,
    ],
)
async def test_markers_alone_do_not_choose_a_parser_that_would_drop_calls(chat_of, source):
    prompt = await prepare(chat_of(source), [USER], tools=tools())
    tokenizer = prompt.reader.tokenizer
    assert "You can call these functions" in tokenizer.decode(prompt.tokens)
    reply = HermesParser().write([{"function": {"name": "zzfind", "arguments": {"city": "A"}}}])
    assert parsed(outcome(prompt.reader, tokenizer.encode(reply))[2]) == [("zzfind", {"city": "A"})]


@pytest.mark.slow
async def test_each_of_llama_cpps_templates_renders_what_its_server_does(chat_of, llama_cpp):
    files = sorted((llama_cpp.parents[1] / "source/models/templates").glob("*.jinja"))
    files = [file for file in files if not file.stem.endswith("-tts")]  # those are not for chats
    assert len(files) > 50
    for file in files:
        template = chat_of(file.read_text()).template
        with llama_server(llama_cpp, DATA / "llama.gguf", "--chat-template-file", file) as post:
            for title, body in CONVERSATIONS.items():
                try:
                    theirs = post("apply-template", **body)["prompt"]
                except HTTPError as refusal:
                    refusal.close()
                    continue
                try:
                    ours = await render(template, body)
                except RequestError as error:
                    pytest.fail(f"{file.name}, {title}: {error}")
                assert words_of(theirs) <= words_of(ours), (file.name, title)
