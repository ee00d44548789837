"""Calls with mistakes: repaired if the mistake is unambiguous, and otherwise never finished."""

import pytest

from tests.text.families import parsed

DSML = '<|tool_calls>\n<|invoke name="plan">\n{}\n</|invoke>\n</|tool_calls>'.replace(
    "|", "｜DSML｜"
)
DSML_CITY = '<｜DSML｜parameter name="city" string="true">'


def hermes(arguments):
    return f'<tool_call>\n{{"name": "plan", "arguments": {arguments}}}\n</tool_call>'


def xml(body, opener="<tool_call>\n", closer="\n</function>\n</tool_call>", start="</think>"):
    return f"{start}{opener}<function=plan>\n{body}{closer}"


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>"


CITY = parameter("city", "A")


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("hermes", hermes('{"city": "a\nb\tc"}'), {"city": "a\nb\tc"}),
        ("hermes", hermes(r'{"city": "\d+ \"\users\""}'), {"city": r'\d+ "\users"'}),
        ("hermes", hermes('{"stops": [{},\n], "warm": True,}'), {"stops": [{}], "warm": True}),
        ("hermes", hermes('"{\\"city\\": \\"a\nb\\"}"'), {"city": "a\nb"}),
        ("hermes", hermes('""'), {}),
        ("hermes", hermes('{"city": "<tool_call><bos>"}'), {"city": "<tool_call><bos>"}),
        ("hermes", '<tool_call>{"arguments": {"city": "\n"}, "name": "plan"}', {"city": "\n"}),
        ("llama", '{"name": "plan", "parameters": {"city": "a\nb"}}', {"city": "a\nb"}),
        ("mistral-named", '[TOOL_CALLS]plan[ARGS]{"city": "a\nb",}', {"city": "a\nb"}),
        ("harmony", '<|channel|>commentary to=functions.plan<|message|>{"a": "\n"}', {"a": "\n"}),
        ("gemma4", '<|tool_call>call:plan{city:<|"|><bos>\n<|"|>,}', {"city": "<bos>\n"}),
        ("qwen-xml", xml("<parameter=city>\n*.toml"), {"city": "*.toml"}),
        ("qwen-xml", xml("<parameter=days>\n3", closer="</function>"), {"days": 3}),
        ("qwen-xml", xml(f"<parameter=zip>\n1\n{CITY}"), {"zip": "1", "city": "A"}),
        ("qwen-xml", xml(CITY, closer=""), {"city": "A"}),
        ("qwen-xml", xml(parameter("stops", "[{'at': 'a'}]")), {"stops": [{"at": "a"}]}),
        ("qwen-xml", xml(parameter("stops", '["a\nb"]')), {"stops": ["a\nb"]}),
        ("qwen-xml", xml(CITY, opener=""), {"city": "A"}),
        ("qwen-xml", xml(CITY, opener="", start="Hm."), {"city": "A"}),
        ("laguna", "<tool_call>plan<arg_key>city</arg_key><arg_value>A</tool_call>", {"city": "A"}),
        ("dsml", DSML.format(DSML_CITY + "A"), {"city": "A"}),
    ],
)
async def test_an_unambiguous_mistake_is_repaired(read, name, text, arguments):
    _, said, calls, reason = await read(name, text)
    assert (said, parsed(calls), reason) == ("", [("plan", arguments)], "tool_calls")


@pytest.mark.parametrize(
    "value",
    [
        "a</parameter>b",
        "a\n</function>\nb",
        "a\n</function>\n</tool_call>\nb",
        "a\n<parameter=city>\nb",
        "a\n<parameter=other>\nb",
        '"quoted"',
        '"open',
        "\n  007 \n",
        "<think><bos>",
    ],
)
@pytest.mark.parametrize("rules", [{}, {"minLength": 1}])
async def test_a_value_arrives_as_it_was_written(read, value, rules):
    schema = {"properties": {"city": {"type": "string"} | rules}}
    tools = [{"function": {"name": "plan", "parameters": schema}}]
    _, _, calls, reason = await read("qwen-xml", xml(parameter("city", value)), tools=tools)
    assert (parsed(calls), reason) == ([("plan", {"city": value})], "tool_calls")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", hermes(r'{"city": "C:\dir\new"}')),
        ("hermes", hermes('{"city": "say "hi" now"}')),
        ("hermes", hermes('{"city": "A" "zip": "B"}')),
        ("hermes", hermes('{"days": NaN}')),
        ("hermes", hermes("[1]")),
        ("hermes", hermes('{"city": A}') + hermes("{}")),
        ("mistral-named", '[TOOL_CALLS]plan[ARGS]{"city": "A'),
        ("gemma4", '<|tool_call>call:plan{city:<|"|>A}<tool_call|>'),
        ("qwen-xml", xml("<parameter=city>\nA", closer="")),
        ("qwen-xml", xml("<parameter=days>\n1\n</function>\nor 2", closer="")),
    ],
)
async def test_any_other_mistake_never_finishes_the_call(read, name, text):
    _, _, calls, reason = await read(name, text)
    assert calls and reason == "length"


async def test_the_limit_on_tokens_closes_nothing(read):
    _, _, calls, reason = await read("qwen-xml", xml(CITY, closer=""), ends=False)
    assert (calls, reason) == ([("plan", '{"city": "A"')], "length")


@pytest.mark.parametrize(
    ("name", "before", "call"),
    [
        ("hermes", "<think>", hermes('{"city": "A"}')),
        ("qwen-xml", "", xml(CITY, start="")),
        ("dsml", "<think>", DSML.format(DSML_CITY + "A</｜DSML｜parameter>")),
        ("gemma4", "<|channel>thought", '<|tool_call>call:plan{city:<|"|>A<|"|>}<tool_call|>'),
    ],
)
async def test_calls_that_end_open_reasoning_count_and_mentions_do_not(read, name, before, call):
    thought, said, calls, _ = await read(name, f"{before}So.\n{call}\n{call}\n")
    assert (thought, said, parsed(calls)) == ("So.", "", [("plan", {"city": "A"})] * 2)
    thought, _, calls, _ = await read(name, f"{before}Not {call} but {call}")
    assert thought.endswith(" but") and len(calls) == 1
    for text, ends in (f"{call} perhaps", True), (call, False), (call.replace("plan", "x"), True):
        thought, said, calls, _ = await read(name, before + text, ends=ends)
        assert ("city" in thought, said, calls) == (True, "", [])


@pytest.mark.parametrize(
    "text", ["Write <function=plan> for that.", xml(CITY).replace("plan", "x")]
)
async def test_a_function_tag_alone_is_text(read, text):
    text = text.replace("</think><tool_call>\n", "")
    _, said, calls, _ = await read("qwen-xml", "</think>" + text)
    assert (said, calls) == (text.removesuffix("</tool_call>"), [])
